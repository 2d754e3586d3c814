//! `cap * tanh(score / cap)`, to about 3e-6 of its value. The hardware's own tanh is good to 5e-4, which a softcap of 50
//! would make 0.025 of a score.

use core::array::from_fn;
use core::f32::consts::LN_2;

use fmha_params::math::score_mod::Softcap;

use crate::ptx::{math, warp};

/// Multiplies dot products by `scale`, and caps them. It takes the special-function unit twice for each.
pub fn apply<const N: usize>(scores: &mut [f32; N], scale: f32, softcap: &Softcap) {
    *scores = scores.map(|product| by_exponential(product, scale, softcap));
}

/// The same for the call's own `scale`, without that unit unless some product of the warp's is large. Each product gets
/// the same bits either way.
pub fn apply_by_series<const N: usize>(scores: &mut [f32; N], scale: f32, softcap: &Softcap) {
    let largest: [f32; 4] = from_fn(|chain| (0..N / 4).fold(0.0, |most, i| scores[4 * i + chain].abs().max(most)));
    if warp::any(largest.into_iter().fold(0.0, f32::max) >= softcap.reach) {
        core::hint::cold_path();
        *scores = scores.map(|product| {
            let [near, far] = [by_series(product, softcap), by_exponential(product, scale, softcap)];
            if product.abs() < softcap.reach { near } else { far }
        });
    } else {
        *scores = scores.map(|product| by_series(product, softcap));
    }
}

fn by_series(product: f32, softcap: &Softcap) -> f32 {
    let ([rest @ .., last], square) = (softcap.series, product * product);
    product * rest.into_iter().rfold(last, |sum, coefficient| math::fma(sum, square, coefficient))
}

fn by_exponential(product: f32, scale: f32, &Softcap { cap, inverse, .. }: &Softcap) -> f32 {
    // The argument of tanh is `y ln(2) / 2`.
    const CUBIC: f32 = -LN_2 * LN_2 / 12.0;
    let y = product * (scale * inverse).clamp(f32::MIN, f32::MAX);
    // Under a huge cap `y` underflows, so the leading term does not come from it.
    let near_zero = product * math::fma(y * y, scale * CUBIC, scale);
    let elsewhere = cap * math::fma(math::reciprocal(math::exp2(y) + 1.0), -2.0, 1.0);
    if y.abs() < 0.18 { near_zero } else { elsewhere }
}
