//! The warpgroup that turns keys into weights.
//!
//! Its `Q K^T` and its softmax follow each other, and together set the kernel's pace. So the halves get a block's weights
//! only near the end of the next `Q K^T`: they do not slow that product, and work under the softmax after it.

use super::query::{LEFT_STEPS, Query, STEPS};
use super::source::{self, Call, Masks};
use super::stage::{Side, Stage};
use super::thread::Thread;
use super::weights::{TileTotals, Weights};
use super::{KEYS, STAGES, blocks_of, release, rows, works};
use crate::fragment::Quad;
use crate::ptx::{pin, warp, wgmma};
use crate::schedule::SharedWork;
use crate::scores;
use crate::softmax::Softmax;

pub type Scores = [f32; KEYS as usize / 2];

/// The steps of the next `Q K^T` after which the left and the right half get a block's weights, if they wait for it.
const HAND_STEPS: [u32; 2] = [24, STEPS];

/// The whole role.
pub fn run(call: Call) {
    let (mut works, mut ring, thread) = (works().consumer(), Stage::default(), Thread::new());
    let (mut places, mut totals) = (Weights::default(), TileTotals::default());
    let has_own_values = call.has_own_values();
    // A delay holds a stage for longer. Two stages cannot afford that, nor can a left half with FP8 to widen or V to wait for.
    let delays = [STAGES > 2 && !call.has_fp8() && !has_own_values, STAGES > 2];
    loop {
        let work = works.wait();
        let blocks = blocks_of(work.buffer);
        if blocks.is_empty() {
            // The last tile's output needs a stage too, and gets that of the empty item after it.
            ring.wait_until_loaded(Side::LEFT);
            ring.wait_until_loaded(Side::RIGHT);
            return ring.hand_to([true; 2]);
        }
        let masks = Masks::new(call, work.buffer);
        let mut previous = ring.advance();
        let query = Query::take(previous, thread);
        let (mut softmax, mut is_settled) = (Softmax::<Quad, 2>::default(), false);
        for block in blocks.start..blocks.end {
            let (keys, weights) = (ring.advance(), places.advance());
            source::wait_for_keys(call, keys, Side::LEFT);
            let mut scores = query.start_scores(keys, |step| {
                if step == LEFT_STEPS {
                    source::wait_for_keys(call, keys, Side::RIGHT);
                    wgmma::fence();
                } else if step == HAND_STEPS[0] || step == HAND_STEPS[1] {
                    previous.hand_to(
                        [0, 1].map(|side| delays[side] & (step == HAND_STEPS[side]) & (block != blocks.start)),
                    );
                }
            });
            let is_plain = !call.args().units.explicit & masks.is_plain(call, block, keys);
            // The weights' place was the block before last's. The halves are past that once the next item's stage is free.
            if has_own_values || (STAGES > 2 && block >= blocks.start + 2) {
                ring.wait_until_empty(Side::LEFT);
                ring.wait_until_empty(Side::RIGHT);
            }
            wgmma::wait::<0>();
            pin(&mut scores);
            keys.hand_to([has_own_values; 2]);

            if !is_plain {
                adjust(call, &mut scores, work.buffer, block, keys, thread);
            }
            let write = |step, eight| thread.write(weights.tile(), step, eight);
            let factors = softmax.step_lazily(&mut is_settled, &mut scores, &call.args().units, write);
            weights.write_factors(thread, factors);
            let is_last = block + 1 == blocks.end;
            if is_last {
                totals.write(thread, softmax.finish(&call.args().units));
            }
            previous = keys;
            if has_own_values {
                previous = ring.advance();
                source::wait_for_keys(call, previous, Side::LEFT);
                source::wait_for_keys(call, previous, Side::RIGHT);
            }
            warp::sync();
            previous.hand_to(delays.map(|delays| is_last | !delays));
        }
        release(work);
    }
}

/// Scores and masks a block that needs it.
fn adjust(call: Call, scores: &mut Scores, work: SharedWork, block: u32, keys: Stage, thread: Thread) {
    if call.args().units.explicit {
        core::hint::cold_path();
        scores::scale(scores, call.args(), work.read().kv_head);
        let heads = rows(call, thread).map(|row| work.read().head + row.head);
        scores::add_bias::<Quad, _, _>(scores, call.args(), block * KEYS, heads);
    }
    source::mask(call, scores, work, block, keys, thread);
}
