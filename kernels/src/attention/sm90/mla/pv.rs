//! A warpgroup that owns 256 channels of the output: it sums them with the QK warpgroup's probabilities, and stores
//! them.

use core::array::from_fn;

use fmha_params::attention::sm90::mla::KEYS;

use super::config::{BOTH_PV_WARPS, Output, PV_WARPS, blocks_of, release, works};
use super::mantissas::{self, Mantissas};
use super::probs::{Probs, TileStats};
use super::source::KvSource;
use super::stage::{Side, Stage};
use super::thread::Thread;
use crate::epilogue::{OutputRow, normaliser, partial, staged, store_quad, value_scale};
use crate::kv::tma::subtile_box;
use crate::math::fragment::{Fragment, Quad};
use crate::math::per_head;
use crate::math::softmax::{RowStats, range};
use crate::pipeline::work::SharedWork;
use crate::ptx::tma::{self, Map};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{cluster, mma, pin, shared, warp};

/// The whole role.
pub fn run(source: impl KvSource, side: Side) {
    let (mut works, mut ring, thread) = (works().consumer(), Stage::default(), Thread::new());
    let (mut places, mut stats) = (Probs::default(), TileStats::default());
    if source.has_fp8() {
        ring.mark_dequantised(side);
    }
    let release_query = |stage: Stage| {
        // PTX wants each phase of a barrier awaited, and the QK warpgroup does not wait for Q to be dequantised.
        if source.has_fp8() {
            stage.wait_until_ready(side, true);
        }
        stage.release(side, source.ctas());
    };
    let items_a_block = 1 + u32::from(source.has_own_values());
    // A round is a tile's blocks, and then the next one's Q. The first has no tile.
    let mut items = 1;
    loop {
        let (mut output, mut item, has_tile) = ([0.0; _], 0, items > 1);
        let stage = loop {
            let stage = ring.advance();
            if !has_tile {
                // No output needs this stage, and its next load should not wait for the first block to be dequantised.
                stage.wait_until_handed(side);
                release_query(stage);
            }
            if source.has_fp8() {
                ring.wait_until_loaded(side);
                source.dequantise(ring, side, thread);
                ring.mark_dequantised(side);
            }
            item += 1;
            if item == items {
                break stage;
            }
            stage.wait_until_handed(side);
            if item & (items_a_block - 1) == 0 {
                let probs = places.advance();
                rescale(&mut output, probs, thread, item == items_a_block);
                if mantissas::MAY_EXIST && source.has_fp8() && Mantissas::of(stage).matter(side) {
                    accumulate_with_mantissas(&mut output, probs, stage, side, thread);
                } else {
                    accumulate(&mut output, probs, stage, side);
                }
            }
            stage.release(side, source.ctas());
        };
        if has_tile {
            let work = works.held_again().buffer;
            source.conclude(&mut output, work, side, thread);
            Finished { work, output, stats: stats.read(thread), side, thread }.store(source, stage);
            if partial::is_later_segment(source.call(), &work.read()) {
                core::hint::cold_path();
                BOTH_PV_WARPS.sync();
                partial::add_segment::<512>(source.args(), &work.read(), 0, [32 * side.0 + thread.quad() / 8 * 8, 8]);
                BOTH_PV_WARPS.sync();
            }
            release(works.held_again());
        }

        let work = works.wait();
        let blocks = blocks_of(work.buffer).len();
        tma::wait_for_stores();
        if has_tile {
            release_query(stage);
        }
        if blocks == 0 {
            // A CTA must not exit while its peer may still give a stage back.
            if source.ctas() > 1 {
                cluster::sync();
            }
            return;
        }
        items = blocks * items_a_block + 1;
        per_head::prefetch(source.args().outputs.sink, work.buffer.read().head + source.rows(thread)[0].head);
        warp::sync();
    }
}

/// Gets the output and the probabilities ready for a block's `P V`.
fn rescale(output: &mut Output, probs: Probs, thread: Thread, is_first: bool) {
    let factors = probs.factors(thread);
    // This is for the probabilities. The QK warpgroup, which wrote them, has less time for it.
    shared::fence_for_async();
    if warp::any(!is_first & (factors != [1.0; 2])) {
        core::hint::cold_path();
        Quad::scale(output, factors);
    }
}

