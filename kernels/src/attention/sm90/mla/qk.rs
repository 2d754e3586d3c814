//! The warpgroup that turns keys into probabilities.
//!
//! Its `Q K^T` and its softmax follow each other, and together set the kernel's speed. So the PV warpgroups get a
//! block's probabilities only near the end of the next `Q K^T`: they do not slow that product, and work under the
//! softmax after it.

use fmha_params::attention::sm90::mla::KEYS;

use super::config::{Scores, blocks_of, release, works};
use super::mantissas::{self, Mantissas};
use super::probs::{Probs, TileStats};
use super::query::{LEFT_STEPS, Query, STEPS};
use super::source::KvSource;
use super::stage::{HAS_FIXED_PLACES, Side, Stage};
use super::thread::Thread;
use crate::epilogue::staged;
use crate::math::coords::Coords;
use crate::math::fragment::{Quad, Quads};
use crate::math::scores;
use crate::math::softmax::Softmax;
use crate::ptx::{pin, warp, wgmma};

/// The steps of the next `Q K^T` after which the left and the right PV warpgroup get a block's probabilities, if they
/// wait for it. With five halves, the load of a right one waits for the left warpgroup, so both must come sooner.
const HAND_STEPS: [u32; 2] = if HAS_FIXED_PLACES { [23, STEPS] } else { [12, 30] };

/// The whole role.
pub fn run(source: impl KvSource) {
    let (mut works, mut ring, thread) = (works().consumer(), Stage::default(), Thread::new());
    let (mut places, mut stats) = (Probs::default(), TileStats::default());
    let has_own_values = source.has_own_values();
    // A left PV warpgroup cannot afford the delay if it has FP8 to dequantise or V to wait for. With five halves it can
    // only where keys come from L2, as sparse prefill's do.
    let has_slack = HAS_FIXED_PLACES || cfg!(family = "sm90_mla_sparse");
    let delays = [has_slack && !source.has_fp8() && !has_own_values, true];
    loop {
        let work = works.wait();
        let blocks = blocks_of(work.buffer);
        if blocks.is_empty() {
            // The last tile's output needs a stage too, and gets that of the empty item after it.
            ring.wait_until_loaded(Side::LEFT);
            ring.wait_until_loaded(Side::RIGHT);
            return ring.hand_to([true; 2]);
        }
        let masks = source.masks(work.buffer);
        let mut previous = ring.advance();
        let query = Query::take(previous, thread);
        let (mut softmax, mut is_settled) = (Softmax::<Quad, 2>::default(), false);
        for block in blocks.start..blocks.end {
            let (keys, probs) = (ring.advance(), places.advance());
            source.wait_for_keys(keys, Side::LEFT);
            let mut scores = [0.0; _];
            let mut has_mantissas = mantissas::MAY_EXIST && source.has_fp8() && Mantissas::of(keys).matter(Side::LEFT);
            if has_mantissas {
                previous.hand_to(delays.map(|delays| delays & (block != blocks.start)));
                source.wait_for_keys(keys, Side::RIGHT);
            } else {
                scores = query.start_scores(keys, |step| {
                    if step == LEFT_STEPS {
                        source.wait_for_keys(keys, Side::RIGHT);
                        wgmma::fence();
                    } else if step == HAND_STEPS[0] || step == HAND_STEPS[1] {
                        previous.hand_to(
                            [0, 1].map(|side| delays[side] & (step == HAND_STEPS[side]) & (block != blocks.start)),
                        );
                    }
                });
                if mantissas::MAY_EXIST {
                    has_mantissas = source.has_fp8() && Mantissas::of(keys).matter(Side::RIGHT);
                    scores = finish(scores);
                }
            }
            if has_mantissas {
                scores = query.scores_with(keys, Mantissas::of(keys), thread);
            }
            let is_plain = !source.args().units.has_score_mod & source.is_unmasked(&masks, block, keys);
            // The probabilities' place was the block before last's. The PV warpgroups are past that once the next
            // item's stage is free.
            if has_own_values || block >= blocks.start + 2 {
                ring.wait_until_empty(Side::LEFT);
                ring.wait_until_empty(Side::RIGHT);
            }
            scores = finish(scores);
            keys.hand_to([has_own_values; 2]);

            if !is_plain {
                let at = || Coords::new(Quads, work.buffer.read(), block, KEYS, source.rows(Thread::new()));
                scores::prepare(&mut scores, source.call(), source.needs_mask(), at);
                source.hide_missing(&mut scores, keys, thread);
            }
            let write = |step, eight| staged::write(thread.matrix_row(probs.tile()), 16 * step, &eight);
            let factors = softmax.step_lazily(&mut is_settled, &mut scores, &source.args().units, write);
            probs.write_factors(thread, factors);
            let is_last = block + 1 == blocks.end;
            if is_last {
                stats.write(thread, softmax.finish(&source.args().units));
            }
            previous = keys;
            if has_own_values {
                previous = ring.advance();
                source.wait_for_keys(previous, Side::LEFT);
                source.wait_for_keys(previous, Side::RIGHT);
            }
            warp::sync();
            previous.hand_to(delays.map(|delays| is_last | !delays));
        }
        release(work);
    }
}

/// Waits for the scores. The assembler serialises a product that is still running where two branches meet.
fn finish(mut scores: Scores) -> Scores {
    wgmma::wait::<0>();
    pin(&mut scores);
    scores
}
