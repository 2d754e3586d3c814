//! The project's tasks: `cargo xtask --help`.

mod kernels;
mod package;
mod shell;
mod tools;

use anyhow::Result;
use clap::Parser;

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
    /// Put the crates in target/dist.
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
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Build { check, names } => kernels::build(&names, check),
        Task::Package { trial } => package::all(trial),
        Task::LintKernels { names } => kernels::lint(&names),
    }
}
