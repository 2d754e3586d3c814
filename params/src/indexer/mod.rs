//! The indexer's kernels: scores and top-k in one, and the merge of the rows that were split.
//!
//! A *row* here is a query token with all its heads, and a *tile* up to four rows of one sequence.

mod args;
mod lists;
mod schedule;
mod shape;

pub use args::{IndexArgs, Keys};
pub use lists::{Lists, Part, Split};
pub use schedule::{Splitting, Tiles, Walk, Work};
pub use shape::{KeyFormat, MergePlan, Shape, SharedPlan, Sizes, blocks_at_once};

/// The channels of a query's head, and of a key.
pub const DIM: u32 = 128;
/// The most heads. Fewer are padded.
pub const HEADS: u32 = 64;
/// The most keys that a row chooses.
pub const MAX_TOPK: u32 = 2048;
/// Keys in a block: 32 for each warp of a warpgroup, or four for each lane of a warp.
pub const BLOCK: u32 = 128;
/// The warps that select, among which a tile's rows are dealt.
pub const SELECTORS: u32 = 4;
/// The bins that each warp of a team adds to its histogram of scores.
pub const BINS: u32 = 256;
/// Their room, with some for the scores that are not counted, and for the result of a pass.
pub const HISTOGRAM_BYTES: u32 = 4 * BINS + EXCHANGE_BYTES;
/// The room through which up to 16 warps exchange a word each, twice over.
pub const EXCHANGE_BYTES: u32 = 128;
