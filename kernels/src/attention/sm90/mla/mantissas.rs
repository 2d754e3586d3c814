//! Scales of 656-byte rows that are no powers of two.
//!
//! Their products with the codes do not fit bf16, and rounding them would put a score off by 1%. So a stage holds each
//! code times the power of two in its scale, which is exact, and the mantissas are applied in `f32`: to the scores
//! after each group of 128 channels, and to the probabilities of each group.

use core::array::from_fn;

use fmha_params::attention::sm90::mla::{KEYS, MANTISSA_BYTES};

use super::config::{PLAN, QK_DIM, READS_FP8, Scores};
use super::stage::{Side, Stage};
use super::thread::Thread;
use crate::ptx::{math, shared, warp};

/// Whether this kernel can meet such rows.
pub const MAY_EXIST: bool = cfg!(family = "sm90_mla_sparse") && QK_DIM == 576 && READS_FP8;

/// Those of one stage.
#[derive(Clone, Copy)]
pub struct Mantissas(u32);

impl Mantissas {
    pub fn of(stage: Stage) -> Self {
        Self(shared::base() + PLAN.mantissas + stage.index() * MANTISSA_BYTES)
    }

    /// Writes those of a warp's rows on one `side`. A thread has `own[row][group]`.
    pub fn write(self, side: Side, thread: Thread, own: [[f32; 2]; 2]) {
        for i in 0..4 {
            let address = self.at(2 * side.0 + i as u32 % 2, thread.rows()[i / 2]);
            shared::store_if(thread.in_quad() == 0, address, own[i / 2][i % 2].to_bits());
        }
        let differ = warp::any((0..4).fold(false, |any, i| any | (own[i / 2][i % 2] != 1.0)));
        shared::store_if(warp::lane() == 0, self.flags(side) + thread.quad() / 8 * 4, differ.into());
    }

    /// Whether any on one `side` is not 1.
    pub fn matter(self, side: Side) -> bool {
        warp::any(shared::load_words::<4>(self.flags(side)).into_iter().fold(0, |any, flag| any | flag) != 0)
    }

    /// Takes scores that have met the channels up to `group`, and are in units of its mantissas, to the next one's.
    pub fn carry_over(self, scores: &mut Scores, group: u32, thread: Thread) {
        for eight in 0..scores.len() / 4 {
            let mut factors = self.pair(group, eight as u32, thread);
            if group < 3 {
                let next = self.pair(group + 1, eight as u32, thread);
                factors = [0, 1].map(|key| factors[key] * math::reciprocal(next[key]));
            }
            (0..4).for_each(|i| scores[4 * eight + i] *= factors[i % 2]);
            // No later load is lifted above this.
            warp::sync();
        }
    }

    /// The A operand of one `step` of `P V`, for the channels of `group`.
    pub fn times(self, probs: [u32; 4], group: u32, step: u32, thread: Thread) -> [u32; 4] {
        let factors = [0, 1].map(|half| self.pair(group, 2 * step + half, thread));
        from_fn(|i| {
            let [low, high] = math::unpack(probs[i]);
            math::pack(low * factors[i / 2][0], high * factors[i / 2][1])
        })
    }

    /// Those of the thread's two among 8 keys.
    fn pair(self, group: u32, eight: u32, thread: Thread) -> [f32; 2] {
        shared::load_words(self.at(group, 8 * eight + 2 * thread.in_quad())).map(f32::from_bits)
    }

    fn at(self, group: u32, key: u32) -> u32 {
        self.0 + 4 * (group * KEYS + key)
    }

    fn flags(self, side: Side) -> u32 {
        self.at(4, 4 * side.0)
    }
}
