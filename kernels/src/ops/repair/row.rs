//! One row of attention by one warp, without tensor cores, and without touching the value of a hidden key.

use core::array::from_fn;

use fmha_params::Span;
use fmha_params::attention::Args;
use fmha_params::kv::{Rope, Storage};
use fmha_params::pipeline::{Row, Work};
use fmha_params::tensor::Rows;

use crate::epilogue::OutputRow;
use crate::kv::cp_async::BlockCopier;
use crate::math::coords::Coords;
use crate::math::fp8;
use crate::math::fragment::Fragment;
use crate::math::scores;
use crate::math::softmax::RowStats;
use crate::ptx::global::Global;
use crate::ptx::{global, math, warp};

/// The keys in a block: one for each lane.
pub const KEYS: u32 = 32;

/// Each lane has the score of one key.
struct Lanes;

impl Fragment<1> for Lanes {
    fn row(_: usize) -> usize {
        0
    }

    fn position(_: usize) -> u32 {
        0
    }

    fn held_below(column: u32) -> u32 {
        u32::from(warp::lane() < column)
    }

    fn first_column() -> u32 {
        warp::lane()
    }

    fn offset(_: usize) -> u32 {
        0
    }
}

/// Computes and stores the first row of `work`, 256 channels at a time.
pub fn compute(args: &Args, work: Work) {
    // An empty range may lie anywhere, even past the bias.
    let seen = args.keys_of(&work, 0, Global);
    let work = Work { seen: warp::uniform_span(if seen.is_empty() { Span::default() } else { seen }), ..work };
    let mut first = 0;
    while first < args.v.dim {
        let column = first + 8 * warp::lane();
        let (sums, stats) = attend(args, &work, column.min(args.v.dim - 8));
        let place = [work.q_outer, work.token, work.head];
        // SAFETY: the row is one of the call's.
        let target = unsafe { OutputRow::of_result(&args.outputs, place, args.v.dim, stats, column == 0) };
        target.with_value_scale(args, work.kv_head).store(column, sums);
        warp::sync();
        first += 256;
    }
}

/// The weighted sums of eight channels from `column` on.
fn attend(args: &Args, work: &Work, column: u32) -> ([f32; 8], RowStats) {
    let (mut sums, mut stats, blocks) = ([0.0; 8], RowStats::EMPTY, work.seen.blocks(KEYS));
    for block in blocks.start..blocks.end {
        let score_of = |product: f32| {
            let mut score = [product];
            scores::prepare(&mut score, args, true, || {
                Coords::new(Lanes, *work, block, KEYS, [Row { token: 0, head: 0 }])
            });
            score[0]
        };
        let is_visible = score_of(0.0) != f32::NEG_INFINITY;
        let score = score_of(dot_product(args, work, block * KEYS + warp::lane())) * args.units.natural;
        let score = if is_visible { score } else { f32::NEG_INFINITY };

        let max = stats.max.max(warp::reduce::<32>(score, f32::max));
        let [factor, weight] = [stats.max, score].map(|it| math::exp(it - max.max(f32::MIN)));
        stats = RowStats { max, sum: math::fma(stats.sum, factor, warp::reduce::<32>(weight, |a, b| a + b)) };
        let (mut visible, mut own) = (warp::ballot(is_visible), [0.0; 8]);
        while visible != 0 {
            let lane = visible.trailing_zeros();
            let weight = f32::from_bits(warp::from_lane(weight.to_bits(), lane));
            let values = values(args, work, block * KEYS + lane, column);
            own = from_fn(|i| math::fma(weight, values[i], own[i]));
            visible &= visible - 1;
        }
        sums = from_fn(|i| math::fma(sums[i], factor, own[i]));
    }
    (sums, stats)
}

fn dot_product(args: &Args, work: &Work, key: u32) -> f32 {
    let queries = [args.q, args.rope.q].map(|tensor| tensor.at(work.q_outer, work.token, work.head));
    let keys = [args.k.rows, args.rope.k].map(|tensor| BlockCopier::<1>::keys(args, 0).key_address(tensor, work, key));
    let (mut column, mut sum) = (0, 0.0);
    while column < args.k.dim {
        let load = |[row, rotary]: [u64; 2], rope: Rows, storage| {
            let is_apart = rope.exists() & (column >= Rope::FIRST);
            // SAFETY: the row has those channels.
            unsafe {
                eight(if is_apart { rotary } else { row }, storage, column - if is_apart { Rope::FIRST } else { 0 })
            }
        };
        let [q, k] = [load(queries, args.rope.q, Storage::Plain), load(keys, args.rope.k, args.k.storage)];
        (sum, column) = ((0..8).fold(sum, |sum, i| math::fma(q[i], k[i], sum)), column + 8);
    }
    sum
}

/// Eight channels of the value of a visible `key`.
fn values(args: &Args, work: &Work, key: u32, column: u32) -> [f32; 8] {
    let operand = &args.v;
    let across = |i: usize| operand.rows.at(work.kv_outer, column + i as u32, work.kv_head);
    let row = || BlockCopier::<1>::values(args, 0).key_address(operand.rows, work, key);
    // SAFETY: V has that key and those channels.
    unsafe {
        match operand.storage {
            Storage::Transposed => {
                from_fn(|i| math::unpack(global::load_half_or_zero(true, across(i) + 2 * u64::from(key)))[0])
            }
            Storage::TransposedFp8 => from_fn(|i| {
                math::unpack(fp8::dequantise(global::load_byte_or_zero(true, across(i) + u64::from(key)))[0])[0]
            }),
            _ => eight(row(), args.k.storage, column),
        }
    }
}

/// Eight channels of a `row`, or zeros if that is 0.
///
/// # Safety
/// Any other row has them, in this `storage`.
unsafe fn eight(row: u64, storage: Storage, column: u32) -> [f32; 8] {
    // SAFETY: the caller's promise.
    let pairs = unsafe {
        if storage == Storage::Fp8 {
            let [[a, b], [c, d]] = global::load_or_zeros::<2>(row != 0, row + u64::from(column)).map(fp8::dequantise);
            [a, b, c, d]
        } else {
            global::load_or_zeros::<4>(row != 0, row + 2 * u64::from(column))
        }
    };
    math::unpack_all(&pairs)
}
