//! The project's tasks: `cargo xtask --help`.

mod kernels;
mod package;
mod python;
mod shell;
mod stress;
mod tools;

use std::process::Command;

use anyhow::Result;
use clap::Parser;

use shell::{Run, root};

/// Builds, tests, benchmarks and packages fmha. Each task installs what it needs under target/tools.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the kernels into the bundles that the library embeds.
    Build {
        /// Write no bundle, and fail if one is stale.
        #[arg(long)]
        check: bool,
        /// Only the kernels whose names contain one of these; the others stay as they are.
        names: Vec<String>,
    },
    /// Compute attention, check it and say where it ran: on the GPU if there is one, and else on the simulator.
    Run {
        /// For `fmha run --example`.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Test the GPU at length, and then under compute-sanitizer.
    Stress(stress::Options),
    /// Put the crates and the wheel in target/dist.
    Package {
        /// Then use them, and the last commit through a git URL, as a new user would.
        #[arg(long)]
        trial: bool,
    },
    /// Run clippy on one kernel of each kind.
    LintKernels {
        /// Only the kernels whose names contain one of these.
        names: Vec<String>,
    },
    /// Check and time fmha beside its peers, and write a report to target/bench. `-- --help` lists the options.
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Build the Python package into target/python, for PYTHONPATH.
    Python {
        /// Optimise it as the wheel is.
        #[arg(long)]
        release: bool,
    },
    /// Test the Python package: on the GPU if there is one, and else on the simulator.
    TestPython {
        /// For pytest.
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run ruff and mypy.
    LintPython,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Build { check, names } => kernels::build(&names, check),
        Task::Run { arguments } => {
            let example = ["run", "--package=fmha-cli", "--", "run", "--example"];
            Command::new("cargo").args(example).args(arguments).current_dir(root()).run()
        }
        Task::Stress(options) => stress::run(&options),
        Task::Package { trial } => package::all(trial),
        Task::LintKernels { names } => kernels::lint(&names),
        Task::Bench { arguments } => python::bench(&arguments),
        Task::Python { release } => python::build(release).map(drop),
        Task::TestPython { arguments } => python::test(&arguments),
        Task::LintPython => python::lint(),
    }
}
