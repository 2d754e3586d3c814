//! Rust to PTX, with rustc's own NVPTX back end.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use fmha_params::arch::Arch;
use fmha_params::attention::sm80::sparse::Shape;
use fmha_params::attention::{Source, Tiling};
use fmha_params::table::Family;

use super::probes::Probe;
use super::{Kernel, is_converted, target};
use crate::shell::{self, Run, root};
use crate::tools;

const TRIPLE: &str = "nvptx64-nvidia-cuda";

/// LLVM's usual passes, after its early ones and an inliner that follows the call graph. The usual inliner goes by the
/// order of the symbols, so that moving or renaming a function would change the machine code.
const PASSES: &str = "-Cpasses=forceattrs,inferattrs,function(lower-expect,simplifycfg,sroa,early-cse),ipsccp,globalopt,\
    function(mem2reg,instcombine<no-verify-fixpoint>,simplifycfg),cgscc(inline<only-mandatory>),default<O3>";

/// Knows where the GPU's builds of `core` and `fmha-params` are.
pub struct Compiler {
    sysroot: PathBuf,
    out: PathBuf,
}

impl Compiler {
    /// Builds what the kernels depend on.
    pub fn new() -> Result<Self> {
        let sysroot = tools::folder().join(concat!("sysroot-", env!("CARGO_PKG_RUST_VERSION")));
        let compiler = Self { sysroot, out: root().join("target/kernels") };
        compiler.build_core()?;
        let mut params = compiler.command("rustc", "fmha_params");
        params.args(["-Ctarget-cpu=sm_80", "-Zcross-crate-inline-threshold=always", "params/src/lib.rs", "--out-dir"]);
        params.arg(&compiler.out).run()?;
        Ok(compiler)
    }

    /// Also builds what the probes share with their program.
    pub fn for_probes() -> Result<Self> {
        let compiler = Self::new()?;
        let mut probes = compiler.command("rustc", "fmha_probes");
        probes.args(["-Ctarget-cpu=sm_80", "-Zcross-crate-inline-threshold=always", "probes/src/lib.rs", "--out-dir"]);
        probes.arg(&compiler.out).arg(compiler.link("fmha_params")).run()?;
        Ok(compiler)
    }

    /// The PTX of one kernel.
    pub fn compile(&self, kernel: Kernel) -> Result<String> {
        self.emit(self.kernel_command("rustc", kernel, kernel.variant.family.name()), kernel.variant)
    }

    /// That of a probe.
    pub fn compile_probe(&self, probe: &Probe) -> Result<String> {
        self.emit(self.probe_command("rustc", probe), &probe.name)
    }

    /// Runs clippy on one kernel.
    pub fn lint(&self, kernel: Kernel) -> Result<()> {
        self.check(self.kernel_command("clippy-driver", kernel, kernel.variant.family.name()), kernel.variant)
    }

    /// Or on a probe.
    pub fn lint_probe(&self, probe: &Probe) -> Result<()> {
        self.check(self.probe_command("clippy-driver", probe), &probe.name)
    }

    fn emit(&self, mut rustc: Command, name: impl Display) -> Result<String> {
        let path = self.out.join(format!("{name}.s"));
        eprint!("{}", rustc.arg("--emit=asm").arg("-o").arg(&path).read()?);
        Ok(fs::read_to_string(path)?)
    }

    fn check(&self, mut clippy: Command, name: impl Display) -> Result<()> {
        clippy.args(["-Dwarnings", "--emit=metadata", "-o"]).arg(self.out.join(format!("{name}.rmeta"))).run()
    }

    /// The flag that offers a crate which has been built here.
    fn link(&self, name: &str) -> String {
        format!("--extern={name}={}", self.out.join(format!("lib{name}.rlib")).display())
    }

    /// The target ships no `core`. Nothing is linked, so an empty `compiler_builtins` serves beside it.
    fn build_core(&self) -> Result<()> {
        let libraries = self.sysroot.join(format!("lib/rustlib/{TRIPLE}/lib"));
        if libraries.join("libcompiler_builtins.rlib").exists() {
            return Ok(());
        }
        let build = |name: &str, source: &Path| {
            let flags = ["-Ctarget-cpu=sm_80", "-Zforce-unstable-if-unmarked", "-Zcross-crate-inline-threshold=always"];
            self.command("rustc", name)
                .args(flags)
                .args(["--cap-lints=allow", "--out-dir"])
                .arg(&libraries)
                .arg(source)
                .run()
        };
        let (core, builtins) =
            (tools::rust_source()?.join("core/src/lib.rs"), self.sysroot.join("compiler_builtins.rs"));
        eprintln!("compiling `core` for the GPU");
        shell::write(&builtins, b"#![feature(compiler_builtins)] #![compiler_builtins] #![no_std]")?;
        build("core", &core)?;
        build("compiler_builtins", &builtins)
    }

