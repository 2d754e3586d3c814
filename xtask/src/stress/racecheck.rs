//! Sorts racecheck's reports into those that docs/testing.md explains, and faults.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

/// In the names of the kernels in which one lane arrives on an mbarrier for others, which racecheck does not follow.
const HANDING_OVER: [&str; 3] = ["_attention_", "_wide_", "_few_"];

/// Replaces the explained reports in `log` with their counts, and fails if there are others.
pub fn review(log: &mut String) -> Result<()> {
    let (mut explained, mut faults, mut kept) = (BTreeMap::<_, u32>::new(), 0, String::new());
    let mut is_explained = false;
    for line in log.lines() {
        let text = line.trim_start_matches(['=', ' ']);
        if let Some((severity, access)) = text.split_once(": Race reported between ") {
            let kernel = access.rsplit(' ').next().and_then(|place| place.split('+').next()).unwrap_or_default();
            // A warning is a hazard within one warp, which no mbarrier explains and the simulator does not look for.
            is_explained = severity == "Error" && HANDING_OVER.iter().any(|part| kernel.contains(part));
            match is_explained {
                true => *explained.entry(kernel).or_default() += 1,
                false => faults += 1,
            }
        } else if !text.starts_with("and ") && !text.is_empty() {
            is_explained = false;
        }
        if !is_explained {
            kept.extend([line, "\n"]);
        }
    }
    let is_complete = log.contains("RACECHECK SUMMARY");
    kept.extend(explained.iter().map(|(kernel, count)| format!("{kernel}: {count} reports of hand-overs\n")));
    *log = kept;
    ensure!(is_complete, "racecheck gave no summary");
    ensure!(faults == 0, "{faults} of racecheck's reports are not explained");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reviewed(severity: &str, kernel: &str) -> (String, bool) {
        let mut log = format!(
            "========= {severity}: Race reported between Read access at {kernel}+0x1040\n\
             =========     and Write access at {kernel}+0xdb20 [1688 hazards]\n\
             ========= \n\
             ========= RACECHECK SUMMARY: 1 hazard displayed\n"
        );
        let passed = review(&mut log).is_ok();
        (log, passed)
    }

    #[test]
    fn only_hand_overs_between_warps_are_excused() {
        let summary = "========= RACECHECK SUMMARY: 1 hazard displayed\nsm90_few_f16: 1 reports of hand-overs\n";
        assert_eq!(reviewed("Error", "sm90_few_f16"), (summary.to_owned(), true));
        for (severity, kernel) in [("Warning", "sm90_few_f16"), ("Error", "sm80_mma_f16")] {
            let (log, passed) = reviewed(severity, kernel);
            assert!(!passed && log.contains("+0xdb20"), "{log}");
        }
        assert!(review(&mut "Device not supported".to_owned()).is_err());
    }
}
