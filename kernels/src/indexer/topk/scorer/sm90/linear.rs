//! The linear half of a score.
//!
//! `2 max(0, x) = |x| + x`, and a multiply-add takes a magnitude for nothing. The terms `x` of all heads are one product,
//! with `Σ w_h q_h`. That vector joins the queries as four *digits* of e4m3, which hold 17 bits of it. A factor
//! of 2 on all of a row's scores changes no choice.
//!
//! The digits are in fixed point. Floating ones would put small channels beside a dominant one, where the product would cut
//! them off, and no other head's error would cancel that.

use core::array::from_fn;
use core::hint::select_unpredictable;

use fmha_params::indexer::HEADS;
use fmha_params::pipeline::layout::ROW_BYTES;

use crate::indexer::topk::pipelines::{PLAN, SCORERS};
use crate::indexer::topk::scorer::queries;
use crate::math::fp8;
use crate::ptx::{math, shared, warp};

/// The last place of each digit, in a vector whose channels are at most 256.
const PLACES: [f32; 4] = [16.0, 0.5, 1.0 / 64.0, 1.0 / 512.0];

/// The first column of each pair of digits. They lie between the heads of two products, which both take them in.
pub const COLUMNS: [u32; 2] = [HEADS, 3 * HEADS + 8];

/// The weight of the digits of a row, none of whose channels exceeds `bound`. It is a power of two, so that sums of small
/// whole numbers stay exact.
pub fn weight(bound: f32) -> f32 {
    f32::from_bits(((bound / 128.0).to_bits() & f32::INFINITY.to_bits()).max(f32::MIN_POSITIVE.to_bits()))
}

/// All scorers store the digits of the four rows, once their heads are stored. A lane has the `weight` of its row.
pub fn store_digits(thread: u32, weight: f32) {
    // A warp has 64 channels of a row. Its halves take the even and the odd heads.
    let (row, word, parity) = (thread / 64, thread / 32 % 2 * 16 + thread % 16, thread / 16 % 2);
    let (first, mut sums) = (2 * row + parity, [0.0; 4]);
    let (codes, weights) = (queries::tile().element(first, 2 * word), shared::base() + PLAN.weights + 4 * first);
    SCORERS.sync();
    for column in (0..4 * HEADS).step_by(8) {
        let pairs = math::e4m3_to_f16(shared::load(codes + ROW_BYTES * (column + queries::skipped(column))));
        let (values, weight) = (pairs.map(math::unpack_f16), f32::from_bits(shared::load(weights + 4 * column)));
        sums = from_fn(|i| math::fma(values[i / 2][i % 2], weight, sums[i]));
    }
    let inverse = math::reciprocal(f32::from_bits(warp::from_lane(weight.to_bits(), row)));
    let mut rest = sums.map(|sum| (sum + warp::exchange_f32(sum, 16)) * inverse);
    let digits = PLACES.map(|place| {
        // Its last place is the digit's, so adding it does the rounding.
        let rounder = place * (3 << 22) as f32;
        let digit = rest.map(|value| value + rounder - rounder);
        rest = from_fn(|i| rest[i] - digit[i]);
        fp8::narrow(digit)
    });
    for pair in 0..2 {
        let digit = select_unpredictable(parity == 0, digits[2 * pair], digits[2 * pair + 1]);
        shared::store_if(true, codes + ROW_BYTES * COLUMNS[pair], digit);
    }
}
