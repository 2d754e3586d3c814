//! The arguments of the attention kernels, and each kernel's plan of warps and memory.

mod args;
mod plain_decode;
pub mod sm100;
pub mod sm80;
pub mod sm90;
mod sparse_args;
mod tiling;

pub use args::{Args, AttentionCall};
pub use plain_decode::PlainDecode;
pub use sparse_args::{Block, SparseArgs};
pub use tiling::{Source, SparseTiling, Tiling};
