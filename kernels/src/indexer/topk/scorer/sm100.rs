//! The products by `tcgen05`: a whole block times the heads of all rows, into the warpgroup's half of tensor memory.
//!
//! Each warpgroup starts its own, so one's product runs while the other sums. It reads the result in the layout of
//! `wgmma`, in which a thread needs only a quarter of the weights.

use core::array::from_fn;

use fmha_params::attention::sm100::{COLUMNS, Form};
use fmha_params::indexer::{HEADS, IndexArgs, KeyFormat, Work};
use fmha_params::pipeline::layout::ROW_BYTES;

use super::blocks::{self, Blocks};
use super::keys::{Keys, Stored};
use super::queries::{self, STEPS};
use super::sums::{Totals, Weights};
use crate::indexer::topk::pipelines::{FORMAT, KeyBlock, PRODUCTS, SCORERS, SHAPE, Thread, WARPGROUPS};
use crate::ptx::barrier::Barrier;
use crate::ptx::tcgen05::{self, Cell, Left};
use crate::ptx::{cta, shared, warp};

/// The first scoring warp, which holds the tensor memory.
const OWNER: u32 = 8;
const ALLOCATION: u32 = PRODUCTS + 16;
/// The rows of one product. Widened FP4 keys lie in tensor memory, since shared memory is too slow to take them in and
/// out again, and leave room for only two.
const ROWS_AT_ONCE: usize = if matches!(FORMAT, KeyFormat::Fp4) { 2 } else { 4 };
/// The first column of those keys.
const WIDENED: u32 = 2 * HEADS;

/// One warpgroup's products.
pub struct Products {
    warpgroup: u32,
    result: Cell,
    /// That of the next phase of its [`done`].
    parity: u32,
}

fn done(warpgroup: u32) -> Barrier {
    Barrier(shared::base() + PRODUCTS + 8 * warpgroup)
}

impl Products {
    pub fn set_up(meeting: impl FnOnce()) {
        let number = cta::thread().wrapping_sub(32 * OWNER);
        if number < SHAPE.scorers() {
            done(number).init(1);
        }
        warp::sync();
        if warp::index() == OWNER {
            tcgen05::allocate::<1>(shared::base() + ALLOCATION);
        }
        tcgen05::meet(meeting);
    }

    pub fn new(warpgroup: u32) -> Self {
        let memory = Cell(warp::uniform(shared::load(shared::base() + ALLOCATION)));
        Self { warpgroup, result: memory.right(warpgroup * COLUMNS / 2), parity: 0 }
    }

    pub fn finish(self) {
        tcgen05::meet(|| SCORERS.sync());
        if warp::index() == OWNER {
            tcgen05::free::<1>(self.result);
        }
    }

    /// Scores a tile's blocks.
    pub fn score(&mut self, args: &IndexArgs, work: &Work, blocks: &mut Blocks) {
        queries::replace(args, work, SHAPE.rows() == 4 && work.rows > 2);
        match work.rows {
            1 => self.score_rows::<1>(blocks),
            3.. if SHAPE.rows() == 4 => self.score_rows::<4>(blocks),
            _ => self.score_rows::<2>(blocks),
        }
    }

    fn score_rows<const ROWS: usize>(&mut self, blocks: &mut Blocks) {
        let thread = Thread::this();
        let weights: [_; ROWS] = from_fn(|row| Weights::load(thread, row as u32));
        let (own_lanes, at_once) = (self.result.down(warp::index() % 4 * 32), ROWS.min(ROWS_AT_ONCE));
        blocks.each(thread, |keys, scores| {
            let own = Keys::new(Stored::load(keys.buffer, thread, ROWS == 4));
            if FORMAT == KeyFormat::Fp4 {
                widen(&own, own_lanes.right(WIDENED));
            }
            let mut totals = Totals::<ROWS>::new(thread, scores, own.scales);
            for row in 0..ROWS {
                if row % at_once == 0 {
                    self.multiply(keys.buffer, row as u32, at_once as u32);
                }
                if row == 0 {
                    blocks::release(keys, thread);
                }
                let first = own_lanes.right((row % at_once) as u32 * HEADS);
                let halves = [0, 16].map(|lane| weights[row].sums(tcgen05::load_quads(first.down(lane))));
                if ROWS == 4 && row < 3 {
                    halves.into_iter().for_each(|sums| totals.finish_here(sums));
                }
                totals.add(row, halves);
            }
        });
    }

    /// Multiplies the keys with so many `rows` from `first` on, once the warpgroup has read its last result, and waits.
    fn multiply(&mut self, keys: KeyBlock, first: u32, rows: u32) {
        if FORMAT != KeyFormat::Fp4 {
            // Threads have copied the keys, if TMA cannot.
            shared::fence_for_async();
        }
        tcgen05::meet(|| WARPGROUPS.nth(self.warpgroup).sync());
        if warp::index().is_multiple_of(4) {
            warp::alone(|| self.start(keys, first, rows));
        }
        done(self.warpgroup).wait(self.parity);
        self.parity ^= 1;
        warp::sync();
        tcgen05::fence_after_wait();
    }

    fn start(&self, keys: KeyBlock, first: u32, rows: u32) {
        // e4m3 has the number of f16.
        let instruction = Form::TALL.instruction(FORMAT == KeyFormat::Bf16, rows * HEADS, false);
        for step in 0..STEPS as u32 {
            let a = match FORMAT {
                KeyFormat::Fp4 => Left::Tensor(self.result.right(WIDENED + 8 * step)),
                _ => Left::Shared(keys.tile().column_step(step)),
            };
            let b = queries::tile().column_step(step).advance(first * HEADS * ROW_BYTES);
            if SHAPE.has_fp8_products() {
                tcgen05::multiply_e4m3(self.result, a, b, instruction, step > 0);
            } else {
                tcgen05::multiply::<1>(Form::TALL, self.result, a, b, instruction, step > 0);
            }
        }
        tcgen05::arrive_when_done::<1>(done(self.warpgroup));
    }
}

/// Stores this warp's FP4 keys in e4m3, from `first` on.
fn widen(own: &Keys, first: Cell) {
    for half in 0..2 {
        let keys = [0, 1].map(|lower| own.widen(2 * half as usize + lower));
        for strip in 0..2 {
            let words = from_fn(|i| keys[i / 2 % 2][4 * strip + i / 4 * 2 + i % 2]);
            tcgen05::store_strip(first.down(16 * half).right(16 * strip as u32), words);
        }
    }
    tcgen05::finish_stores();
}
