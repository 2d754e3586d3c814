//! The online softmax of every kernel.
//!
//! A row's probabilities are `exp(score - max)`, where `max` need not be the true maximum, so long as the
//! probabilities, their sum and the output all use the same one. It is raised only when a score passes it by more than
//! the *rescale threshold*. After a row's first block that is rare, so the usual step needs no shuffle and leaves the
//! output alone.

#[cfg(fp8_products)]
pub mod e4m3;
mod lazy;
mod online;
#[cfg(arch = "sm100")]
mod polynomial;
pub mod range;
pub mod swapped;

pub use lazy::Exponents;
pub use online::{Rescale, RowStats, Softmax};
