//! The project's tasks: `cargo xtask --help`.

mod kernels;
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
    /// Run clippy on one kernel of each kind.
    LintKernels {
        /// Only the kernels whose names contain one of these.
        names: Vec<String>,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Build { check, names } => kernels::build(&names, check),
        Task::LintKernels { names } => kernels::lint(&names),
    }
}
