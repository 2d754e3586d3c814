//! What every suite is written with.
//!
//! A [`Case`] is built into an [`Image`] of host memory, in which all that no query may see is NaN. A [`Target`] loads
//! the image between guard bands, runs it, and compares every row with the reference.

mod case;
mod compare;
mod data;
mod draw;
mod fill;
mod image;
mod loaded;
mod memory;
mod modifiers;
mod parallel;
mod repeat;
mod settings;
mod strides;
mod suite;
mod target;
mod watchdog;

pub use case::{Case, Lengths};
pub use compare::{compare, compare_with_nan, cosine, same_bits};
pub use data::{Data, rng};
pub use draw::{Draw, for_random};
pub use image::{Image, POISON};
pub use loaded::Loaded;
pub use memory::{MemoryUse, counting_allocations};
pub use modifiers::{Hidden, Ranges};
pub use parallel::{on_threads, share_out};
pub use repeat::repeat;
pub use settings::SETTINGS;
pub use strides::Strides;
pub use suite::{Suite, Test};
pub use target::{Target, TargetKind};

/// The result of a test, or of a step of one.
pub type Outcome<T = ()> = Result<T, libtest_mimic::Failed>;

/// Fails the test with a message, unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)*).into());
        }
    };
}
pub(crate) use ensure;

/// Adds a line to the message of a failure.
pub fn noting<T>(outcome: Outcome<T>, note: impl FnOnce() -> String) -> Outcome<T> {
    outcome.map_err(|failed| format!("{}\n{}", failed.message().unwrap_or_default(), note()).into())
}
