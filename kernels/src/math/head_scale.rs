//! The scales of an FP8 Q and K, of which each KV head has its own.

use core::f32::consts::{LN_2, LOG2_E};

use fmha_params::attention::Args;
use fmha_params::math::softmax::Units;

use super::per_head;
use crate::ptx::{Register, math, warp};

const FOLDS: bool = crate::VARIANT.family.folds_scales();
/// Whether [`TileScale`] stands for every score modifier that the kernel has.
pub const IS_ONLY_MODIFIER: bool = FOLDS && crate::VARIANT.family.only_scales();

/// The product of those that the call has.
pub fn load(args: &Args, kv_head: u32) -> f32 {
    let scale = per_head::load(args.score_mod.head_scale, kv_head, 1.0);
    if cfg!(fp8_products) { scale * per_head::load(args.k.scale, kv_head, 1.0) } else { scale }
}

/// The whole scale of one tile, in a kernel that [folds](fmha_params::table::Family::folds_scales) it into the softmax's
/// own multiplication. In any other it changes nothing.
#[derive(Clone, Copy)]
pub struct TileScale {
    /// As in [`Units`].
    binary: f32,
    /// Whether it is not positive, or is so far from 1 that it takes a pass over the scores after all.
    is_odd: u32,
}

impl TileScale {
    /// That of no tile.
    pub const NONE: Self = Self { binary: LOG2_E, is_odd: 0 };

    /// That of a tile of `kv_head`. A call with another score modifier has its scales applied there.
    pub fn new(args: &Args, kv_head: u32) -> Self {
        if !FOLDS {
            return Self::NONE;
        }
        if args.units.has_score_mod | !args.score_mod.head_scale.exists() {
            return Self { binary: args.units.binary, is_odd: (IS_ONLY_MODIFIER & args.units.has_score_mod).into() };
        }
        let scale = whole(args, kv_head);
        let is_odd = warp::any(!(1e-12..1e12).contains(&scale));
        let binary = if is_odd { LOG2_E } else { scale * LOG2_E };
        Self { binary: f32::from_bits(warp::uniform(binary.to_bits())), is_odd: is_odd.into() }
    }

    /// Whether it takes that pass.
    pub fn is_odd(mut self) -> bool {
        // A predicate that lived as long as the tile would cost a register.
        if FOLDS {
            self.is_odd.pin();
        }
        self.is_odd != 0
    }

    /// As words, in which one warp can hand it to another.
    pub fn to_words(self) -> [u32; 2] {
        [self.binary.to_bits(), self.is_odd]
    }

    /// The inverse of [`Self::to_words`].
    pub fn from_words([binary, is_odd]: [u32; 2]) -> Self {
        if FOLDS { Self { binary: f32::from_bits(binary), is_odd } } else { Self::NONE }
    }

    /// Takes that pass if it is needed, before any other.
    pub fn apply<const N: usize>(self, scores: &mut [f32; N], args: &Args, kv_head: impl FnOnce() -> u32) {
        if self.is_odd() {
            core::hint::cold_path();
            let scale = whole(args, kv_head());
            *scores = scores.map(|product| product * scale);
        }
    }

    /// The `units` of the call, for this tile.
    pub fn units(self, units: &Units) -> Units {
        if !FOLDS {
            return *units;
        }
        let headroom = if units.rescale_threshold == 0.0 { 0.0 } else { Units::HEADROOM as f32 };
        Units {
            natural: if self.binary == units.binary { units.natural } else { self.binary * LN_2 },
            binary: self.binary,
            rescale_threshold: headroom * math::reciprocal(self.binary),
            ..*units
        }
    }
}

fn whole(args: &Args, kv_head: u32) -> f32 {
    args.score_mod.scale * load(args, kv_head)
}
