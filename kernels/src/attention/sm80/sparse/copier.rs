//! The copies of one loading warp's rows: whole ones by TMA, or in pieces of 16 bytes by `cp.async`.

use core::ops::Range;

use fmha_params::attention::SparseArgs;
use fmha_params::attention::sm80::sparse::TEAM;
use fmha_params::kv::{Format, Place, Record};

use super::config::{KEYS, key_dim};
use super::groups::SCALES_OFFSET;
use super::keys::{Columns, KeyBlock};
use crate::ptx::barrier::Barrier;
use crate::ptx::{copy, shared, warp};

/// The warp's rows of a block.
pub const ROWS: u32 = KEYS / TEAM;

pub struct Copier {
    member: u32,
    dim: u32,
    /// Whether `cp.async` may have written where TMA will, so that a fence must come between them.
    needs_fence: bool,
    #[cfg_attr(arch = "sm80", expect(dead_code, reason = "it is for TMA"))]
    reads_keys_once: bool,
}

impl Copier {
    pub fn new(call: &SparseArgs, member: u32) -> Self {
        let needs_fence = call.pools[0].format != call.pools[1].format;
        Self { member, dim: key_dim(call), needs_fence, reads_keys_once: call.args.schedule.reads_keys_once }
    }

    /// The key of a block that this lane looks up.
    pub fn own_key(&self) -> u32 {
        self.member * ROWS + warp::lane() % ROWS
    }

    /// Starts the copies of block `turn` of the round in which this lane's row lies at `place`. They complete `full`.
    pub fn start(&mut self, block: KeyBlock, place: Place, turn: u32, full: Barrier) {
        let is_own = warp::lane() / ROWS == turn;
        shared::store_if(is_own, block.flag(self.own_key()), place.exists.into());
        if block.is(Format::V4) {
            let to = block.fp8(Format::V4.row_bytes()).of(self.own_key());
            // SAFETY: a place that exists lies in the pool.
            unsafe { copy::exactly::<8>(is_own, place.exists, to, place.scales) };
        }
        if block.is(Format::V41) | block.is(Format::V41Fp4) {
            let to = block.fp8(SCALES_OFFSET).of(self.own_key());
            // SAFETY: likewise, and the row of e2m1 has twice the scales.
            unsafe {
                copy::exactly::<16>(is_own, place.exists, to, place.scales);
                copy::exactly::<16>(is_own & block.is(Format::V41Fp4), place.exists, to + 16, place.scales + 16);
            }
        }
        #[cfg(not(arch = "sm80"))]
        if !super::config::READS_V41 && self.dim >= 512 && !warp::any(is_own & !place.exists) {
            return self.start_whole(block, is_own, place.channels, full);
        }
        self.needs_fence = true;
        self.start_pieces(block, place, turn);
        copy::arrive_when_done(full);
        warp::sync();
        full.arrive_if(warp::lane() == 0);
    }

    /// The lanes with `is_own` each copy the row at `from`, which exists.
    #[cfg(not(arch = "sm80"))]
    fn start_whole(&self, block: KeyBlock, is_own: bool, from: u64, full: Barrier) {
        let fp8_bytes = if block.is(Format::V4) { Format::V4.row_bytes() } else { Format::V32.row_bytes() };
        let (to, bytes) = if block.is(Format::Plain) { (block.plain(0), 1024) } else { (block.fp8(0), fp8_bytes) };
        let has_tail = block.is(Format::Plain) & (self.dim > 512);
        let reuse = crate::ptx::tma::Reuse::of_keys(self.reads_keys_once);
        if self.needs_fence {
            shared::fence_for_async();
        }
        copy::arrive_when_done(full);
        warp::sync();
        full.expect_if(warp::lane() == 0, ROWS * if has_tail { 2 * 576 } else { bytes });
        // SAFETY: these are the row's bytes.
        unsafe {
            copy::bulk_with_reuse(is_own, (to.of(self.own_key()), from, bytes), full, reuse);
            if has_tail {
                copy::bulk_with_reuse(is_own, (block.tail().of(self.own_key()), from + 1024, 128), full, reuse);
            }
        }
    }

    /// `cp.async` can pad a row with zeros, or replace it by them.
    fn start_pieces(&self, block: KeyBlock, place: Place, turn: u32) {
        let Self { member, dim, .. } = *self;
        let lane = warp::lane();
        let address = if place.exists { place.channels } else { 0 };
        let sources =
            core::array::from_fn(|pass| warp::address_from_lane(address, turn * ROWS + 4 * pass as u32 + lane / 8));
        let rows = Rows { sources, first: member * ROWS + lane / 8 };
        if block.is(Format::V4) {
            rows.copy(block.fp8(0), 0..Format::V4.row_bytes(), u32::MAX);
        } else if block.is(Format::V32) {
            rows.copy(block.fp8(0), 0..Format::V32.row_bytes(), u32::MAX);
        } else if block.is(Format::V41) {
            rows.copy(block.fp8(0), 0..Record::FP8_V41.data_bytes(), u32::MAX);
        } else if block.is(Format::V41Fp4) {
            rows.copy(block.fp8(0), 0..Record::FP4_V41.data_bytes(), u32::MAX);
        } else if dim < 512 {
            rows.copy(block.plain(0), 0..1024, 2 * dim);
        } else {
            rows.copy(block.plain(0), 0..1024, u32::MAX);
            if dim > 512 {
                rows.copy(block.tail(), 1024..2 * 576, u32::MAX);
            }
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
