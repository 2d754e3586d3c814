//! From the kernels' Rust source to the bundles: rustc, a finishing pass over the PTX, ptxas, LZMA.

pub mod bundles;
pub mod probes;
mod ptx;
mod ptxas;
mod rustc;

use anyhow::{Context, Result, ensure};
use fmha_params::arch::{Arch, Element};
use fmha_params::attention::Source;
use fmha_params::table::{self, Variant};
use rayon::prelude::*;

use crate::tools;
use bundles::Images;
use rustc::Compiler;

/// A variant, with its index in its architecture's table.
#[derive(Clone, Copy)]
struct Kernel {
    index: usize,
    variant: Variant,
}

/// The name that rustc and ptxas know an architecture by. Blackwell's family target covers every 10.x but 10.1.
fn target(arch: Arch) -> &'static str {
    match arch {
        Arch::Sm80 => "sm_80",
        Arch::Sm90 => "sm_90a",
        Arch::Sm100 => "sm_100f",
    }
}

fn is_converted(variant: Variant) -> bool {
    variant.family.tiling().is_some_and(|tiling| tiling.source == Source::Converted)
}

fn select(names: &[String]) -> Result<Vec<Kernel>> {
    let all = Arch::ALL.into_iter().flat_map(|arch| table::variants(arch).enumerate());
    let is_named = |variant: &Variant| names.is_empty() || names.iter().any(|name| variant.to_string().contains(name));
    let kernels: Vec<_> =
        all.filter(|(_, variant)| is_named(variant)).map(|(index, variant)| Kernel { index, variant }).collect();
    ensure!(!kernels.is_empty(), "no kernel's name contains any of {names:?}");
    Ok(kernels)
}

/// Compiles the kernels that `names` selects, and updates their bundles or, with `check`, compares with them.
/// Each kernel's PTX and cubin are left in target/kernels.
pub fn build(names: &[String], check: bool) -> Result<()> {
    let (kernels, compiler, ptxas) = (select(names)?, Compiler::new()?, tools::ptxas()?);
    let compile = |kernel: &Kernel| {
        let variant = kernel.variant;
        let text = ptx::finish(&compiler.compile(*kernel)?, variant)?;
        anyhow::Ok((variant.to_string(), ptxas::assemble(&ptxas, variant.arch, &variant.to_string(), &text)?, text))
    };
    let built: Vec<_> = kernels
        .par_iter()
        .with_max_len(1)
        .map(|kernel| compile(kernel).with_context(|| format!("cannot build {}", kernel.variant)))
        .collect();
    let failures =
        built.iter().filter_map(|kernel| kernel.as_ref().err()).inspect(|error| eprintln!("{error:#}")).count();

    let (mut cubins, mut ptx) = (Images::new(), Images::new());
    for (name, cubin, text) in built.into_iter().flatten() {
        cubins.insert(name.clone(), cubin);
        ptx.insert(name, text.into_bytes());
    }
    // The others are kept, so that only those that failed need building again.
    bundles::update(&cubins, &ptx, check)?;
    ensure!(failures == 0, "{failures} of {} kernels failed to build", kernels.len());
    eprintln!("{} kernels {}", kernels.len(), if check { "are up to date" } else { "built" });
    Ok(())
}

/// Runs clippy once for each source that `names` selects. Kernels that differ only in constants share theirs.
pub fn lint(names: &[String]) -> Result<()> {
    let (mut kernels, compiler) = (select(names)?, Compiler::new()?);
    let source = |&Kernel { variant, .. }: &Kernel| {
        (variant.arch.name(), variant.family.name(), is_converted(variant), variant.family.has_fp8_products())
    };
    kernels.sort_by_key(|kernel| (source(kernel), kernel.variant.element != Element::Bf16));
    kernels.dedup_by_key(|kernel| source(kernel));
    kernels.par_iter().try_for_each(|kernel| compiler.lint(*kernel))
}
