//! fmha's GPU kernels.
//!
//! `cargo xtask build` compiles this crate once for each row of [`fmha_params::table`]. So a kernel's tile sizes are
//! plain constants, taken from [`VARIANT`], and `cfg(arch)`, `cfg(family)`, `cfg(converted)` and `cfg(fp8_products)`
//! choose its source. Each folder imports only from those before it in this table.
//!
//! | Folder | Holds |
//! |---|---|
//! | [`ptx`] | the only inline assembly |
//! | [`math`] | fragments, score modifiers, masks, the softmax, FP8, RoPE |
//! | [`pipeline`] | tiles in shared memory, rings of them, the tile scheduler |
//! | [`kv`] | the TMA, `cp.async` and sparse loaders; cache formats |
//! | [`epilogue`] | normalising, LSE, split-KV partials, stores |
//! | [`attention`] | a folder for each kernel, beside its architecture's MMAs |
//! | `ops` | plan, combine, repack, merge, append, `norm_rope`, compress |
//! | `indexer` | the indexer's scores and top-k |
//! | `probes` | kernels that test a Blackwell GPU, and are in no bundle |
//!
//! Every function is inlined and every loop over registers unrolled; the build fails on a call, a spill or local
//! memory.
//!
//! The compiler does not know which instructions a whole warp must reach together, and may copy one into both arms of a
//! branch. Code near them therefore branches only on values that the warp shares, and otherwise selects or predicates.
#![no_std]
#![feature(abi_ptx, asm_experimental_arch)]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
#![allow(clippy::reversed_empty_ranges, reason = "a variant's constants may leave a loop with no turn")]
#![expect(clippy::needless_range_loop, reason = "a register's index says which row and column it holds")]

pub mod attention;
pub mod epilogue;
#[cfg(any(family = "index_topk", family = "index_merge"))]
mod indexer;
pub mod kv;
pub mod math;
mod ops;
pub mod pipeline;
#[cfg(family = "probe")]
mod probes;
pub mod ptx;
mod variant;

pub use variant::VARIANT;
