//! The argument of the indexer's kernels.

use super::{Lists, Sizes, Splitting, Tiles};
use crate::Divisor;
use crate::tensor::Rows;

/// The argument of both kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct IndexArgs {
    /// `[sequence, token, head]`. In ragged tensors the sequence has a stride of 0.
    pub q: Rows,
    /// Likewise.
    pub weights: Rows,
    /// Likewise, and optional.
    pub q_scale: Rows,
    /// `[sequence, token]`: the result.
    pub out: Rows,
    /// The keys.
    pub keys: Keys,
    /// The rows.
    pub tiles: Tiles,
    /// The workspace, unless no row is split.
    pub lists: Lists,
    /// Tiles and buffers.
    pub sizes: Sizes,
    /// Whether rows are split.
    pub splitting: Splitting,
    /// The CTAs of the kernel that scores.
    pub ctas: Divisor,
    /// The heads that exist.
    pub heads: u32,
    /// Whether the weights are bf16, and not `f32`.
    pub has_bf16_weights: bool,
}

/// The pool of keys, and the page table.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    /// `[page, row]`: each key's data.
    pub data: Rows,
    /// `[page, row]`: each key's word of scales. bf16 keys have none, and give their data again.
    pub scales: Rows,
    /// `[sequence]`: its pages. If it is absent, a sequence's page has its number.
    pub table: Rows,
    /// Pages in the pool.
    pub pages: u32,
    /// Keys in a page.
    pub page_size: Divisor,
    /// A run of 2 to this power keys never crosses to another page. It is at most a block if TMA copies, and else 32.
    pub run_log2: u32,
    /// Whether every key is aligned to 16 bytes, and not only to 4.
    pub is_aligned: bool,
    /// Whether TMA copies them, and not threads.
    pub in_bulk: bool,
    /// Whether only one tile reads each key.
    pub are_read_once: bool,
}
