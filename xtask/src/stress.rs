//! The long run on a GPU. docs/testing.md describes it.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::shell::Run;
use crate::tools;
use crate::workspace::Programs;

/// Each tool, and the suites that are small enough for it. `kernels` runs every kernel once.
const SANITIZED: [(&str, &[&str]); 3] = [
    ("memcheck", &["kernels", "basic", "hostile", "random"]),
    ("synccheck", &["kernels", "hostile"]),
    ("racecheck", &["kernels"]),
];

#[derive(Args)]
pub struct Options {
    /// Random problems for dense, ragged and paged keys. Each other random test gets a fifth as many.
    #[arg(long, default_value_t = 50_000)]
    cases: u64,
    /// Launches, over eight threads and streams.
    #[arg(long, default_value_t = 1_000_000)]
    launches: u64,
    /// The seed of the first random problem.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// End each test after so long, even if it is short of its count.
    #[arg(long)]
    seconds: Option<u64>,
    /// cuda, or cuda_sm80 for the sm_80 kernels.
    #[arg(long, default_value = "cuda")]
    target: String,
    /// Leave compute-sanitizer out.
    #[arg(long)]
    no_sanitizer: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let programs = Programs::build(tools::has_gpu())?;
    let program = programs.get("parity")?;
    let filter = |suites: &[&str]| {
        suites.iter().map(|suite| format!("{}::{suite}", options.target)).collect::<Vec<_>>().join(",")
    };
    let listed = |more: &[&str]| Command::new(program).args(["--list", &filter(&["stress"])]).args(more).read();
    ensure!(listed(&[])? != listed(&["--ignored"])?, "there is no GPU to be the target `{}`", options.target);

    let tests = |cases: u64| {
        let mut tests = Command::new(program);
        tests.env("FMHA_CASES", cases.to_string()).env("FMHA_LAUNCHES", options.launches.to_string());
        tests
            .env("FMHA_SEED", options.seed.to_string())
            .envs(options.seconds.map(|it| ("FMHA_SECONDS", it.to_string())));
        tests
    };
    let main = filter(&["random::attention"]);
    tests(options.cases).arg(&main).run()?;
    tests(options.cases.div_ceil(5)).args([&filter(&[""]), "--skip", &main]).run()?;

    for (tool, suites) in SANITIZED.into_iter().filter(|_| !options.no_sanitizer) {
        let mut sanitizer = Command::new("compute-sanitizer");
        sanitizer.args(["--tool", tool, "--error-exitcode", "1"]).arg(program).args(["--quiet", &filter(suites)]);
        sanitizer.env("FMHA_SANITIZER", "1").env("FMHA_SEED", options.seed.to_string());
        sanitizer
            .run()
            .with_context(|| format!("{tool} did not pass (compute-sanitizer comes with the CUDA toolkit)"))?;
    }
    Ok(())
}
