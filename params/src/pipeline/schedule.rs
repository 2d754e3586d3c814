//! The host's decisions on which CTA computes what.
//!
//! A call is cut into tiles: a *token tile* (consecutive tokens of one sequence) times a *head tile* (query heads of one
//! KV head, which is GQA packing). Under split-KV several CTAs share a tile's keys. Each leaves a *partial* in the
//! workspace, and the combine kernel merges them.

use super::workspace::Workspace;
use crate::{Divisor, Span, divide};

/// How tiles are dealt to the persistent CTAs.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// CTA `i` takes tiles `i`, `i + grid`, and so on. For tiles that all cost the same.
    #[default]
    Static,
    /// Like `Static`, in clusters of two CTAs that meet the same keys and share their loads.
    CtaPairs,
    /// A CTA that is free takes the next tile from a counter. For tiles that differ.
    Dynamic,
    /// All tiles' key blocks are laid end to end, and each CTA takes an equal share. For sequences with few queries.
    StreamK,
}

/// How one launch of an attention kernel is cut up.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    /// Holds the counter, the plan and the partials.
    pub workspace: Workspace,
    /// How tiles are dealt.
    pub order: Order,
    /// All the tiles, in any order but stream-K. If it `is_planned`, only `end` is set: no run may pass that.
    pub run: Run,
    /// The constants of [`Order::StreamK`].
    pub stream_k: StreamK,
    /// The launch takes the sequences whose number of queries lies here, and leaves the others to another.
    pub query_lens: Span,
    /// Query heads for each KV head.
    pub group: u32,
    /// Heads in a head tile; it divides `group`.
    pub tile_heads: u32,
    /// Tokens in a sub-tile, whose row `r` is token `r / tile_heads` and head `r % tile_heads`.
    pub subtile_tokens: u32,
    /// Tokens in a token tile.
    pub tile_tokens: u32,
    /// How many head tiles there are.
    pub head_tiles: u32,
    /// The most blocks that one `f32` accumulator may sum, or 0 if no tile has more. A longer tile is computed in
    /// *segments*, each of which carries its result to the next through the workspace.
    pub segment_blocks: u32,
    /// The height of a TMA box of keys; see [`run_rows`](crate::kv::tma::run_rows).
    pub run_rows: u32,
    /// Whether the plan kernel has left a [`Run`] for each sequence in the workspace.
    pub is_planned: bool,
    /// Whether segments start at multiples of their size, and tiles are split nowhere else. A row's bits then do not
    /// depend on whether it is split, nor on the tile that it lies in.
    pub has_fixed_boundaries: bool,
    /// Whether each key is read by one tile, or by several at once, so that L2 need not keep it.
    pub reads_keys_once: bool,
    /// Whether the two CTAs of a cluster meet the same keys throughout, and each loads half of them for both.
    pub shares_loads: bool,
    /// Some of the fields above again.
    pub by: Divisors,
}

/// What a CTA divides by on its way to its first load and its last store. A plain division takes a hundred clocks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Divisors {
    /// [`Schedule::group`].
    pub group: Divisor,
    /// [`Schedule::tile_heads`].
    pub tile_heads: Divisor,
    /// [`Schedule::tile_tokens`].
    pub tile_tokens: Divisor,
    /// [`StreamK::columns`] or, in any other order, [`Schedule::head_tiles`].
    pub columns: Divisor,
}

/// Consecutive sequences that have the same tiles and splits. Each split of each tile is one *item* of work.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// One past the number of its last item.
    pub end: u32,
    /// Its sequences.
    pub sequences: Span,
    /// Token tiles in each.
    pub token_tiles: u32,
    /// Splits of each tile.
    pub splits: u32,
    /// How many (sequence, head tile) pairs are worked on together, longest tiles first. Their keys should fit in L2.
    pub section: u32,
    /// Where its partials start, in rows.
    pub first_row: u32,
    /// The number of its first [`SplitTile`](super::SplitTile).
    pub first_record: u32,
}

/// The constants of stream-K. Costs are in units of which a block of keys has [`Self::BLOCK`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamK {
    /// Neighbouring CTAs take the same share for this many head tiles, and so read whole rows of the cache together.
    pub columns: u32,
    /// The head tiles that each of them goes through.
    pub rounds: u32,
    /// The shares: all CTAs, over `columns`.
    pub shares: u32,
    /// What a tile costs beside its blocks.
    pub tile_cost: u32,
    /// The least that a tile costs. Behind a short one, the latency of the next one's loads is not hidden.
    pub least_cost: u32,
    /// What it costs to write and combine a partial. No share is shorter.
    pub split_cost: u32,
}

impl StreamK {
    /// The cost of a block.
    pub const BLOCK: u32 = 4;
}

impl Schedule {
    /// Whether the plan kernel must have run on the workspace: to number the tiles, or only to clear the counter.
    pub fn needs_plan_kernel(&self) -> bool {
        self.is_planned | (self.order == Order::Dynamic)
    }

    /// A sub-tile's tokens, counted from the tile's first, whether or not they exist.
    pub fn tokens_of_subtile(&self, subtile: u32) -> Span {
        Span::new(subtile * self.subtile_tokens, (subtile + 1) * self.subtile_tokens)
    }

    /// The most rows that a tile has, in a sequence of so many `queries`.
    pub fn tile_rows(&self, queries: u32) -> u32 {
        queries.min(self.tile_tokens) * self.tile_heads
    }

    /// The address of a `row` of the tile that lies in the workspace from row `first` on.
    pub fn row_at(&self, first: u32, row: Row) -> u64 {
        self.workspace.row_at(first + row.token * self.tile_heads + row.head)
    }

    /// Whether tiles may be split, so that the combine kernel must follow.
    pub fn may_split(&self) -> bool {
        self.workspace.records != 0
    }

    /// The [`Run::section`] for `ctas`, where L2 holds the keys of `cached` KV heads.
    ///
    /// It has enough pairs for some waves of tiles, as the last section's short tiles are what evens out the CTAs'
    /// ends. Short sequences are nearly bound by DRAM, and cannot afford that.
    pub fn section(&self, run: &Run, cached: u32, ctas: u32) -> u32 {
        let waves = if run.token_tiles <= 12 { 1 } else { 3 };
        let for_waves = divide(waves * ctas - 1, run.token_tiles).0 + 1;
        let in_cache = cached.max(1).saturating_mul(divide(self.group, self.tile_heads).0);
        in_cache.max(for_waves).min(run.sequences.len() * self.head_tiles)
    }
}

/// A query row's place in its tile.
#[derive(Clone, Copy)]
pub struct Row {
    /// Counted from the tile's first token. Past every tile's last for a row that only pads its sub-tile.
    pub token: u32,
    /// Counted from the tile's first head.
    pub head: u32,
}

impl Row {
    /// Row `row` of a `subtile`.
    pub fn new(schedule: &Schedule, subtile: u32, row: u32) -> Self {
        let [token, head] = schedule.by.tile_heads.divide(row);
        let is_padding = token >= schedule.subtile_tokens;
        Self { token: if is_padding { schedule.tile_tokens } else { subtile * schedule.subtile_tokens + token }, head }
    }
}
