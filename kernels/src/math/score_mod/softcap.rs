//! `cap * tanh(score / cap)`, to about 3e-6 of its value. The hardware's own tanh is good to 5e-4, which a softcap of 50
//! would make 0.025 of a score.

use core::array::from_fn;
use core::f32::consts::{LN_2, LOG2_E};

use fmha_params::math::score_mod::Softcap;

use crate::math::softmax::Exponents;
use crate::ptx::math;

/// Multiplies dot products by `scale`, and caps them. It takes the special-function unit twice for each.
pub fn apply<const N: usize>(scores: &mut [f32; N], scale: f32, &Softcap { cap, inverse, .. }: &Softcap) {
    // The argument of tanh is `y ln(2) / 2`.
    const CUBIC: f32 = -LN_2 * LN_2 / 12.0;
    let factor = (scale * inverse).clamp(f32::MIN, f32::MAX);
    *scores = scores.map(|product| {
        let y = product * factor;
        // Under a huge cap `y` underflows, so the leading term does not come from it.
        let near_zero = product * math::fma(y * y, scale * CUBIC, scale);
        let elsewhere = cap * math::fma(math::reciprocal(math::exp2(y) + 1.0), -2.0, 1.0);
        if y.abs() < 0.18 { near_zero } else { elsewhere }
    });
}

/// The same by a series, without that unit, folded into the exponents of a lazy step. It fails on large products.
pub struct Folded {
    series: [f32; 5],
    reach: f32,
    /// The bits of the largest square so far. As integers, one instruction takes in two more.
    largest: u32,
}

impl Folded {
    /// For one block.
    pub fn new(softcap: &Softcap) -> Self {
        Self { series: softcap.series.map(|term| term * LOG2_E), reach: softcap.reach, largest: 0 }
    }
}

impl Exponents for Folded {
    fn of_pair(&mut self, _: usize, products: [f32; 2], offset: f32) -> [f32; 2] {
        let squares = products.map(|product| product * product);
        self.largest = self.largest.max(squares[0].to_bits()).max(squares[1].to_bits());
        from_fn(|i| math::fma(products[i], evaluate(self.series, squares[i]), offset))
    }

    fn have_failed(&self) -> bool {
        self.largest >= (self.reach * self.reach).to_bits()
    }
}

fn evaluate([rest @ .., last]: [f32; 5], square: f32) -> f32 {
    rest.into_iter().rfold(last, |sum, coefficient| math::fma(sum, square, coefficient))
}
