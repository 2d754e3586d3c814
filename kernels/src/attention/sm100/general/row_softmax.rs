//! The softmax of one lane over one tile, with probabilities of 16 bits or of e4m3.

use fmha_params::attention::Args;
use fmha_params::math::softmax::Units;

use super::config::{FORM, NOTE_WORDS, POLYNOMIAL_EIGHTHS, PROB_COLUMNS, Scores};
use super::fragment::Lane;
use crate::math::softmax::RowStats;

/// A lane's part of a block of P.
pub type Probs = [u32; FORM.columns(PROB_COLUMNS) as usize];

cfg_select! {
    fp8_products => {
        use crate::math::head_scale::TileScale;
        use crate::math::softmax::e4m3::MovingPeak;

        pub struct RowSoftmax {
            row: MovingPeak<Lane>,
            pub scale: TileScale,
        }

        impl RowSoftmax {
            pub fn new(args: &Args, kv_head: u32) -> Self {
                Self { row: MovingPeak::EMPTY, scale: TileScale::new(args, kv_head) }
            }

            /// The factor for the output so far.
            pub fn observe(&mut self, scores: &mut Scores, units: &Units) -> f32 {
                self.row.observe(scores, &self.scale.units(units))
            }

            pub fn packed_probs(&mut self, scores: &Scores, units: &Units) -> Probs {
                self.row.packed_probs::<POLYNOMIAL_EIGHTHS, _, _>(scores, &self.scale.units(units))
            }

            /// The note that ends the tile.
            pub fn finish(self, units: &Units) -> [f32; NOTE_WORDS] {
                let (RowStats { max, sum }, factor) = self.row.finish(&self.scale.units(units));
                [max, sum, factor]
            }
        }
    }
    _ => {
        use super::config::TILING;
        use crate::math::softmax::Softmax;
        use crate::ptx::math;

        pub struct RowSoftmax(Softmax<Lane, 1>);

        impl RowSoftmax {
            pub fn new(_: &Args, _kv_head: u32) -> Self {
                Self(Softmax::default())
            }

            /// The factor for the output so far.
            pub fn observe(&mut self, scores: &mut Scores, units: &Units) -> f32 {
                self.0.observe(scores, units).factors[0]
            }

            pub fn packed_probs(&mut self, scores: &Scores, units: &Units) -> Probs {
                match TILING.softmax {
                    true => self.0.packed_probs::<POLYNOMIAL_EIGHTHS, _, _>(scores, units),
                    false => math::pack_all(scores),
                }
            }

            /// The note that ends the tile.
            pub fn finish(mut self, units: &Units) -> [f32; NOTE_WORDS] {
                let [RowStats { max, sum }] = self.0.finish(units);
                [max, sum]
            }
        }
    }
}
