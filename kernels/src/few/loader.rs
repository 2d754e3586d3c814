//! A warp that copies a quarter of each block's rows.
//!
//! Its lanes look up the rows of several blocks at once, a *round*, and a round ahead, so that no copy waits for an index.

use core::ops::Range;

use fmha_params::few::TEAM;
use fmha_params::gathered::{Block, Format, Gathered, Place};
use fmha_params::schedule::Work;

use super::keys::{Blocks, Columns, KeyBlock};
use super::{FEW, KEYS, Rings};
use crate::epilogue::Row;
use crate::ptx::{copy, global, grid, shared, warp};
use crate::schedule::{ThisWarp, start_walk};
use crate::source::gather::Lookup;

/// The warp's rows of a block.
const ROWS: u32 = KEYS / TEAM;
/// Blocks in a round.
const ROUND: u32 = 32 / ROWS;

/// The whole role. All four warps walk the schedule, and the first tells the other roles.
pub fn run(call: &Gathered, rings: Rings, member: u32) {
    let (mut works, mut keys) = (rings.works.producer(), rings.keys.producer());
    let mut walk = start_walk(call, KEYS);
    let row = member * ROWS + warp::lane() % ROWS;
    loop {
        let work = walk.next(call, ThisWarp);
        // Every other role waits for this one, so one wait covers them all.
        grid::wait_for_earlier_kernels();
        let mut ahead = Looked::up(call, &work, work.blocks.start, row);
        if member == 0 {
            let (slot, published) = works.acquire();
            slot.write(work);
            published.arrive_if(warp::lane() == 0);
        }
        let blocks = Blocks::of(&work);
        let Range { start: mut first, end } = blocks.indices();
        if first == end {
            return;
        }
        prefetch_queries(call, &work, member);

        while first < end {
            let next = Looked::up(call, &work, first + ROUND, row);
            let place = ahead.lookup.place(call, &call.pool(ahead.block.is_extra), ahead.block.entries, row);
            for index in first..end.min(first + ROUND) {
                let (stage, full) = keys.acquire();
                copy_rows(call, blocks.at(call, index, stage), place, member, index - first);
                copy::arrive_when_done(full);
                warp::sync();
                full.arrive_if(warp::lane() == 0);
            }
            (ahead, first) = (next, first + ROUND);
        }
    }
}

/// One lane's row of a round.
struct Looked {
    block: Block,
    lookup: Lookup,
}

impl Looked {
    fn up(call: &Gathered, work: &Work, first: u32, row: u32) -> Self {
        let index = first + warp::lane() / ROWS;
        let mut block = Gathered::block(work, index, KEYS);
        block.entries.end = if index < work.blocks.end { block.entries.end } else { block.entries.start };
        Self { block, lookup: Lookup::fetch(call, &call.pool(block.is_extra), work, block.entries, row) }
    }
}

/// The scoring warps load Q only when they reach the tile, so its way from DRAM starts here.
fn prefetch_queries(call: &Gathered, work: &Work, member: u32) {
    let (args, Row { token, head }) = (&call.args, Row::new(&call.args.schedule, 0, warp::lane() % FEW.rows));
    let row = args.q.at(work.q_outer, work.token + token.min(work.tokens - 1), work.head + head);
    for slab in [2 * member, 2 * member + 1] {
        global::prefetch(row + 2 * u64::from((64 * slab).min(args.k.dim - 1)));
    }
}

/// Starts the copies of block `turn` of the round in which this lane's row lies at `place`.
fn copy_rows(call: &Gathered, block: KeyBlock, place: Place, member: u32, turn: u32) {
    let (lane, dim) = (warp::lane(), call.args.k.dim);
    let (is_own, own_row) = (lane / ROWS == turn, member * ROWS + lane % ROWS);
    shared::store_if(is_own, block.flag(own_row), place.exists.into());
    if block.is(Format::V4) {
        // SAFETY: a place that exists lies in the pool.
        unsafe {
            copy::exactly::<8>(is_own, place.exists, block.fp8(Format::V4.row_bytes()).of(own_row), place.scales)
        };
    }

    let address = if place.exists { place.channels } else { 0 };
    let sources = core::array::from_fn(|pass| {
        let owner = turn * ROWS + 4 * pass as u32 + lane / 8;
        let [low, high] = [address as u32, (address >> 32) as u32].map(|half| warp::from_lane(half, owner));
        u64::from(high) << 32 | u64::from(low)
    });
    let rows = Rows { sources, first: member * ROWS + lane / 8 };
    if block.is(Format::V4) {
        rows.copy(block.fp8(0), 0..Format::V4.row_bytes(), u32::MAX);
    } else if block.is(Format::V32) {
        rows.copy(block.fp8(0), 0..Format::V32.row_bytes(), u32::MAX);
    } else if dim < 512 {
        rows.copy(block.plain(0), 0..1024, 2 * dim);
    } else {
        rows.copy(block.plain(0), 0..1024, u32::MAX);
        if dim > 512 {
            rows.copy(block.tail(), 1024..2 * 576, u32::MAX);
        }
    }
}

/// A lane's rows of a block. It shares each with seven neighbours, and they copy 128 bytes at a time.
struct Rows {
    /// The address of each, or 0 if it does not exist.
    sources: [u64; ROWS as usize / 4],
    /// The key of the first. The others are every fourth after it.
    first: u32,
}

impl Rows {
    /// Starts the copies of these `bytes` of each row. Those from `stored` on are zeros.
    fn copy(&self, to: Columns, bytes: Range<u32>, stored: u32) {
        let offset = warp::lane() % 8 * 16;
        let to = to.from(self.first, offset);
        for pass in 0..self.sources.len() {
            let (source, to) = (self.sources[pass], to.of(4 * pass as u32));
            let from = source + u64::from(offset);
            for step in 0..(bytes.end - bytes.start).div_ceil(128) {
                let at = bytes.start + 128 * step;
                let (active, exists) = (at + offset < bytes.end, (source != 0) & (at + offset < stored));
                // SAFETY: the bytes that a row stores lie in the pool.
                unsafe { copy::exactly::<16>(active, exists, to + 128 * step, from + u64::from(at)) };
            }
        }
    }
}
