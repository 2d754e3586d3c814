//! Formatting, imports, lints, types and documentation, for Rust and Python.

use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::shell::{Run, cargo, root};
use crate::steps::{Steps, chosen};
use crate::{imports, kernels, python, tools, workspace};

#[derive(Clone, Copy, ValueEnum)]
pub enum Lint {
    /// rustfmt.
    Format,
    /// No import cycle between the files of params, kernels or host.
    Imports,
    /// clippy on the workspace, with every feature and with the library's fewest.
    Clippy,
    /// clippy on one kernel of each kind.
    Kernels,
    /// rustdoc's warnings.
    Docs,
    /// ruff and mypy.
    Python,
}

/// Adds the lints to `steps`; all of them if `lints` is empty.
pub fn run(steps: &mut Steps, lints: &[Lint]) {
    for (lint, name) in chosen(lints) {
        steps.run(format!("lint {name}"), || match lint {
            Lint::Format => format(),
            Lint::Imports => imports::check(),
            Lint::Clippy => clippy(),
            Lint::Kernels => kernels::probes::lint().and_then(|()| kernels::lint(&[])),
            Lint::Docs => docs(),
            Lint::Python => python::lint(),
        });
    }
}

fn format() -> Result<()> {
    cargo(&["fmt", "--all", "--check"]).run()?;
    for folder in ["candle", "candle/patch", "candle/generate"] {
        cargo(&["fmt", "--check", &format!("--manifest-path={folder}/Cargo.toml")]).run()?;
    }
    Command::new("rustfmt").args(["--check", "--edition=2024", "kernels/src/lib.rs"]).current_dir(root()).run()
}

/// A Cargo command that links nothing, so that cust is content with an empty folder for CUDA, and pyo3 with no Python.
fn unlinked(arguments: &[&str]) -> Result<Command> {
    let mut command = cargo(arguments);
    command.arg("--quiet").env("CUDA_LIBRARY_PATH", tools::cuda_folder()?);
    command.env("PYO3_NO_PYTHON", "1").env("PYO3_BUILD_EXTENSION_MODULE", "1");
    Ok(command)
}

fn clippy() -> Result<()> {
    let builds: [&[&str]; 3] = [
        &["--workspace", "--all-targets", workspace::CUST, "--features=fmha-python/extension"],
        &["--package=fmha"],
        &["--package=fmha", "--no-default-features"],
    ];
    builds.into_iter().try_for_each(|build| unlinked(&["clippy"])?.args(build).args(["--", "-Dwarnings"]).run())
}

fn docs() -> Result<()> {
    let mut doc = unlinked(&["doc", "--no-deps", "--workspace", workspace::CUST])?;
    doc.env("RUSTDOCFLAGS", "-Dwarnings").run()
}
