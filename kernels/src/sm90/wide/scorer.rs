//! The warpgroup that turns keys into weights.
//!
//! With most of Q in registers, a product reads little but K from shared memory. All of Q read from there too would leave
//! no bandwidth for the loads.
//!
//! The tensor cores would idle during the softmax if both halves started `P V` at once, beside the next `Q K^T`. So the
//! right half gets a block's weights only when that product has been issued, and works under the next softmax.

use fmha_params::wide::REGISTER_CHANNELS;

use super::source::{self, Call, Masks};
use super::stage::{Side, Stage, Weights};
use super::{KEYS, PLAN, QK_DIM, STAGES, blocks_of, release, rows, works};
use crate::fragment::Quad;
use crate::ptx::cta::{self, NamedBarrier};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{mma, pin, shared, warp};
use crate::schedule::SharedWork;
use crate::scores;
use crate::sm90::output::write_tile;
use crate::softmax::Softmax;
use crate::tile::{Shared, Tile};

pub type Scores = [f32; KEYS as usize / 2];

/// Steps of 16 channels.
const STEPS: u32 = QK_DIM / 16;
const REGISTER_STEPS: u32 = REGISTER_CHANNELS / 16;

/// The whole role.
pub fn run(call: Call) {
    let (mut works, mut ring, mut places) = (works().consumer(), Stage::default(), Weights::default());
    let has_own_values = call.has_own_values();
    // With two stages, or FP8 to widen, the next blocks need a half's time more than the softmax needs cover.
    let delays = STAGES > 2 && !call.has_fp8();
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
        let query = Query::take(previous);
        let mut softmax = Softmax::<Quad, 2>::default();
        for block in blocks.start..blocks.end {
            let (keys, weights) = (ring.advance(), places.advance());
            source::wait_for_keys(call, keys);
            let is_plain = !call.args().units.explicit & masks.is_plain(call, block, keys);
            let mut scores = query.start_scores(keys);
            previous.hand_to([false, delays & (block != blocks.start)]);
            // The weights' place was the block before last's, which only a third stage lets the scorer run ahead of.
            if STAGES > 2 && !has_own_values && block >= blocks.start + 2 {
                ring.wait_until_empty(Side::LEFT);
                ring.wait_until_empty(Side::RIGHT);
            }
            wgmma::wait::<0>();
            pin(&mut scores);
            keys.hand_to([has_own_values; 2]);

            if !is_plain {
                adjust(call, &mut scores, work.buffer, block, keys);
            }
            let rescale = softmax.step(&mut scores, &call.args().units);
            let mut values = keys;
            if has_own_values {
                values = ring.advance();
                source::wait_for_keys(call, values);
            }
            weights.write_factors(rescale.factors);
            write_tile(&scores, weights.tile());
            let is_last = block + 1 == blocks.end;
            if is_last {
                weights.write_totals(softmax.finish(&call.args().units));
            }
            shared::fence_for_async();
            warp::sync();
            values.hand_to([true, is_last | !delays]);
            previous = values;
        }
        release(work);
    }
}

/// Scores and masks a block that needs it.
fn adjust(call: Call, scores: &mut Scores, work: SharedWork, block: u32, keys: Stage) {
    if call.args().units.explicit {
        core::hint::cold_path();
        scores::scale(scores, call.args(), work.read().kv_head);
        let head = work.read().head;
        scores::add_bias::<Quad, _, _>(scores, call.args(), block * KEYS, rows(call).map(|row| head + row.head));
    }
    source::mask(call, scores, work, block, keys);
}

/// A tile's Q, as the A operands of its first steps. The other channels have a place of their own in shared memory.
struct Query([u32; 4 * REGISTER_STEPS as usize]);

impl Query {
    fn rest() -> Tile<64, { QK_DIM - REGISTER_CHANNELS }> {
        Tile::at(shared::base() + PLAN.query_rest)
    }

    /// Moves Q out of its stage, and hands that on.
    fn take(stage: Stage) -> Self {
        let (row, column) = (cta::thread() / 32 % 4 * 16 + warp::lane() % 16, warp::lane() / 16 * 8);
        let step = |step: u32| mma::load_matrices(stage.tile().element(row, 16 * step + column));
        stage.wait_until_loaded(Side::LEFT);
        stage.wait_until_loaded(Side::RIGHT);
        let rest: [[u32; 4]; (STEPS - REGISTER_STEPS) as usize] =
            core::array::from_fn(|i| step(REGISTER_STEPS + i as u32));
        for i in 0..STEPS - REGISTER_STEPS {
            shared::store_matrices(Self::rest().element(row, 16 * i + column), rest[i as usize]);
        }
        let steps: [[u32; 4]; REGISTER_STEPS as usize] = core::array::from_fn(|i| step(i as u32));
        let mut registers = core::array::from_fn(|i| steps[i / 4][i % 4]);
        pin(&mut registers);
        shared::fence_for_async();
        NamedBarrier::<128>(1).sync();
        stage.hand_to([true; 2]);
        Self(registers)
    }

    /// Starts `Q K^T`. The scores must not be touched until that has been waited for.
    fn start_scores(&self, stage: Stage) -> Scores {
        let keys = stage.tile();
        let operand = |step: u32| core::array::from_fn(|i| self.0[4 * step as usize + i]);
        wgmma::fence();
        // SAFETY: the caller waits before it uses the scores, and Q is only ever read.
        let mut scores = unsafe { Scores::register_product::<0>(operand(0), keys.column_step(0)) };
        for step in 1..REGISTER_STEPS {
            // SAFETY: likewise.
            unsafe { scores.add_register_product::<0>(operand(step), keys.column_step(step), true) };
        }
        for step in REGISTER_STEPS..STEPS {
            let query = Self::rest().column_step(step - REGISTER_STEPS);
            // SAFETY: likewise.
            unsafe { scores.add_product::<0, 0>(query, keys.column_step(step)) };
        }
        wgmma::commit();
        scores
    }
}
