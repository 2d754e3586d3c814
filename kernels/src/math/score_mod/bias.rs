//! A tensor that is added to the scores, read straight from global memory in any type and alignment.
//!
//! Minus infinity is added like any other value, so it does not hide a NaN. The repair kernel sees to those.

use core::array::from_fn;

use fmha_params::attention::AttentionCall;
use fmha_params::math::score_mod::Bias;

use crate::math::coords::Coords;
use crate::math::fragment::Fragment;
use crate::ptx::{Register, global, keep_rolled, math};

/// The values that one turn of the loop loads. Every kernel has this code, so it is kept short.
const GROUP: usize = if cfg!(any(family = "sm90_mla", family = "sm100_dense")) { 4 } else { 8 };

/// Multiplies the scores by `factor`, and adds it. Nothing is read past the last key that the tile sees.
pub fn apply<F: Fragment<ROWS>, C: AttentionCall, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    factor: f32,
    bias: &Bias,
    at: &Coords<F, ROWS>,
) {
    let (groups, key) = (N.div_ceil(GROUP) as u32, at.first_key::<C>() + F::first_column());
    let mut rows = at.rows.map(|row| {
        let [outer, token, head] = at.query(row);
        bias.rows.at(outer, token, head) + u64::from(key * bias.size)
    });
    let (mut left, mut group) = (at.work.seen.end as i32 - key as i32, 0);
    // Neither compiler may know the count, or they unroll the loop. This adds 0, and a shuffle would look divergent.
    let end = groups + bias.size / 8;
    loop {
        keep_rolled();
        group.pin();
        // SAFETY: the rows are the call's, and the mask hides the keys for which the tensor has no column.
        let values = unsafe { load::<F, ROWS>(rows, bias.size, left, GROUP.min(N)) };
        rows.iter().for_each(|row| global::prefetch(row + u64::from(at.keys * bias.size)));
        for first in (0..groups).map(|group| group as usize * GROUP) {
            if group == (first / GROUP) as u32 {
                for i in first..N.min(first + GROUP) {
                    scores[i] = math::fma(scores[i], factor, values[i - first]);
                    // Or the branch would become a selection for every score.
                    scores[i].pin();
                }
            }
        }
        group += 1;
        if groups == 1 || group == end {
            return;
        }
        rows = rows.map(|row| row + u64::from(F::offset(GROUP) * bias.size));
        left -= F::offset(GROUP) as i32;
    }
}

/// What a `bool` adds.
fn of_bool(is_visible: bool) -> f32 {
    if is_visible { 0.0 } else { f32::NEG_INFINITY }
}

/// The values for the first `count` registers of a fragment whose `rows` start at these addresses.
///
/// # Safety
/// Each row has so many values `left`, of this `size`.
unsafe fn load<F: Fragment<ROWS>, const ROWS: usize>(
    rows: [u64; ROWS],
    size: u32,
    left: i32,
    count: usize,
) -> [f32; GROUP] {
    let exists = |i: usize| i < count && (F::offset(i) as i32) < left;
    let address = |i: usize, size: u32| rows[F::row(i)] + u64::from(F::offset(i) * size);
    // SAFETY: the caller's promise.
    unsafe {
        match size {
            4 => from_fn(|i| f32::from_bits(global::load_or(exists(i), address(i, 4), 0))),
            2 => from_fn(|i| math::unpack(global::load_half_or_zero(exists(i), address(i, 2)))[0]),
            _ => from_fn(|i| of_bool(global::load_byte_or_zero(exists(i), address(i, 1)) != 0)),
        }
    }
}
