//! Tests and benchmarks this machine's GPU, and writes down all that happened, failures included.

use std::env::{join_paths, split_paths, var_os};
use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::shell::{Run, write};
use crate::steps::Steps;
use crate::workspace::{EXAMPLES, GPU_EXAMPLES};
use crate::{kit, python, tools};

#[derive(Args)]
pub struct Options {
    /// Run this kit, with `python3` and its torch and pytest, and build nothing. Peers are taken from PYTHONPATH.
    #[arg(long, value_name = "FOLDER")]
    kit: Option<PathBuf>,
    /// Fewer random cases and repeats, and none of the Python tests that compile or start processes.
    #[arg(long)]
    quick: bool,
    /// Leave out the steps whose names start with these.
    #[arg(long, value_name = "STEP", value_delimiter = ',')]
    skip: Vec<String>,
    /// Where report.md and the benchmark's files go.
    #[arg(long, value_name = "FOLDER", default_value = "target/report")]
    out: PathBuf,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(tools::has_gpu(), "nvidia-smi shows no GPU. `cargo xtask kit` prepares this report for another machine");
    let (kit, python, peers) = match &options.kit {
        Some(kit) => (kit.canonicalize().context("there is no such kit")?, "python3".into(), Vec::new()),
        None => (kit::build()?, python::interpreter()?, vec![python::peers()?]),
    };
    let commit = fs::read_to_string(kit.join("commit")).context("that folder is not a kit")?;
    // Without a GPU, its tests would be skipped and the examples simulated, and both would look like passes.
    let opened = Command::new("timeout").arg("30").arg(kit.join("bin/fmha")).args(["diagnose", "--device=cuda"]).read();
    if let Some(error) = opened.err().filter(|error| error.to_string().contains("no CUDA device")) {
        return Err(error);
    }
    fs::create_dir_all(&options.out)?;
    let out = options.out.canonicalize()?;
    let inherited = var_os("PYTHONPATH").unwrap_or_default();
    let python_path = join_paths([kit.clone()].into_iter().chain(peers).chain(split_paths(&inherited)))?;

    let (mut steps, mut logs) = (Steps::default(), String::new());
    for (name, mut command) in commands(&kit, &python, &out, options.quick) {
        if options.skip.iter().any(|skip| name.starts_with(skip)) {
            logs += &format!("\n## {name}\n\nSkipped.\n");
        } else {
            command.current_dir(&kit).env("PYTHONPATH", &python_path).env("PYTHONUNBUFFERED", "1");
            logs += &format!("\n## {name}\n\n```text\n");
            steps.run(name, || record(command, &mut logs));
            logs += "```\n";
        }
        // After every step, since a fault in a GPU can take its machine down.
        let quick = if options.quick { ", quick" } else { "" };
        write(&out.join("report.md"), format!("# fmha {commit}{quick}\n\n{}{logs}", steps.table()).as_bytes())?;
    }
    println!("\nThe report is {}", out.join("report.md").display());
    steps.finish()
}

/// The steps, from the one that asks least of the GPU to the one that asks most.
fn commands(kit: &Path, python: &Path, out: &Path, quick: bool) -> Vec<(String, Command)> {
    let command = |name: &str, seconds: u32, program: &dyn AsRef<OsStr>, arguments: &[&str]| {
        let mut command = Command::new("timeout");
        command.args(["--verbose", "--kill-after=5", &seconds.to_string()]).arg(program).args(arguments);
        (name.to_owned(), command)
    };
    let bin = |name| kit.join("bin").join(name);
    let mut commands = vec![
        command("nvidia-smi", 30, &"nvidia-smi", &["--query-gpu=name,driver_version,power.limit", "--format=csv"]),
        command("info", 30, &bin("fmha"), &["info"]),
        command("diagnose", 30, &bin("fmha"), &["diagnose", "--device=cuda"]),
    ];
    for example in EXAMPLES.into_iter().chain(GPU_EXAMPLES) {
        commands.push(command(&format!("example {example}"), 30, &bin(example), &[]));
    }
    commands.push(command("c", 30, &bin("c"), &["cuda"]));
    commands.push(command("interop", 60, &bin("interop"), &["--ignored"]));

    // One process for each target, so that a fault that ends one context leaves the other targets alone.
    for target in ["cuda", "cust", "cuda_sm80"] {
        let mut parity =
            command(&format!("parity {target}"), 1200, &bin("parity"), &["--quiet", &format!("{target}::")]);
        parity.1.envs(quick.then_some([("FMHA_SECONDS", "3"), ("FMHA_SHRINK_SECONDS", "1")]).into_iter().flatten());
        commands.push(parity);
    }

    let mut pytest = command("python", 1200, &python, &["-m", "pytest", "--quiet", "--tb=short"]);
    let mut bench = command("bench", 3600, &python, &["-m", "bench"]);
    bench.1.arg("--out").arg(out);
    if quick {
        pytest
            .1
            .args(["compile", "transformers", "distributed"].map(|it| format!("--ignore=python/tests/test_{it}.py")));
        bench.1.arg("--quick");
    }
    commands.extend([pytest, bench]);
    commands
}

/// Runs a command, with its output shown and added to `log`.
fn record(mut command: Command, log: &mut String) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // The command keeps the pipe's writing end open, and with it the loop below.
    drop(command);
    for line in BufReader::new(reader).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned() + "\n";
        print!("{line}");
        *log += &line;
    }
    let status = child.wait()?;
    ensure!(status.success(), "{status}");
    Ok(())
}
