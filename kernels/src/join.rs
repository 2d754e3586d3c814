//! Joins results over disjoint keys: the arithmetic of the combine and merge kernels.

use core::array::from_fn;

use crate::ptx::{math, warp};
use crate::softmax::Totals;

/// Sums `N` channels of `count` parts, in their order. `part` loads a part's sums of weighted values, and its totals.
///
/// The loads of `BATCH` parts are in flight together, as these kernels' time is the latency of their loads.
pub fn join<const N: usize, const BATCH: usize>(
    count: u32,
    part: impl Fn(u32) -> ([f32; N], Totals),
) -> ([f32; N], Totals) {
    let (mut channels, mut totals) = ([0.0; N], Totals { max: f32::NEG_INFINITY, sum: 0.0 });
    let mut first = 0;
    while first < count {
        let parts: [_; BATCH] = from_fn(|i| part((first + i as u32).min(count - 1)));
        let max = parts.map(|(_, totals)| totals.max).into_iter().fold(totals.max, f32::max);
        let kept = weight(totals.max, max);
        channels = channels.map(|channel| channel * kept);
        totals = Totals { max, sum: totals.sum * kept };
        for i in 0..BATCH {
            let (sums, own) = parts[i];
            let weight = if first + (i as u32) < count { weight(own.max, max) } else { 0.0 };
            channels = from_fn(|c| math::fma(sums[c], weight, channels[c]));
            totals.sum = math::fma(own.sum, weight, totals.sum);
        }
        first += BATCH as u32;
    }
    (channels, totals)
}

/// Joins the parts of the lanes whose numbers differ by multiples of `distance`, a power of two.
pub fn join_lanes<const N: usize>(sums: [f32; N], own: Totals, distance: u32) -> ([f32; N], Totals) {
    let other = |value: f32, mask: u32| f32::from_bits(warp::exchange(value.to_bits(), mask));
    let (mut max, mut mask) = (own.max, distance);
    while mask < 32 {
        (max, mask) = (max.max(other(max, mask)), 2 * mask);
    }
    let weight = weight(own.max, max);
    let (mut sums, mut sum, mut mask) = (sums.map(|sum| sum * weight), own.sum * weight, distance);
    while mask < 32 {
        (sums, sum, mask) = (sums.map(|sum| sum + other(sum, mask)), sum + other(sum, mask), 2 * mask);
    }
    (sums, Totals { max, sum })
}

/// What a part whose maximum is `own` counts for, under the maximum of all.
pub fn weight(own: f32, max: f32) -> f32 {
    if own == f32::NEG_INFINITY { 0.0 } else { math::exp(own - max) }
}
