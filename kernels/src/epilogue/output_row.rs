//! Where a finished row goes: normalised to the output, with its LSE, or to a split-KV partial.

use core::array::from_fn;

use fmha_params::attention::Args;
use fmha_params::epilogue::Outputs;
use fmha_params::pipeline::{Row, Work};
use fmha_params::tensor::Rows;

use crate::math::per_head;
use crate::math::softmax::{RowStats, range};
use crate::ptx::{global, math, warp};

/// Where a row's channels go, and how.
#[derive(Clone, Copy)]
pub struct OutputRow {
    address: u64,
    /// How many channels are stored: none for a row that does not exist.
    channels: u32,
    /// What the accumulator must be multiplied by first.
    pub factor: f32,
    /// Whether they are stored as `f32`. The same for all rows of a tile.
    pub is_f32: bool,
}

impl OutputRow {
    /// Concludes `row` of `work`: as a result, or else as part of a partial. Of the lanes that share the row, the one
    /// with `leader` stores its statistics.
    pub fn of_work(args: &Args, work: &Work, row: Row, stats: RowStats, leader: bool) -> Self {
        let target = Self::of_sums(args, work, row, stats, leader);
        Self { factor: range::unboosted(target.factor, &args.units), ..target }
    }

    /// The same for sums that come from partials, and not from an accumulator.
    pub(super) fn of_sums(args: &Args, work: &Work, row: Row, stats: RowStats, leader: bool) -> Self {
        let channels = if row.token < work.tokens { args.v.dim } else { 0 };
        if work.is_final() {
            let place = [work.q_outer, work.token + row.token, work.head + row.head];
            // SAFETY: a tile's tokens and heads are the call's.
            unsafe { Self::of_result(&args.outputs, place, channels, stats, leader) }
                .with_value_scale(args, work.kv_head)
        } else {
            let (address, words) = (args.schedule.row_at(work.partial, row), [stats.max, stats.sum].map(f32::to_bits));
            // SAFETY: the workspace has room for every row that exists, and only those have channels.
            unsafe { global::store_if(leader & (channels != 0), address + 4 * u64::from(args.v.dim), words) };
            Self { address, channels, factor: 1.0, is_f32: true }
        }
    }

    /// The same result, with the scale of an FP8 V in its factor.
    pub fn with_value_scale(self, args: &Args, kv_head: u32) -> Self {
        Self { factor: self.factor * value_scale(args, kv_head), ..self }
    }

    /// Concludes the result at `[outer, token, head]`.
    ///
    /// # Safety
    /// Unless `channels` is 0, that row exists and has so many channels.
    pub unsafe fn of_result(
        outputs: &Outputs,
        [outer, token, head]: [u32; 3],
        channels: u32,
        stats: RowStats,
        leader: bool,
    ) -> Self {
        let RowStats { max, sum } = stats;
        let store = |tensor: Rows, value: f32| {
            if tensor.exists() {
                // SAFETY: the plan has checked that the tensor has a value for every row that exists.
                unsafe { global::store_if(leader & (channels != 0), tensor.at(outer, token, head), [value.to_bits()]) }
            }
        };
        store(outputs.lse, max + math::ln(sum));
        store(outputs.row_max, max);
        store(outputs.row_sum, sum);

        let is_f32 = outputs.unnormalised;
        let sink = per_head::load(outputs.sink, head, f32::NEG_INFINITY);
        Self {
            address: outputs.out.at(outer, token, head),
            channels,
            factor: if is_f32 { 1.0 } else { normaliser(stats, sink) },
            is_f32,
        }
    }

    /// As words, in which one warp can hand it to another.
    pub fn to_words(self) -> [u32; 4] {
        let format = self.channels << 1 | u32::from(self.is_f32);
        [self.address as u32, (self.address >> 32) as u32, format, self.factor.to_bits()]
    }

    /// The inverse of [`Self::to_words`].
    ///
    /// # Safety
    /// The words come from there.
    pub unsafe fn from_words([low, high, format, factor]: [u32; 4]) -> Self {
        let address = u64::from(high) << 32 | u64::from(low);
        Self { address, channels: format >> 1, factor: f32::from_bits(factor), is_f32: format & 1 != 0 }
    }

    /// Those of the even and of the odd lane, in this lane's pair.
    pub fn of_neighbours(self) -> [Self; 2] {
        // SAFETY: the words are those of a neighbour's row.
        let of_lane =
            |lane| unsafe { Self::from_words(self.to_words().map(|word| warp::from_neighbour::<2>(word, lane))) };
        [0, 1].map(|lane| Self { is_f32: self.is_f32, ..of_lane(lane) })
    }

    /// Stores `f32` channels from `column` on, which is a multiple of their number.
    pub(super) fn store_f32<const N: usize>(&self, column: u32, values: [f32; N]) {
        let address = self.address + 4 * u64::from(column);
        // SAFETY: the row has `channels` channels, a multiple of 8, and is aligned to 16 bytes.
        unsafe { global::store_if(column < self.channels, address, values.map(f32::to_bits)) }
    }

    /// Applies the factor to `N` channels from `column` on, a multiple of `N`, and stores them in the row's format.
    pub fn store<const N: usize>(&self, column: u32, sums: [f32; N]) {
        self.store_as(self.is_f32, column, sums.map(|sum| sum * self.factor));
    }

    /// Stores 2, 4 or 8 finished channels. `is_f32` is the row's, in a form that the warp is known to share.
    pub fn store_as<const N: usize>(&self, is_f32: bool, column: u32, values: [f32; N]) {
        let pair = |i: usize| math::pack(values[2 * i % N], values[(2 * i + 1) % N]);
        match (is_f32, N) {
            (true, 8) => [0, 4]
                .into_iter()
                .for_each(|at| self.store_f32::<4>(column + at as u32, from_fn(|i| values[(at + i) % N]))),
            (true, 4) => self.store_f32::<4>(column, from_fn(|i| values[i % N])),
            (true, _) => self.store_f32(column, [values[0], values[1]]),
            (false, 8) => self.store_packed::<4>(column, from_fn(pair)),
            (false, 4) => self.store_packed::<2>(column, from_fn(pair)),
            (false, _) => self.store_packed(column, [pair(0)]),
        }
    }

    /// Stores packed pairs of channels from `column` on, which is a multiple of their number.
    pub(super) fn store_packed<const N: usize>(&self, column: u32, pairs: [u32; N]) {
        // SAFETY: as for `store_f32`.
        unsafe { global::store_if(column < self.channels, self.address + 2 * u64::from(column), pairs) }
    }
}

/// What turns a row's weighted sum into its result.
pub fn normaliser(RowStats { max, sum }: RowStats, sink: f32) -> f32 {
    if sum == 0.0 { 0.0 } else { inverse_denominator(sum, sink - max) }
}

/// `1 / (sum + exp(sink))`. Under a sink that dwarfs the sum this may be subnormal, which the fast instructions would
/// flush although the output is not. A product keeps it.
fn inverse_denominator(sum: f32, sink: f32) -> f32 {
    let dwarfs = sink > 60.0;
    let power = math::exp(if dwarfs { -0.5 * sink } else { sink });
    if dwarfs { power * power } else { math::reciprocal(sum + power) }
}

/// The factor of every result that comes from an FP8 V, repacked or not.
pub fn value_scale(args: &Args, kv_head: u32) -> f32 {
    per_head::load(args.v.scale, kv_head, 1.0)
}
