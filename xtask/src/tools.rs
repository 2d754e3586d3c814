//! Finds the tools that the tasks need, and installs the missing ones under target/tools.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, root};

/// The bundles are reproducible only with this exact assembler. Its cubins suit every CUDA 12 driver and later ones.
const PTXAS_VERSION: &str = "12.9.86";

/// Where tools are installed.
pub fn folder() -> PathBuf {
    root().join("target/tools")
}

/// NVIDIA's assembler.
pub fn ptxas() -> Result<PathBuf> {
    let package = folder().join("nvcc");
    let installed = package.join("nvidia/cuda_nvcc/bin/ptxas");
    let is_right =
        |path: &Path| Command::new(path).arg("--version").read().is_ok_and(|text| text.contains(PTXAS_VERSION));
    if let Some(found) = [installed.clone(), "ptxas".into()].into_iter().find(|path| is_right(path)) {
        return Ok(found);
    }
    eprintln!("installing ptxas {PTXAS_VERSION}");
    Command::new("python3")
        .args(["-m", "pip", "install", "--no-deps", "--upgrade", "--target"])
        .arg(package)
        .arg(format!("nvidia-cuda-nvcc-cu12=={PTXAS_VERSION}"))
        .read()
        .with_context(|| format!("ptxas {PTXAS_VERSION} is not on the PATH, and pip could not install it"))?;
    Ok(installed)
}

/// The source of Rust's standard library, from which `core` is compiled for the GPU.
pub fn rust_source() -> Result<PathBuf> {
    let sysroot = PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).read()?.trim());
    let package = folder().join("rust-src");
    let find = || {
        [&sysroot, &package]
            .map(|prefix| prefix.join("lib/rustlib/src/rust/library"))
            .into_iter()
            .find(|path| path.exists())
    };
    if find().is_none() {
        eprintln!("installing rust-src");
        Command::new("rustup")
            .args(["component", "add", "rust-src"])
            .read()
            .or_else(|_| conda_install(&package, &format!("rust-src={}.0", env!("CARGO_PKG_RUST_VERSION"))))
            .context("neither rustup nor micromamba could install rust-src")?;
    }
    find().context("rust-src was installed, but not where it was expected")
}

/// Installs one package of conda-forge, without its dependencies, into `prefix`.
pub fn conda_install(prefix: &Path, package: &str) -> Result<String> {
    Command::new("micromamba")
        .args(["create", "--yes", "--no-deps", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .arg(package)
        .read()
}
