//! A warpgroup that owns 256 channels of the output: it sums them with the scorer's weights, and stores them.

use fmha_params::schedule::Work;

use super::source::{self, Call};
use super::stage::{Side, Stage, Weights, is_quad_leader};
use super::{KEYS, blocks_of, release, rows, works};
use crate::epilogue::{Target, normaliser, store_quad};
use crate::fragment::{Fragment, Quad};
use crate::ptx::cta::NamedBarrier;
use crate::ptx::tma::{self, Map};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{pin, warp};
use crate::schedule::SharedWork;
use crate::scores::per_head;
use crate::sm90::output;
use crate::softmax::Totals;
use crate::source::tma::panel_box;

pub type Output = [f32; 128];

/// The whole role.
pub fn run(call: Call, side: Side) {
    let (mut works, mut ring, mut places) = (works().consumer(), Stage::default(), Weights::default());
    if call.has_fp8() {
        ring.mark_widened();
    }
    let items_a_block = 1 + u32::from(call.has_own_values());
    // The first round has no tile of its own, and so only one item.
    let (mut items, mut sinks) = (1, [0.0; 2]);
    loop {
        let mut output = [0.0; _];
        let mut totals = [Totals { max: 0.0, sum: 0.0 }; 2];
        // A tile's blocks, and then the next one's Q.
        let mut item = 0;
        let stage = loop {
            let stage = ring.advance();
            source::widen(call, ring, side);
            stage.wait_until_handed(side);
            item += 1;
            if item == items {
                break stage;
            }
            if item & (items_a_block - 1) == 0 {
                let weights = places.advance();
                totals = if item + 1 == items { weights.totals() } else { totals };
                accumulate(&mut output, weights, stage, side, item == items_a_block);
            }
            stage.release(side, call.ctas());
        };
        if items > 1 {
            Finished { work: works.held_again().buffer, output, totals, sinks }.store(call, stage, side);
            release(works.held_again());
        }

        let work = works.wait();
        let blocks = blocks_of(work.buffer).len();
        if blocks == 0 {
            return tma::wait_for_stores();
        }
        (items, sinks) = (blocks * items_a_block + 1, sinks_of(call, work.buffer));
        tma::wait_for_stores();
        stage.release(side, call.ctas());
        warp::sync();
    }
}

/// Adds a block's `P V`.
fn accumulate(output: &mut Output, weights: Weights, values: Stage, side: Side, is_first: bool) {
    let factors = weights.factors();
    if warp::any(!is_first & (factors != [1.0; 2])) {
        core::hint::cold_path();
        Quad::scale(output, factors);
    }
    pin(output);
    wgmma::fence();
    for step in 0..KEYS / 16 {
        // No one instruction may need more registers than a thread starts with, which rules out a width of 256.
        for part in 0..2 {
            let values = values.half(side).slabs::<128>(2 * part as u32).row_step(step);
            // SAFETY: the wait follows at once.
            unsafe {
                output.as_chunks_mut::<64>().0[part].add_product::<0, 1>(weights.tile().column_step(step), values)
            };
        }
    }
    wgmma::commit();
    wgmma::wait::<0>();
    pin(output);
}

/// The sinks of the thread's rows. They are fetched long before the tensor cores would wait for them.
fn sinks_of(call: Call, work: SharedWork) -> [f32; 2] {
    let head = work.read().head;
    rows(call).map(|row| per_head(call.args().outputs.sink, head + row.head, f32::NEG_INFINITY))
}

/// A tile that has seen all its keys.
struct Finished {
    work: SharedWork,
    output: Output,
    totals: [Totals; 2],
    sinks: [f32; 2],
}

impl Finished {
    /// Whole panels of 16-bit rows go by TMA, through a `stage` that nobody else is using.
    fn store(mut self, call: Call, stage: Stage, side: Side) {
        source::conclude(call, &mut self.output, self.work, side);
        let (args, work) = (call.args(), self.work.read());
        let is_whole = (work.slot == Work::WHOLE) & (work.tokens == args.schedule.panel_tokens);
        if warp::any(is_whole & !args.outputs.unnormalised) {
            Quad::scale(&mut self.output, [0, 1].map(|row| normaliser(self.totals[row], self.sinks[row])));
            let coordinates = |slab| panel_box(args, &work, 0, side.slabs().start + slab);
            let (tile, map) = (stage.half(side).afresh(), Map::new(&call.maps.out));
            output::store(&self.output, tile, NamedBarrier(2 + side.0), map, coordinates);
            if side == Side::RIGHT && (args.outputs.lse.exists() || args.outputs.row_max.exists()) {
                self.conclude_rows(call, side);
            }
        } else {
            let targets = self.conclude_rows(call, side);
            Quad::scale(&mut self.output, targets.map(|target| target.factor));
            store_quad(&self.output, &targets, 256 * side.0);
        }
    }

    /// The right half stores the rows' statistics, as it has the more time to spare at the start of a tile.
    fn conclude_rows(&self, call: Call, side: Side) -> [Target; 2] {
        let (work, rows, leader) = (self.work.read(), rows(call), is_quad_leader() & (side == Side::RIGHT));
        [0, 1].map(|row| Target::of_work(call.args(), &work, rows[row], self.totals[row], leader))
    }
}
