//! Attention over sparse KV, as ordinary attention whose keys are the blocks of one pool and then of another.
//!
//! An *entry* is a place in a token's list or, in a pool with no lists, a position in its sequence. A [`Pool`] turns it
//! into a *slot*, and that into an address. In a [`Work`], `view` says which entries of the first pool each token sees,
//! `seen` is the tile's entries of the second pool, and `kv_outer` is the sequence, where any table goes by that.

use super::AttentionCall;
use super::args::Args;
use crate::kv::{PageTable, Pool, Tables};
use crate::math::mask::View;
use crate::math::rope::Rope;
use crate::pipeline::{Batch, Call, Order, Run, Schedule, TokenTile, Warp, Work};
use crate::tensor::Memory;
use crate::{Span, divide};

/// The argument of a kernel for sparse KV. The combine kernel takes its `args`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct SparseArgs {
    /// Of `k` and `v` only the dimensions count. With no lists, `mask` is the window.
    pub args: Args,
    /// A pool that was not given has no capacity, and the format of the other.
    pub pools: [Pool; 2],
    /// Tokens for each entry of the second pool, or 0 if any entries come from lists. Then a tile has one token.
    pub ratio: u32,
    /// What the pools' tables hold.
    pub tables: Tables,
    /// Rotates the output back.
    pub rope: Rope,
    /// Those of the logical indices. They come last, so that other calls read no more lines of the constant cache.
    pub page_tables: [PageTable; 2],
}

/// One block of a tile's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Whether it comes from the second pool.
    pub is_extra: bool,
    /// The entries in its first rows. The rest of its rows must read as zeros.
    pub entries: Span,
}

impl SparseArgs {
    /// The same call, if each of its tiles is a sequence's one token with its lists, in a form from which the compiler can
    /// tell that. The tiles must be whole, unless they `may_split` evenly.
    pub fn as_plain_decode(&self, may_split: bool) -> Option<Self> {
        let (Args { batch, schedule, .. }, mut call) = (self.args, Self { ratio: 0, ..*self });
        call.args.batch = Batch { cu_seqlens_q: 0, q_tokens: 1, ..batch };
        let run = Run { token_tiles: 1, splits: if may_split { schedule.run.splits } else { 1 }, ..schedule.run };
        call.args.schedule =
            Schedule { order: Order::Static, run, is_planned: false, query_lens: Span::ALL, ..schedule };
        let is_even = (schedule.order == Order::Static) & (schedule.run.splits == run.splits) & !schedule.is_planned;
        (self.is_listed() & is_even & (batch.cu_seqlens_q == 0) & (batch.q_tokens == 1)).then_some(call)
    }

    /// One of the pools.
    pub fn pool(&self, is_extra: bool) -> Pool {
        if is_extra { self.pools[1] } else { self.pools[0] }
    }

    /// How many of the whole tile's blocks of `keys` come from the first pool.
    pub fn first_blocks(work: &Work, keys: u32) -> u32 {
        first_entries(work).len().div_ceil(keys)
    }

    /// Block number `index` of `work`, in blocks of `keys`. Each pool's blocks start at the tile's first entry in it.
    pub fn block(work: &Work, index: u32, keys: u32) -> Block {
        let (first, first_blocks) = (first_entries(work), Self::first_blocks(work, keys));
        let is_extra = index >= first_blocks;
        let (all, index) = if is_extra { (work.seen, index - first_blocks) } else { (first, index) };
        let start = all.start + index * keys;
        Block { is_extra, entries: Span::new(start, all.end.min(start + keys)) }
    }

    /// Whether, in a call with lists, the first pool has a window in their place.
    fn has_window(&self) -> bool {
        self.args.batch.kv_lens != 0
    }
}

fn first_entries(work: &Work) -> Span {
    Span::new(work.view.keys(0).start, work.view.keys(work.tokens - 1).end)
}

impl Call for SparseArgs {
    const CARRIES: bool = false;

    fn batch(&self) -> &Batch {
        &self.args.batch
    }

    fn schedule(&self) -> &Schedule {
        &self.args.schedule
    }

    fn has_device_lengths(&self) -> bool {
        self.args.has_device_lengths() | self.pools[0].lens.exists() | self.pools[1].lens.exists()
    }

    fn is_listed(&self) -> bool {
        self.ratio == 0
    }

    fn locate(&self, tile: TokenTile, warp: impl Warp) -> TokenTile {
        let batch = &self.args.batch;
        if self.is_listed() & (batch.cu_seqlens_q != 0) & (self.tables.are_logical() | self.has_window()) {
            core::hint::cold_path();
            return TokenTile { sequence: batch.sequence_of(tile.queries.start, warp), ..tile };
        }
        tile
    }

    fn most_blocks(&self, all: &TokenTile, keys: u32, memory: impl Memory) -> u32 {
        let entries = if self.is_listed() {
            self.pools.map(|pool| pool.listed(all.q_outer(self), all.queries.start, memory))
        } else {
            let Args { batch, mask, schedule, .. } = &self.args;
            let (stored, tokens) =
                (batch.keys(all.sequence, memory).len(), all.queries.len().min(schedule.tile_tokens));
            [mask.reach(tokens, stored), self.pools[1].capacity.min(divide(stored, self.ratio).0)]
        };
        (entries[0].div_ceil(keys) + entries[1].div_ceil(keys)).max(1)
    }

    fn work(&self, tile: &TokenTile, head_tile: u32, keys: u32, memory: impl Memory) -> Work {
        if tile.tokens.is_empty() {
            return Work::default();
        }
        let (work, extra) = if self.is_listed() {
            let (q_outer, token) = (tile.q_outer(self), tile.queries.start + tile.tokens.start);
            let [first, extra] = self.pools.map(|pool| pool.listed(q_outer, token, memory));
            let mut entries = Span { start: 0, end: first };
            if self.has_window() {
                core::hint::cold_path();
                let end = self.args.batch.keys_through(tile.sequence, token, memory);
                entries = Span { start: end.saturating_sub(first), end };
            }
            (
                Work {
                    view: View::of_one(entries),
                    tokens: 1,
                    q_outer,
                    token,
                    head: head_tile * self.args.schedule.tile_heads,
                    partial: Work::OUTPUT,
                    sum: Work::NO_SUM,
                    kv_outer: tile.sequence,
                    ..Work::default()
                },
                extra,
            )
        } else {
            let work = self.args.work(tile, head_tile, keys, memory);
            (work, self.pools[1].capacity.min(divide(first_entries(&work).end, self.ratio).0))
        };
        let blocks = Self::first_blocks(&work, keys) + extra.div_ceil(keys);
        Work { blocks: Span::new(0, blocks.max(1)), seen: Span::new(0, extra), ..work }
    }
}

/// Keys are numbered as the entries of their pool. One whose slot does not exist is hidden apart from this.
impl AttentionCall for SparseArgs {
    const HAS_POSITIONS: bool = false;

    fn args(&self) -> &Args {
        &self.args
    }

    fn first_key(work: &Work, block: u32, keys: u32) -> u32 {
        Self::block(work, block, keys).entries.start
    }

    fn visible(&self, work: &Work, block: u32, keys: u32, token: u32) -> Span {
        let first = work.view.keys(token);
        match (Self::block(work, block, keys).is_extra, self.is_listed()) {
            (false, _) => first,
            (true, true) => work.seen,
            (true, false) => Span::new(0, work.seen.end.min(divide(first.end, self.ratio).0)),
        }
    }
}