fn accumulate(output: &mut Output, probs: Probs, values: Stage, side: Side) {
    pin(output);
    wgmma::fence();
    for step in 0..KEYS / 16 {
        // No one instruction may need more registers than a thread starts with, which rules out a width of 256.
        for part in 0..2 {
            let values = values.half(side).slabs::<128>(2 * part as u32).row_step(step);
            // SAFETY: the wait follows at once.
            unsafe { output.as_chunks_mut::<64>().0[part].add_product::<0, 1>(probs.tile().column_step(step), values) };
        }
    }
    wgmma::commit();
    wgmma::wait::<0>();
    pin(output);
}

/// The same with the probabilities in registers, where each group of channels gets its own multiple of them.
fn accumulate_with_mantissas(output: &mut Output, probs: Probs, values: Stage, side: Side, thread: Thread) {
    for part in 0..2 {
        let mut step = 0;
        while step < KEYS / 16 {
            let plain = mma::load_matrices(thread.matrix_row(probs.tile()).at(0, 16 * step));
            let mut scaled = Mantissas::of(values).times(plain, 2 * side.0 + part as u32, step, thread);
            let sums = &mut output.as_chunks_mut::<64>().0[part];
            pin(&mut scaled);
            pin(sums);
            wgmma::fence();
            let values = values.half(side).slabs::<128>(2 * part as u32).row_step(step);
            // SAFETY: the wait follows at once.
            unsafe { sums.add_register_product::<1>(scaled, values, true) };
            wgmma::commit();
            wgmma::wait::<0>();
            pin(sums);
            step = warp::uniform(step + 1);
        }
    }
}

/// A thread's part of a tile that has seen all its keys.
struct Finished {
    work: SharedWork,
    output: Output,
    stats: [RowStats; 2],
    side: Side,
    thread: Thread,
}

impl Finished {
    /// Whole sub-tiles of 16-bit rows go by TMA, through the `stage` of the next tile's Q once the QK warpgroup has
    /// taken that.
    fn store(mut self, source: impl KvSource, stage: Stage) {
        let (args, side) = (source.args(), self.side);
        let rows = source.rows(self.thread);
        let sinks =
            rows.map(|row| per_head::load(args.outputs.sink, self.work.read().head + row.head, f32::NEG_INFINITY));
        stage.wait_until_handed(side);
        let work = self.work.read();
        let is_whole = work.is_final() & (work.tokens == args.schedule.subtile_tokens);
        if warp::any(is_whole & !args.outputs.unnormalised) {
            // Sparse pools have none.
            let scale = if cfg!(family = "sm90_mla") { value_scale(args, work.kv_head) } else { 1.0 };
            let factors =
                [0, 1].map(|row| range::unboosted(normaliser(self.stats[row], sinks[row]) * scale, &args.units));
            self.store_through(stage, source, factors);
            // The right warpgroup has the more time to spare at the start of a tile.
            if side == Side::RIGHT && (args.outputs.lse.exists() || args.outputs.row_max.exists()) {
                self.conclude_rows(source);
            }
        } else {
            let targets = self.conclude_rows(source);
            Quad::scale(&mut self.output, targets.map(|target| target.factor));
            store_quad(&self.output, &targets, 256 * side.0);
        }
    }

    /// An SM stores only 32 bytes a clock, so the first slabs start on their way while the others are still written.
    fn store_through(&self, stage: Stage, source: impl KvSource, factors: [f32; 2]) {
        let (tile, map) = (stage.half(self.side).afresh(), Map::new(&source.maps().out));
        for slab in 0..4 {
            let values: [f32; 32] = from_fn(|i| self.output[32 * slab as usize + i] * factors[Quad::row(i)]);
            staged::write(self.thread.matrix_row(tile), 64 * slab, &values);
            let to = |_| subtile_box(source.args(), &self.work.read(), 0, self.side.slabs().start + slab);
            staged::store(tile.slabs::<64>(slab), (PV_WARPS.nth(self.side.0), self.thread.is_first()), map, to);
        }
        tma::commit_stores();
    }

    /// Stores the rows' statistics.
    fn conclude_rows(&self, source: impl KvSource) -> [OutputRow; 2] {
        let (work, rows) = (self.work.read(), source.rows(self.thread));
        let leader = (self.thread.in_quad() == 0) & (self.side == Side::RIGHT);
        [0, 1].map(|row| OutputRow::of_work(source.args(), &work, rows[row], self.stats[row], leader))
    }
}
