//! The warpgroup that turns keys into weights. Each warp takes 16 keys of a block, and each thread two of those.

use fmha_params::Span;
use fmha_params::gathered::Gathered;
use fmha_params::schedule::Work;
use fmha_params::transposed::KEYS;

use super::keys::KeyBlock;
use super::scales::Scales;
use super::softmax::{SCORERS, Softmax, from_owner, own_rows};
use super::weights::Weights;
use super::{HELD, IS_FP8, ROWS, Rings, Sums, member, plain, quantised, queries, registers_of, shared_tile};
use crate::epilogue::{Row, Target};
use crate::ptx::barrier::Barrier;
use crate::ptx::{cluster, grid, pin, shared, warp};
use crate::ring::{Consumer, Producer};
use crate::rope::Angles;
use crate::schedule::SharedWork;
use crate::scores;

/// The runs of the next `K Q^T`, out of 16, after which a block's weights are handed on. Widening and the products use
/// the same issue slots, and this role is the longest. So the accumulators had best work while it does the softmax.
const DELAY: usize = 12;

/// The whole role. A tile is concluded while the next one's Q is on its way.
pub fn run(call: &Gathered, rings: Rings) {
    let (mut works, mut keys, mut weights) = (rings.works.consumer(), rings.keys.consumer(), rings.weights.producer());
    let (mut last, mut has_last) = (rings.works.held_at(0), false);
    let mut softmax = Softmax::new();
    loop {
        // From this the assembler learns that no warp has diverged.
        SCORERS.sync();
        let (mut work, mut blocks) = (last, Span::default());
        if !(has_last && shared_tile::is_shared()) {
            work = works.wait();
            blocks = warp::uniform_span(work.buffer.read().blocks);
        }
        if !blocks.is_empty() {
            let found = queries::Found::new(&call.args, &work.buffer.read());
            // The accumulators wait for this role, so this wait covers them.
            grid::wait_for_earlier_kernels();
            found.start_copies(&call.args);
        }
        if has_last {
            conclude(call, &last.buffer.read(), softmax, &mut weights);
            last.release();
            warp::sync();
        }
        if blocks.is_empty() {
            return;
        }
        queries::finish_copies();
        SCORERS.sync();
        softmax = weigh_blocks(call, work.buffer, blocks, &mut keys, &mut weights);
        (last, has_last) = (work, true);
    }
}

fn weigh_blocks(
    call: &Gathered,
    work: SharedWork,
    blocks: Span,
    keys: &mut Consumer<KeyBlock>,
    weights: &mut Producer<Weights>,
) -> Softmax {
    let (args, mut softmax, mut withheld, mut index) = (&call.args, Softmax::new(), Barrier(0), blocks.start);
    loop {
        let (block, is_first) = (keys.wait().buffer, index == blocks.start);
        let scales = if IS_FP8 { Scales::take(block) } else { Scales::NONE };
        let hand_on = |runs: usize| {
            if runs == DELAY {
                withheld.arrive_if(!is_first & warp::is_chosen());
            }
        };
        let mut scores = if IS_FP8 { quantised::score(block, &scales, hand_on) } else { plain::score(block) };
        let mut factors = [0, 1].map(|side| scales.factors(side, warp::lane() % 4 * 2));
        pin(&mut factors);
        let present = shared::load(block.present(member()));
        let is_whole = present & 0xFFFF == 0xFFFF;
        if warp::any(!is_whole | scales.has_excess | args.units.explicit | (args.schedule.tile_tokens > 1)) {
            scales.restore(&mut scores);
            adjust(call, &mut scores, work, index, present);
        }

        let (buffer, full) = weights.acquire();
        buffer.clear_factors();
        softmax.step(&mut scores, &args.units, is_first, |factors| buffer.write_factors(factors));
        if scales.has_excess {
            core::hint::cold_path();
            scales.restore(&mut scores);
        }
        buffer.write(&scores);
        if IS_FP8 {
            buffer.write_scales(factors);
        }
        (index, withheld) = (index + 1, full);
        warp::sync();
        full.arrive_if((!IS_FP8 | (index == blocks.end)) & (warp::lane() == 0));
        warp::sync();
        if index == blocks.end {
            return softmax;
        }
    }
}

/// Tells the accumulators where each row goes. The first two warps each take one of their lanes' own rows.
fn conclude(call: &Gathered, work: &Work, softmax: Softmax, weights: &mut Producer<Weights>) {
    let (args, is_owner) = (&call.args, (member() < 2) & (warp::lane() < ROWS / 2));
    let number = own_rows()[0] + member() % 2;
    let row = Row::new(&args.schedule, 0, number);
    let position = Angles::position(call, work, row.token);
    let (mut totals, mut shares) = (softmax.finish(&args.units, member() % 2 == 1), [0.0; _]);
    if shared_tile::is_shared() {
        (totals, shares) = shared_tile::join_totals(totals, number, is_owner);
    }
    let target = Target::of_work(args, work, row, totals, is_owner & (cluster::rank() == 0));
    let (buffer, full) = weights.acquire();
    buffer.write_ending(is_owner, number, target, position);
    buffer.write_shares(is_owner & shared_tile::is_shared(), number, shares);
    warp::sync();
    full.arrive_if(warp::lane() == 0);
}

/// Scales and masks a block that needs it. `present` has a bit for each of the warp's keys.
fn adjust(call: &Gathered, scores: &mut Sums, work: SharedWork, index: u32, present: u32) {
    let args = &call.args;
    if args.units.explicit {
        core::hint::cold_path();
        scores::scale(scores, args, 0);
    }
    let mut seen = [present; 2];
    if args.schedule.tile_tokens > 1 {
        let work = work.read();
        let block = Gathered::block(&work, index, KEYS);
        let below = |entry: u32| !u32::MAX.unbounded_shl(entry.saturating_sub(block.entries.start + 16 * member()));
        seen = own_rows().map(|row| {
            let visible = call.visible(&work, block.is_extra, Row::new(&args.schedule, 0, row).token);
            present & below(visible.end) & !below(visible.start)
        });
    }
    for held in 0..HELD {
        let seen = from_owner(seen, held) >> (warp::lane() / 4);
        for side in 0..2 {
            let i = registers_of(held)[side];
            scores[i] = if seen >> (8 * side) & 1 != 0 { scores[i] } else { f32::NEG_INFINITY };
        }
    }
}
