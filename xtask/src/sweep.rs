//! Times a row of the table of kernels with other block sizes and stages, and writes the fastest into the table.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;
use fmha_params::arch::Arch;
use fmha_params::attention::Tiling;
use fmha_params::table::{self, Family, Variant};
use serde_json::Value;

use crate::shell::{self, Run, cargo, emptied, root};
use crate::{python, tools};

const TABLE: &str = "params/src/table/mod.rs";
/// The benchmark's name for the build with the table as it is.
const INCUMBENT: &str = "fmha";
/// A smaller gain is within the noise of a run.
const LEAST_GAIN: f64 = 1.01;

#[derive(Args)]
pub struct Options {
    /// The kernel, as `fmha info` names it.
    kernel: String,
    /// What to try, as KEYSxSTAGES: `64x4,128x2`.
    #[arg(value_delimiter = ',', value_parser = Candidate::parse, required = true)]
    candidates: Vec<Candidate>,
    /// Build and time nothing, and choose from this bench.json.
    #[arg(long, value_name = "JSON")]
    from: Option<PathBuf>,
    /// For the benchmark: the rows that this kernel runs.
    #[arg(last = true)]
    arguments: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Candidate {
    keys: u32,
    stages: u32,
}

impl Candidate {
    fn parse(text: &str) -> Result<Self> {
        let (keys, stages) = text.split_once('x').context("it should be KEYSxSTAGES")?;
        Ok(Self { keys: keys.parse()?, stages: stages.parse()? })
    }

    fn name(self) -> String {
        format!("{}x{}", self.keys, self.stages)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let row = Row::of(&options.kernel)?;
    let folder = root().join("target/sweep").join(&options.kernel);
    if options.from.is_none() {
        let mut arguments = [options.arguments.clone(), vec![format!("--out={}", folder.display())]].concat();
        let tree = copy_of_checkout()?;
        for candidate in &options.candidates {
            let package = emptied(folder.join(candidate.name()))?;
            match row.build(*candidate, &tree, &package) {
                Ok(()) => arguments.push(format!("--build={}={}", candidate.name(), package.display())),
                Err(error) => {
                    let log = package.with_extension("log");
                    shell::write(&log, error.to_string().as_bytes())?;
                    eprintln!("{} does not build: see {}", candidate.name(), log.display());
                }
            }
        }
        if !tools::has_gpu() {
            println!(
                "There is no GPU. Run this on one, and then the sweep with --from:\n  bench {}",
                arguments.join(" ")
            );
            return Ok(());
        }
        let _ = fs::remove_file(folder.join("bench.json"));
        // A candidate that is wrong fails the benchmark, and has no times in its results.
        python::bench(&arguments).unwrap_or_else(|error| eprintln!("{error}"));
    }

    let saved = options.from.clone().unwrap_or(folder.join("bench.json"));
    let results: Value = serde_json::from_slice(&fs::read(&saved).with_context(|| saved.display().to_string())?)?;
    let gains: Vec<_> = options.candidates.iter().filter_map(|it| Some((*it, gain(&results, &it.name())?))).collect();
    ensure!(!gains.is_empty(), "no candidate was timed on every row");
    gains.iter().for_each(|(candidate, gain)| println!("{:>8} is {gain:.3} times as fast", candidate.name()));
    match gains.into_iter().filter(|(_, gain)| *gain >= LEAST_GAIN).max_by(|a, b| a.1.total_cmp(&b.1)) {
        Some((best, _)) => {
            shell::write(&root().join(TABLE), row.table_with(best)?.as_bytes())?;
            println!("{TABLE} now has {}. Run `cargo xtask build`.", best.name());
        }
        None => println!("{TABLE} stays as it is."),
    }
    Ok(())
}

/// The geometric mean of the incumbent's time over a contender's, if both have one on every row.
fn gain(results: &Value, contender: &str) -> Option<f64> {
    let rows = results["rows"].as_array().filter(|rows| !rows.is_empty())?;
    let logarithm = |row: &Value| Some((row["ours"][INCUMBENT].as_f64()? / row["ours"][contender].as_f64()?).ln());
    Some((rows.iter().map(logarithm).sum::<Option<f64>>()? / rows.len() as f64).exp())
}

/// Candidates are built in a copy, so that an interrupted sweep leaves the checkout as it was.
fn copy_of_checkout() -> Result<PathBuf> {
    let tree = root().join("target/sweep/tree");
    for file in Command::new("git").arg("ls-files").current_dir(root()).read()?.lines() {
        shell::write(&tree.join(file), &fs::read(root().join(file))?)?;
    }
    if !tree.join("target/tools").exists() {
        fs::create_dir_all(tree.join("target"))?;
        fs::create_dir_all(tools::folder())?;
        symlink(tools::folder(), tree.join("target/tools"))?;
    }
    Ok(tree)
}

/// A row of the table.
struct Row {
    arch: Arch,
    index: usize,
    family: Family,
    tiling: Tiling,
}

impl Row {
    fn of(kernel: &str) -> Result<Self> {
        let mut variants = Arch::ALL.into_iter().flat_map(table::variants);
        let Variant { arch, family, .. } =
            variants.find(|variant| variant.to_string() == kernel).context("there is no such kernel")?;
        let index = table::families(arch).iter().take_while(|other| **other != family).count();
        Ok(Self {
            arch,
            index,
            family,
            tiling: family.tiling().context("that kernel has no keys and stages to choose")?,
        })
    }

