//! The constants of the online softmax.

use core::f32::consts::LOG2_E;

use super::score_mod::ScoreMod;
use crate::arch::Element;

/// What the numbers that the softmax is given mean.
///
/// Usually they are the bare dot products, and the scale rides on a multiplication that the exponential needs anyway.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Units {
    /// Whether [`ScoreMod`] must be applied in a pass of its own, before the softmax.
    pub has_score_mod: bool,
    /// Whether a kernel may instead fold it into the exponentials of some blocks, which rounds otherwise.
    pub may_fold: bool,
    /// Turns such a number into a score. Always positive.
    pub natural: f32,
    /// Turns it into a power of two.
    pub binary: f32,
    /// How far a row's maximum may rise before the row is rescaled.
    pub rescale_threshold: f32,
    /// All probabilities are 2 to this power too large. Where the maximum must be the true one, that is how f16 gets to
    /// use its range above 1.
    pub boost: f32,
    /// 2 to the power of minus that.
    pub unboost: f32,
    /// Hopper sums FP8 products in 14 bits, and computes them again in a row whose maximum is beyond 2 to this power.
    pub exact_beyond: f32,
}

impl Units {
    /// Probabilities may grow to 2 to this power, the largest that f16 holds.
    pub const HEADROOM: u32 = 15;

    /// The power of two that a key which dominates its row weighs in f16. It leaves room for a slightly larger score.
    pub const F16_PEAK: u32 = Self::HEADROOM - 1;

    /// The units for `score_mod`. `true_max` says that the rows' exact maxima are wanted.
    pub fn new(score_mod: &ScoreMod, element: Element, true_max: bool) -> Self {
        let has_score_mod = score_mod.is_active();
        let natural = if has_score_mod { 1.0 } else { score_mod.scale };
        let binary = natural * LOG2_E;
        let rescale_threshold = if true_max { 0.0 } else { Self::HEADROOM as f32 / binary };
        let boost = if true_max && element == Element::F16 { Self::F16_PEAK } else { 0 };
        Self {
            has_score_mod,
            may_fold: false,
            natural,
            binary,
            rescale_threshold,
            boost: boost as f32,
            unboost: 1.0 / (1 << boost) as f32,
            // From such a score on, 14 bits leave the weights off by over a hundredth.
            exact_beyond: 32.0 * LOG2_E,
        }
    }

    /// The same for a call that returns its rows' statistics, which 14 bits would put out of their tolerance in any row.
    pub fn with_exact_scores(self) -> Self {
        Self { exact_beyond: -1.0, ..self }
    }
}
