//! From a finished row to global memory.

mod output_row;
pub mod partial;
mod quad;
#[cfg(not(arch = "sm80"))]
pub mod staged;

pub use output_row::{OutputRow, normaliser, value_scale};
pub use quad::{store_quad, trade};