    fn command(&self, program: &str, name: &str) -> Command {
        let mut command = Command::new(program);
        // The PTX calling convention and inline assembly are unstable; this lets the pinned stable compiler use them.
        command.current_dir(root()).env("RUSTC_BOOTSTRAP", "1");
        command.args(["--edition=2024", "--crate-type=rlib", "--crate-name", name, "--target", TRIPLE, "--sysroot"]);
        command.arg(&self.sysroot).args(["-Copt-level=3", "-Zunstable-options", "-Cpanic=immediate-abort"]);
        command
    }

    fn probe_command(&self, program: &str, probe: &Probe) -> Command {
        let mut command = self.kernel_command(program, probe.like, "probe");
        command.env("FMHA_KERNEL", &probe.name).arg(format!("--cfg=probe={:?}", probe.source));
        command.arg(self.link("fmha_probes"));
        command
    }

    fn kernel_command(&self, program: &str, Kernel { index, variant }: Kernel, family: &str) -> Command {
        let mut command = self.command(program, "fmha_kernels");
        command
            .env("FMHA_VARIANT", index.to_string())
            .env("FMHA_KERNEL", variant.to_string())
            .env("FMHA_ELEMENT", variant.element.name())
            .arg(format!("--cfg=arch={:?}", variant.arch.name()))
            .arg(format!("--cfg=family={family:?}"))
            .args(is_converted(variant).then_some("--cfg=converted"))
            .args(variant.family.has_fp8_products().then_some("--cfg=fp8_products"))
            .arg(format!("-Ctarget-cpu={}", target(variant.arch)))
            .arg(self.link("fmha_params"))
            .args(["-Ccodegen-units=1", "-Zmerge-functions=disabled", "-Zcross-crate-inline-threshold=always"])
            .args(["-Cno-prepopulate-passes", PASSES])
            // An array stays in registers only if every function that sees it is inlined and every loop over it unrolled.
            .arg("-Cllvm-args=-force-attribute=alwaysinline")
            .arg("-Cllvm-args=-unroll-threshold=100000")
            // Other loops stay as they are written: copies of them only fill the instruction cache.
            .args(["-Cllvm-args=-unroll-runtime=false", "-Cllvm-args=-unroll-allow-partial=false"])
            .args(["-Cllvm-args=-unroll-allow-peeling=false", "-Cllvm-args=-enable-nontrivial-unswitch=false"])
            .arg("-Zmir-enable-passes=-JumpThreading")
            // After an indirect branch ptxas no longer trusts a warp to be together.
            .arg("-Cjump-tables=no")
            // What LLVM lifts out of a loop holds a register throughout. ptxas knows when it can afford that.
            .args(["-Cllvm-args=-opt-disable=licm", "-Cllvm-args=-disable-machine-licm"])
            .arg("kernels/src/lib.rs");
        if matches!(
            variant.family,
            Family::Sm90Mla(_)
                | Family::Sm90MlaSparse(..)
                | Family::Sm90SparseDecode(_)
                | Family::Sm100Sparse(..)
                | Family::Sm100SparseDecode(_)
                | Family::Sm80Sparse(Shape { rows: 32, .. })
        ) || variant.family.halves_rows()
            || variant.arch == Arch::Sm100
                && matches!(
                    variant.family,
                    Family::Sm80Sparse(_)
                        | Family::Sm100Dense(Tiling { qk_dim: 192, .. } | Tiling { source: Source::Converted, .. }, _)
                )
            || variant.family.tiling().is_some_and(|tiling| tiling.subtiles == 3 || tiling.modifiers)
            || matches!(variant.family, Family::Sm90Dense(tiling) if tiling.v_dim == 256 && tiling.subtiles == 2)
        {
            // Nor have these a register for what LLVM would compute once for two roles.
            command.arg("-Cllvm-args=-disable-machine-cse");
        }
        command
    }
}
