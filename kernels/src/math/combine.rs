//! Combines results over disjoint keys: the arithmetic of split-KV, of segments and of the merge kernel.
//!
//! Parts are taken in one at a time. So a row has the same bits whether the CTA that computes its segments takes them
//! in, or the combine kernel does.

use core::array::from_fn;

use super::softmax::RowStats;
use crate::ptx::{math, warp};

/// What two parts count for in their combination.
#[derive(Clone, Copy)]
pub struct Weights(pub [f32; 2]);

impl Weights {
    /// Those of two parts with these statistics, and the statistics of their combination.
    pub fn of(earlier: RowStats, later: RowStats) -> (Self, RowStats) {
        let max = earlier.max.max(later.max);
        let weights = Self([earlier, later].map(|part| weight(part.max, max)));
        (weights, RowStats { max, sum: weights.apply(earlier.sum, later.sum) })
    }

    /// Combines one channel.
    pub fn apply(self, earlier: f32, later: f32) -> f32 {
        math::fma(later, self.0[1], earlier * self.0[0])
    }
}

/// Combines `N` channels of `count` parts, in their order. `part` loads a part's sums of weighted values, and its
/// statistics.
///
/// The loads of `BATCH` parts are in flight together, as these kernels' time is the latency of their loads.
pub fn combine_parts<const N: usize, const BATCH: usize>(
    count: u32,
    part: impl Fn(u32) -> ([f32; N], RowStats),
) -> ([f32; N], RowStats) {
    let (mut channels, mut stats, mut first) = ([0.0; N], RowStats::EMPTY, 0);
    while first < count {
        let parts: [_; BATCH] = from_fn(|i| part((first + i as u32).min(count - 1)));
        for i in 0..BATCH {
            let (sums, own) = parts[i];
            let (weights, both) = Weights::of(stats, if first + (i as u32) < count { own } else { RowStats::EMPTY });
            (channels, stats) = (from_fn(|c| weights.apply(channels[c], sums[c])), both);
        }
        first += BATCH as u32;
    }
    (channels, stats)
}

/// Combines the parts of the lanes whose numbers differ by multiples of `distance`, a power of two.
pub fn combine_lanes<const N: usize>(sums: [f32; N], own: RowStats, distance: u32) -> ([f32; N], RowStats) {
    let (mut max, mut mask) = (own.max, distance);
    while mask < 32 {
        (max, mask) = (max.max(warp::exchange_f32(max, mask)), 2 * mask);
    }
    let weight = weight(own.max, max);
    let (mut sums, mut sum, mut mask) = (sums.map(|sum| sum * weight), own.sum * weight, distance);
    while mask < 32 {
        (sums, sum, mask) =
            (sums.map(|sum| sum + warp::exchange_f32(sum, mask)), sum + warp::exchange_f32(sum, mask), 2 * mask);
    }
    (sums, RowStats { max, sum })
}

/// What a part whose maximum is `own` counts for, under the maximum of all.
pub fn weight(own: f32, max: f32) -> f32 {
    if own == f32::NEG_INFINITY { 0.0 } else { math::exp(own - max) }
}
