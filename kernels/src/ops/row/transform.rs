//! The norm, RoPE and the Hadamard rotation, in `f32`.

use core::array::from_fn;
use core::f32::consts::FRAC_1_SQRT_2;

use fmha_params::math::rope::Rope;
use fmha_params::ops::row::Transform;

use super::lane::{Lane, Pairs, Values};
use crate::math::rope;
use crate::ptx::{cta, global, math, warp};

/// The cosines and sines of the four pairs of a lane's second chunk.
#[derive(Clone, Copy)]
pub struct Angles {
    is_rotated: bool,
    cos: [u32; 4],
    sin: [u32; 4],
}

impl Angles {
    pub fn new(is_rotated: bool, [cos, sin]: [[u32; 4]; 2]) -> Self {
        Self { is_rotated, cos, sin }
    }

    /// Whether the transform has a table, and the lane has channels that it turns.
    pub fn concern(steps: &Transform, lane: Lane) -> bool {
        (steps.table != 0) & (lane.columns[1] + Rope::CHANNELS >= lane.width.dim())
    }

    /// That of the cosines. The position may be any value.
    pub fn address(steps: &Transform, lane: Lane, position: u32) -> u64 {
        steps.angles(position) + u64::from(2 * (lane.columns[1] % Rope::CHANNELS))
    }

    /// Starts their loads.
    pub fn load(steps: &Transform, lane: Lane, position: u32) -> Self {
        let (is_rotated, address) = (Self::concern(steps, lane), Self::address(steps, lane, position));
        // SAFETY: the position was clamped to the table.
        let load = |half: u32| unsafe { global::load_or_zeros(is_rotated, address + u64::from(half)) };
        Self::new(is_rotated, [0, 2 * Rope::CHANNELS].map(load))
    }
}

/// The norm's factors for a lane's two chunks.
#[derive(Clone, Copy)]
pub struct Weight([[[u32; 4]; 2]; 2]);

impl Weight {
    /// Starts their loads, if the transform has any.
    pub fn load(steps: &Transform, lane: Lane) -> Self {
        Self(lane.columns.map(|column| {
            let address = steps.weight + 4 * u64::from(column);
            // SAFETY: there is a weight for each channel.
            [0, 16].map(|offset| unsafe { global::load_or_zeros(steps.weight != 0, address + offset) })
        }))
    }
}

/// Brings the weight into L1 under the rows' loads, for a kernel that has no registers to hold it.
pub fn prefetch_weight(steps: &Transform, lane: Lane) {
    // Each of these threads takes 128 bytes.
    let column = 32 * cta::thread();
    global::prefetch_near_if((steps.weight != 0) & (column < lane.width.dim()), steps.weight + 4 * u64::from(column));
}

/// Every step, and the one rounding.
pub fn transform(
    steps: &Transform,
    lane: Lane,
    angles: impl FnOnce() -> Angles,
    weight: impl FnOnce() -> Weight,
    mut values: Values,
) -> Pairs {
    if steps.normalises {
        values = normalise(steps.eps, lane, values);
    }
    if steps.weight != 0 {
        let Weight(weight) = weight();
        values = from_fn(|chunk| from_fn(|i| values[chunk][i] * f32::from_bits(weight[chunk][i / 4][i % 4])));
    }
    let angles = angles();
    for pair in 0..4 {
        let (before, [cos, sin]) =
            ([0, 1].map(|i| values[1][2 * pair + i]), [angles.cos[pair], angles.sin[pair]].map(f32::from_bits));
        // A turn by no angle would not do for the other lanes: it makes NaN of infinity.
        let after = core::hint::select_unpredictable(angles.is_rotated, rope::turn(before, cos, -sin), before);
        [values[1][2 * pair], values[1][2 * pair + 1]] = after;
    }
    if steps.hadamard {
        values = hadamard(values);
    }
    values.map(|chunk| math::pack_all(&chunk))
}

fn normalise(eps: f32, lane: Lane, mut values: Values) -> Values {
    const fn power(exponent: i32) -> f32 {
        f32::from_bits(((127 + exponent) as u32) << 23)
    }
    let mut mean = mean_square(lane, values) + eps;
    let (is_huge, is_tiny) = (mean == f32::INFINITY, mean < power(-100));
    if warp::any(is_huge | is_tiny) {
        // The squares have left the range of `f32`. A power of two brings them back, and changes no other row's bits.
        core::hint::cold_path();
        let factor = if is_huge {
            power(-70)
        } else if is_tiny {
            power(90)
        } else {
            1.0
        };
        values = times(values, factor);
        mean = mean_square(lane, values) + eps * factor * factor;
    }
    times(values, math::reciprocal_root(mean))
}

fn mean_square(lane: Lane, values: Values) -> f32 {
    let [low, high] = values.map(|chunk| chunk.into_iter().fold(0.0, |sum, value| math::fma(value, value, sum)));
    let of_128 = warp::reduce::<8>(low + high, |a, b| a + b);
    if lane.width.dim() == 128 {
        return of_128 * (1.0 / 128.0);
    }
    [8, 16].into_iter().fold(of_128, |sum, mask| sum + warp::exchange_f32(sum, mask)) * (1.0 / 512.0)
}

/// A butterfly for each of the seven bits of a channel's number: four within the lane, and three between lanes.
fn hadamard(values: Values) -> Values {
    // Scaled first, no sum overflows on its way to a finite result.
    const SCALE: f32 = FRAC_1_SQRT_2 / 8.0;
    let [low, high] = [values[0].map(|value| value * SCALE), values[1]];
    let mut all: [f32; 16] = from_fn(|i| math::fma(high[i % 8], if i < 8 { SCALE } else { -SCALE }, low[i % 8]));
    for bit in [1, 2, 4] {
        all = from_fn(|i| if i & bit == 0 { all[i] + all[i ^ bit] } else { all[i ^ bit] - all[i] });
    }
    for bit in [1, 2, 4] {
        let sign = if warp::lane() & bit == 0 { 1.0 } else { -1.0 };
        all = all.map(|value| math::fma(value, sign, warp::exchange_f32(value, bit)));
    }
    from_fn(|chunk| from_fn(|i| all[8 * chunk + i]))
}

fn times(values: Values, factor: f32) -> Values {
    values.map(|chunk| chunk.map(|value| value * factor))
}