    /// The table's source, with a candidate in this row.
    fn table_with(&self, Candidate { keys, stages }: Candidate) -> Result<String> {
        let source = fs::read_to_string(root().join(TABLE))?;
        let mut lines: Vec<String> = source.lines().map(String::from).collect();
        let start = format!("const {}:", self.arch.name().to_uppercase());
        let rows = lines.iter_mut().skip_while(|line| !line.starts_with(&start)).skip(1);
        let line = rows.filter(|line| !line.trim_start().starts_with("//")).nth(self.index);
        let old = format!(", {}, {}", self.tiling.keys, self.tiling.stages);
        let (at, line) = line.and_then(|line| Some((line.rfind(&old)?, line))).context("each row must be one line")?;
        line.replace_range(at..at + old.len(), &format!(", {keys}, {stages}"));
        Ok(lines.join("\n") + "\n")
    }

    /// Builds the Python package with a candidate in this row, and leaves it in `package`.
    fn build(&self, candidate: Candidate, tree: &Path, package: &Path) -> Result<()> {
        shell::write(&tree.join(TABLE), self.table_with(candidate)?.as_bytes())?;
        let names = self.family.elements(self.arch).iter().map(|&element| {
            let name = Variant { arch: self.arch, family: self.family, element }.to_string();
            name.replace(&format!("_n{}", self.tiling.keys), &format!("_n{}", candidate.keys))
        });
        cargo(&["xtask", "build"]).args(names).current_dir(tree).read()?;
        cargo(&["xtask", "python"]).current_dir(tree).read()?;
        fs::create_dir_all(package.parent().context("it lies in target")?)?;
        Ok(fs::rename(tree.join("target/python"), package)?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_tiled_row_can_be_rewritten_and_no_other_changes() {
        let source = fs::read_to_string(root().join(TABLE)).unwrap();
        for variant in Arch::ALL.into_iter().flat_map(table::variants).filter(|it| it.family.tiling().is_some()) {
            let row = Row::of(&variant.to_string()).unwrap();
            let table = row.table_with(Candidate { keys: 777, stages: 99 }).unwrap();
            let old = format!(", {}, {}", row.tiling.keys, row.tiling.stages);
            assert!(table.contains(", 777, 99)") || table.contains(", 777, 99, Source"), "{variant}");
            assert_eq!(table.replace(", 777, 99", &old), source, "{variant}");
        }
    }

    #[test]
    fn a_gain_needs_a_time_on_every_row() {
        let results = json!({"rows": [{"ours": {"fmha": 8.0, "a": 1.0, "b": 1.0}}, {"ours": {"fmha": 1.0, "a": 2.0}}]});
        assert!((gain(&results, "a").unwrap() - 2.0).abs() < 1e-12);
        assert_eq!(gain(&results, "b"), None);
    }
}
