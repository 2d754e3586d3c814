//! How queries, keys and values get from global to shared memory.

pub mod cp_async;
pub mod dense;
pub mod format;
#[cfg(not(arch = "sm80"))]
pub mod prefetch;
#[cfg(not(arch = "sm80"))]
pub mod rings;
pub mod rope;
pub mod sparse;
#[cfg(not(arch = "sm80"))]
pub mod tma;
