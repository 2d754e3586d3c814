//! The warpgroup that turns keys into weights.
//!
//! With Q in registers, a product reads only K from shared memory. Read from there too, Q would double that traffic and
//! leave no bandwidth for the loads.
//!
//! The tensor cores would idle during the softmax if both halves started `P V` at once, beside the next `Q K^T`. So the
//! right half gets a block's weights only when that product has been issued, and works under the next softmax.

use fmha_params::wide::REGISTER_CHANNELS;

use super::source::{self, Call};
use super::stage::{Side, Stage};
use super::{KEYS, PLAN, QK_DIM, STAGES, rows, works};
use crate::fragment::Quad;
use crate::ptx::cta::{self, NamedBarrier};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{mma, pin, shared, warp};
use crate::scores;
use crate::sm90::output::write_tile;
use crate::softmax::Softmax;
use crate::tile::{Shared, Tile};

pub type Scores = [f32; KEYS as usize / 2];

/// Steps of 16 channels.
const STEPS: u32 = QK_DIM / 16;
const REGISTER_STEPS: u32 = REGISTER_CHANNELS / 16;

/// With two stages, the loads need their stage back more than the softmax needs cover.
const DELAYS_RIGHT: bool = STAGES > 2;

/// The whole role.
pub fn run(call: Call) {
    works::start(call);
    let (mut ring, mut tile) = (Stage::default(), 0);
    let has_own_values = call.has_own_values();
    loop {
        let blocks = works::wait(tile);
        if blocks.is_empty() {
            return;
        }
        let masks = source::Masks::new(call, works::of(tile));
        let mut previous = ring.advance();
        let mut query = Query::take(previous);
        let mut softmax = Softmax::<Quad, 2>::default();
        for block in blocks.start..blocks.end {
            let keys = ring.advance();
            let mut scores = query.start_scores(keys);
            previous.hand_to([false, DELAYS_RIGHT && block != blocks.start]);
            wgmma::wait::<0>();
            pin(&mut scores);
            keys.hand_to([has_own_values; 2]);

            if call.args().units.explicit {
                core::hint::cold_path();
                let work = works::of(tile).read();
                let heads = rows(call).map(|row| work.head + row.head);
                scores::score::<Quad, _, _>(&mut scores, call.args(), block * KEYS, work.kv_head, heads);
            }
            masks.apply(call, &mut scores, works::of(tile), block, keys);
            let rescale = softmax.step(&mut scores, &call.args().units);
            let mut values = keys;
            if has_own_values {
                values = ring.advance();
                values.wait_until_full(Side::LEFT);
                values.wait_until_full(Side::RIGHT);
            }
            values.write_factors(rescale.factors);
            write_tile(&scores, values.ninth_slab());
            let is_last = block + 1 == blocks.end;
            if is_last {
                works::write_totals(tile, softmax.finish(&call.args().units));
            }
            shared::fence_for_async();
            warp::sync();
            values.hand_to([true, is_last || !DELAYS_RIGHT]);
            previous = values;
        }
        tile += 1;
    }
}

/// A tile's Q, as the A operands of its first steps. Slabs beyond those have a place of their own in shared memory.
struct Query([u32; 4 * REGISTER_STEPS as usize]);

impl Query {
    fn rest() -> Tile<64, { QK_DIM - REGISTER_CHANNELS }> {
        Tile::at(shared::base() + PLAN.query_rest)
    }

    /// Moves Q out of its stage, and hands that on.
    fn take(stage: Stage) -> Self {
        let (row, column) = (cta::thread() / 32 * 16 + warp::lane() % 16, warp::lane() / 16 * 8);
        let step = |step: u32| mma::load_matrices(stage.tile().element(row, 16 * step + column));
        stage.wait_until_full(Side::LEFT);
        stage.wait_until_full(Side::RIGHT);
        for i in 0..STEPS - REGISTER_STEPS {
            shared::store_matrices(Self::rest().element(row, 16 * i + column), step(REGISTER_STEPS + i));
        }
        let steps: [[u32; 4]; REGISTER_STEPS as usize] = core::array::from_fn(|i| step(i as u32));
        let mut registers = core::array::from_fn(|i| steps[i / 4][i % 4]);
        pin(&mut registers);
        shared::fence_for_async();
        NamedBarrier::<128>(1).sync();
        stage.hand_to([true; 2]);
        Self(registers)
    }

    /// Waits for a block of keys and starts `Q K^T`. The scores must not be touched until that has been waited for.
    fn start_scores(&mut self, stage: Stage) -> Scores {
        let keys = stage.tile();
        let operand = |step: u32| core::array::from_fn(|i| self.0[4 * step as usize + i]);
        stage.wait_until_full(Side::LEFT);
        stage.wait_until_full(Side::RIGHT);
        if source::LOADS_NEED_FENCE {
            shared::fence_for_async();
        }
        wgmma::fence();
        // SAFETY: the caller waits before it uses the scores, and Q is only ever read.
        let mut scores = unsafe { Scores::register_product::<0>(operand(0), keys.column_step(0)) };
        for step in 1..REGISTER_STEPS {
            // SAFETY: likewise.
            unsafe { scores.add_register_product::<0>(operand(step), keys.column_step(step), true) };
        }
        for step in REGISTER_STEPS..STEPS {
            // SAFETY: likewise.
            unsafe {
                scores.add_product::<0, 0>(Self::rest().column_step(step - REGISTER_STEPS), keys.column_step(step))
            };
        }
        wgmma::commit();
        scores
    }
}
