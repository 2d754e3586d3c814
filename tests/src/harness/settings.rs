//! How much to test.

use std::num::NonZero;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

/// What the environment asks for. A count that is absent depends on whether the target is a GPU.
pub struct Settings {
    /// `FMHA_SEED`: the seed of the first random case. The next has the next number.
    pub seed: u64,
    /// `FMHA_CASES`: the cases of each random test.
    pub cases: Option<usize>,
    /// `FMHA_PARTS`: so many processes share the machine, and take the random cases and the kernels in turn.
    pub parts: usize,
    /// `FMHA_PART`: the turn of this one, from 0.
    pub part: usize,
    /// `FMHA_SERIAL=1`: one test at a time, and one of its cases at a time.
    pub serial: bool,
    /// `FMHA_LAUNCHES`: the launches of `stress::threads_and_streams`.
    pub launches: Option<usize>,
    /// `FMHA_SECONDS`: after so long, a test starts no more cases or launches.
    pub time_limit: Option<Duration>,
    /// `FMHA_SHRINK_SECONDS`: the time spent on making a failed random case smaller.
    pub shrink_time: Duration,
    /// `FMHA_HANG_SECONDS`: work that takes longer counts as hung, and ends the program.
    pub hang_time: Option<Duration>,
    /// `FMHA_SANITIZER=1`: a checker watches the GPU, so sizes are small and no guard band hides a stray read from it.
    pub sanitizer: bool,
    /// `FMHA_SKIP_UNSUPPORTED=1`: random cases that have no kernel are passed over, for work on a new architecture.
    pub skip_unsupported: bool,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    seed: variable("FMHA_SEED").unwrap_or(0),
    cases: variable("FMHA_CASES"),
    parts: variable("FMHA_PARTS").map_or(1, NonZero::get),
    part: variable("FMHA_PART").unwrap_or(0),
    serial: flag("FMHA_SERIAL"),
    launches: variable("FMHA_LAUNCHES"),
    time_limit: variable("FMHA_SECONDS").map(Duration::from_secs),
    shrink_time: Duration::from_secs(variable("FMHA_SHRINK_SECONDS").unwrap_or(10)),
    hang_time: variable("FMHA_HANG_SECONDS").map(Duration::from_secs),
    sanitizer: flag("FMHA_SANITIZER"),
    skip_unsupported: flag("FMHA_SKIP_UNSUPPORTED"),
});

fn flag(name: &str) -> bool {
    variable(name).is_some_and(|on: u8| on != 0)
}

fn variable<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not `{text}`")))
}
