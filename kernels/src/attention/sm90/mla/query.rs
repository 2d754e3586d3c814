//! A tile's Q, most of which the QK warpgroup keeps in registers.
//!
//! A product then reads little but K from shared memory. All of Q read from there too would leave no bandwidth for the
//! loads.

use core::array::from_fn;

use fmha_params::attention::sm90::mla::REGISTER_CHANNELS;

use super::config::{PLAN, QK_DIM, QK_WARPS, Scores};
use super::mantissas::Mantissas;
use super::stage::{Channels, Side, Stage};
use super::thread::Thread;
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{mma, pin, shared};

/// Steps of 16 channels.
pub const STEPS: u32 = QK_DIM / 16;
/// Those that need only the left side of a stage.
pub const LEFT_STEPS: u32 = 16;
const REGISTER_STEPS: u32 = REGISTER_CHANNELS / 16;

/// The A operands of the first steps. The other channels have a place of their own in shared memory.
pub struct Query([[u32; 4]; REGISTER_STEPS as usize]);

impl Query {
    fn rest() -> Tile<64, { QK_DIM - REGISTER_CHANNELS }> {
        Tile::at(shared::base() + PLAN.query_rest)
    }

    /// Moves Q out of its stage, and hands that on.
    pub fn take(stage: Stage, thread: Thread) -> Self {
        let load =
            |step: u32| mma::load_matrices(thread.matrix_row(stage.channels().slab(step / 4)).at(0, step % 4 * 16));
        stage.wait_until_loaded(Side::LEFT);
        let left: [_; LEFT_STEPS as usize] = from_fn(|step| load(step as u32));
        stage.wait_until_loaded(Side::RIGHT);
        let rest: [_; (STEPS - REGISTER_STEPS) as usize] = from_fn(|step| load(REGISTER_STEPS + step as u32));
        for step in 0..STEPS - REGISTER_STEPS {
            shared::store_matrices(thread.matrix_row(Self::rest()).at(0, 16 * step), rest[step as usize]);
        }
        let mut steps = from_fn(|step| if step < left.len() { left[step] } else { load(step as u32) });
        steps.iter_mut().for_each(pin);
        shared::fence_for_async();
        QK_WARPS.sync();
        stage.hand_to([true; 2]);
        Self(steps)
    }

    /// Starts `Q K^T`, and tells `issued` of the count of steps so far after each. The scores must not be touched until
    /// they have been waited for.
    pub fn start_scores(&self, stage: Stage, issued: impl Fn(u32)) -> Scores {
        let keys = stage.channels();
        wgmma::fence();
        // SAFETY: the caller waits before it uses the scores, and Q is only ever read.
        let mut scores = unsafe { Scores::register_product::<0>(self.0[0], keys.column_step(0)) };
        for step in 1..STEPS {
            issued(step);
            // SAFETY: likewise.
            unsafe { self.add_step(&mut scores, keys, step) };
        }
        wgmma::commit();
        issued(STEPS);
        scores
    }

    /// `Q K^T`, finished, for a stage whose `mantissas` matter.
    pub fn scores_with(&self, stage: Stage, mantissas: Mantissas, thread: Thread) -> Scores {
        const GROUP_STEPS: u32 = 128 / 16;
        let (keys, mut scores) = (stage.channels().afresh(), [0.0; _]);
        for group in 0..STEPS.div_ceil(GROUP_STEPS) {
            pin(&mut scores);
            wgmma::fence();
            for step in group * GROUP_STEPS..STEPS.min((group + 1) * GROUP_STEPS) {
                // SAFETY: the wait follows at once.
                unsafe { self.add_step(&mut scores, keys, step) };
            }
            wgmma::commit();
            wgmma::wait::<0>();
            pin(&mut scores);
            if group < 4 {
                mantissas.carry_over(&mut scores, group, thread);
            }
        }
        scores
    }

    /// # Safety
    /// The scores are not touched until the product has been waited for.
    unsafe fn add_step(&self, scores: &mut Scores, keys: Channels, step: u32) {
        let keys = keys.column_step(step);
        // SAFETY: the caller's promise, and Q is only ever read.
        unsafe {
            match step.checked_sub(REGISTER_STEPS) {
                None => scores.add_register_product::<0>(self.0[step as usize], keys, true),
                Some(rest) => scores.add_product::<0, 0>(Self::rest().column_step(rest), keys),
            }
        }
    }
}
