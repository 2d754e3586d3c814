//! PTX to a record of a bundle.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use fmha_params::bundle::{self, Record};
use fmha_params::variant::Variant;

use super::target;
use crate::shell::{self, Run, root};

const ZSTD_LEVEL: i32 = 15;

/// Assembles and compresses one kernel, unless the last build did so for the same PTX.
pub fn assemble(ptxas: &Path, variant: Variant, ptx: &str) -> Result<Vec<u8>> {
    let file = |extension: &str| root().join(format!("target/kernels/{variant}.{extension}"));
    if let Ok(last) = fs::read(file("record"))
        && bundle::records(&last).any(|record| zstd::decode_all(record.ptx).is_ok_and(|old| old == ptx.as_bytes()))
    {
        return Ok(last);
    }
    shell::write(&file("ptx"), ptx.as_bytes())?;
    let mut command = Command::new(ptxas);
    command
        .args(["--verbose", "--gpu-name", target(variant.arch), "--output-file"])
        .arg(file("cubin"))
        .arg(file("ptx"));
    let report = command.read()?;
    ensure!(is_clean(&report), "ptxas reports a spill, a stack or a loss of performance:\n{report}");
    eprintln!("assembled {variant}");

    let [ptx, cubin] = [ptx.as_bytes(), &fs::read(file("cubin"))?].map(|bytes| zstd::bulk::compress(bytes, ZSTD_LEVEL));
    let record: Vec<u8> = Record { name: variant.to_string().as_bytes(), ptx: &ptx?, cubin: &cubin? }.bytes().collect();
    shell::write(&file("record"), &record)?;
    Ok(record)
}

/// ptxas says that it has serialised `wgmma`, or added a wait, in a mere info line with a code such as `(C7510)`.
fn is_clean(report: &str) -> bool {
    report.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
        && !["warning", "Performance Loss", "(C7"].iter().any(|sign| report.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::is_clean;

    #[test]
    fn spills_and_performance_notes_are_not_clean() {
        let clean = "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n";
        assert!(is_clean(clean));
        assert!(!is_clean("    40 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"));
        assert!(!is_clean("    0 bytes stack frame, 8 bytes spill stores, 8 bytes spill loads\n"));
        assert!(!is_clean(&format!("ptxas info : (C7510) Potential Performance Loss: wgmma serialized\n{clean}")));
    }
}
