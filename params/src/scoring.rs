//! From a dot product to the argument of an exponential.

use core::f32::consts::LOG2_E;

use crate::args::PerHead;

/// What a call does to its dot products.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Scoring {
    /// Added to the scores of the keys from `bias_from` on.
    pub bias: PerHead,
    /// The first key that `bias` applies to.
    pub bias_from: u32,
    /// Multiplies the dot product.
    pub scale: f32,
    /// 0 for none.
    pub softcap: f32,
}

/// What the numbers that the softmax is given mean.
///
/// Usually they are the bare dot products, and the scale rides on a multiplication that the exponential needs anyway.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Units {
    /// Whether [`Scoring`] must be applied in a pass of its own, before the softmax.
    pub explicit: bool,
    /// Turns such a number into a score. Always positive.
    pub natural: f32,
    /// Turns it into a power of two.
    pub binary: f32,
    /// How far a row's maximum may rise before the row is rescaled.
    pub slack: f32,
}

impl Units {
    /// Weights may grow to 2 to this power, the largest that f16 holds.
    pub const HEADROOM: u32 = 15;

    /// The units for `scoring`. `scaled_keys` says that K has scales of its own, and `true_max` that the rows' exact
    /// maxima are wanted.
    pub fn new(scoring: &Scoring, scaled_keys: bool, true_max: bool) -> Self {
        let ordinary_scale = (1e-12..1e12).contains(&scoring.scale);
        let explicit = scaled_keys || scoring.softcap != 0.0 || scoring.bias.exists() || !ordinary_scale;
        let natural = if explicit { 1.0 } else { scoring.scale };
        let binary = natural * LOG2_E;
        Self { explicit, natural, binary, slack: if true_max { 0.0 } else { Self::HEADROOM as f32 / binary } }
    }
}
