//! The description of one attention call, its rules and its tensors.

mod description;
mod format;
mod layouts;
pub mod limits;
mod parts;
mod sizes;
mod validate;

pub use description::Problem;
pub use format::Format;
pub(crate) use layouts::of as layouts;
pub use parts::{AlibiSlopes, Bias, Keys, Mask, Pool, Queries, Selection, SinkBias};
pub(crate) use sizes::{ROPE_DIM, dim_beside, saturate};
pub(crate) use validate::page_table as check_page_table;
pub(crate) use validate::{check_dtype, check_format, check_head_dims, check_heads, check_rope, problem as validate};
