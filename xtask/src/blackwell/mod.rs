//! Checks of the shipped Blackwell kernels by tools that are not ours, as there is no such GPU to run them on.

mod verifier;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use fmha_params::arch::Arch;
use fmha_params::attention::sm100::SharedPlan;
use fmha_params::indexer::KeyFormat;
use fmha_params::table::{self, Family, Variant};
use rayon::prelude::*;

use crate::kernels::bundles::{self, Form};
use crate::shell::Run;
use crate::tools;

/// Disassembles every `tcgen05` kernel, and has the verifier read those that it can.
pub fn check() -> Result<()> {
    let (cubins, ptx) = (bundles::read(Arch::Sm100, Form::Cubin)?, bundles::read(Arch::Sm100, Form::Ptx)?);
    let has_tcgen05 = |family: Family| family.name().starts_with("sm100") || matches!(family, Family::IndexTopk(_));
    let variants: Vec<_> = table::variants(Arch::Sm100).filter(|variant| has_tcgen05(variant.family)).collect();
    let (nvdisasm, sentryward, folder) = (tools::nvdisasm()?, tools::sentryward()?, tempfile::tempdir()?);
    let verified = variants.par_iter().with_max_len(1).map(|&variant| {
        let check = || {
            let name = variant.to_string();
            let (code, text) = cubins.get(&name).zip(ptx.get(&name)).context("it is not in the bundles")?;
            let cubin = folder.path().join(format!("{variant}.cubin"));
            fs::write(&cubin, code)?;
            check_machine_code(&nvdisasm, &cubin, variant)?;
            verifier::check(&sentryward, variant, str::from_utf8(text)?)
        };
        check().with_context(|| format!("{variant} fails"))
    });
    ensure!(verified.collect::<Result<Vec<_>>>()?.contains(&true), "SentryWard was given no kernel");
    println!("all {} tcgen05 kernels have their products, loads and copies", variants.len());
    Ok(())
}

fn check_machine_code(nvdisasm: &Path, cubin: &Path, variant: Variant) -> Result<()> {
    let code = Command::new(nvdisasm).args(["--print-code", "--no-dataflow"]).arg(cubin).read()?;
    let has_tma = variant.family.blackwell().is_none_or(|(tiling, form)| SharedPlan::new(tiling, form).query_dim != 0);
    // Their names in the machine code: a product, and a copy by TMA or, where all of Q passes through the stages of K,
    // from there to tensor memory.
    let [product, copy] = match variant.family {
        Family::IndexTopk(shape) if shape.format == KeyFormat::Fp8 => ["UTCQMMA", "UTMALDG"],
        Family::IndexTopk(shape) if shape.format == KeyFormat::Fp4 => ["UTCQMMA", "UBLKCP"],
        family if family.has_fp8_products() => ["UTCQMMA", "UTMALDG"],
        _ => ["UTCHMMA", if has_tma { "UTMALDG" } else { "UTCCP" }],
    };
    for instruction in [product, "LDTM", copy] {
        ensure!(code.contains(instruction), "its machine code has no {instruction}");
    }
    Ok(())
}
