//! From a finished row to global memory.

use fmha_params::args::{Args, Outputs, Rows};
use fmha_params::divide;
use fmha_params::schedule::{Schedule, Work};

use crate::ptx::{global, math, warp};
use crate::scores::per_head;
use crate::softmax::Totals;

/// A query row's place in its tile.
#[derive(Clone, Copy)]
pub struct Row {
    /// Counted from the tile's first token. Past every tile's last for a row that only pads its panel.
    pub token: u32,
    /// Counted from the tile's first head.
    pub head: u32,
}

impl Row {
    /// Row `row` of panel `panel`.
    pub fn new(schedule: &Schedule, panel: u32, row: u32) -> Self {
        let (token, head) = divide(row, schedule.tile_heads);
        let is_padding = token >= schedule.panel_tokens;
        Self { token: if is_padding { schedule.tile_tokens } else { panel * schedule.panel_tokens + token }, head }
    }
}

/// Where a row's channels go, and how.
#[derive(Clone, Copy)]
pub struct Target {
    address: u64,
    /// How many channels are stored: none for a row that does not exist.
    channels: u32,
    /// What the accumulator must be multiplied by first.
    pub factor: f32,
    /// Whether they are stored as `f32`. The same for all rows of a tile.
    pub is_f32: bool,
}

impl Target {
    /// Concludes `row` of `work`: as part of a piece if the tile was cut, and else as a result.
    /// Of the lanes that share the row, the one with `leader` stores its statistics.
    pub fn of_work(args: &Args, work: &Work, row: Row, totals: Totals, leader: bool) -> Self {
        let channels = if row.token < work.tokens { args.v.dim } else { 0 };
        let mut target = if work.slot == Work::WHOLE {
            let place = [work.q_outer, work.token + row.token, work.head + row.head];
            Self::of_result(&args.outputs, place, channels, totals, leader)
        } else {
            let schedule = &args.schedule;
            let address = schedule.piece_row_at(work.slot, row.token * schedule.tile_heads + row.head);
            Self::of_piece(address, schedule.piece_dim, channels, totals, leader)
        };
        target.factor *= per_head(args.v.scale, work.kv_head, 1.0);
        target
    }

    /// Concludes the row of a piece at `address`, in the workspace. Its totals follow its `dim` channels.
    pub fn of_piece(address: u64, dim: u32, channels: u32, totals: Totals, leader: bool) -> Self {
        let words = [totals.max, totals.sum].map(f32::to_bits);
        // SAFETY: the workspace has room for every row that exists, and only those have channels.
        unsafe { global::store_if(leader & (channels != 0), address + 4 * u64::from(dim), words) };
        Self { address, channels, factor: 1.0, is_f32: true }
    }

    /// Concludes the result at `[outer, token, head]`. If that row does not exist, `channels` must be 0.
    pub fn of_result(
        outputs: &Outputs,
        [outer, token, head]: [u32; 3],
        channels: u32,
        totals: Totals,
        leader: bool,
    ) -> Self {
        let Totals { max, sum } = totals;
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
        let sink = per_head(outputs.sink, head, f32::NEG_INFINITY);
        Self {
            address: outputs.out.at(outer, token, head),
            channels,
            factor: if is_f32 { 1.0 } else { normaliser(totals, sink) },
            is_f32,
        }
    }

    /// As words, in which one warp can hand it to another.
    pub fn to_words(self) -> [u32; 4] {
        let format = self.channels << 1 | u32::from(self.is_f32);
        [self.address as u32, (self.address >> 32) as u32, format, self.factor.to_bits()]
    }

    /// The inverse of [`Self::to_words`].
    pub fn from_words([low, high, format, factor]: [u32; 4]) -> Self {
        let address = u64::from(high) << 32 | u64::from(low);
        Self { address, channels: format >> 1, factor: f32::from_bits(factor), is_f32: format & 1 != 0 }
    }

    /// Those of the even and of the odd lane, in this lane's pair.
    pub fn of_neighbours(self) -> [Self; 2] {
        let of_lane = |lane| Self::from_words(self.to_words().map(|word| warp::from_neighbour::<2>(word, lane)));
        [0, 1].map(|lane| Self { is_f32: self.is_f32, ..of_lane(lane) })
    }

    /// Stores `f32` channels from `column` on, which is a multiple of their number.
    pub fn store_f32<const N: usize>(&self, column: u32, values: [f32; N]) {
        let address = self.address + 4 * u64::from(column);
        // SAFETY: the row has `channels` channels, a multiple of 8, and is aligned to 16 bytes.
        unsafe { global::store_if(column < self.channels, address, values.map(f32::to_bits)) }
    }

    /// Applies the factor to four channels from `column` on, and stores them in the row's format.
    pub fn store_four(&self, column: u32, sums: [f32; 4]) {
        let values = sums.map(|sum| sum * self.factor);
        if self.is_f32 {
            self.store_f32(column, values)
        } else {
            self.store_packed::<2>(column, math::pack_all(&values))
        }
    }

    /// Stores packed pairs of channels from `column` on, which is a multiple of their number.
    pub fn store_packed<const N: usize>(&self, column: u32, pairs: [u32; N]) {
        // SAFETY: as for `store_f32`.
        unsafe { global::store_if(column < self.channels, self.address + 2 * u64::from(column), pairs) }
    }
}

/// What turns a row's weighted sum into its result.
pub fn normaliser(Totals { max, sum }: Totals, sink: f32) -> f32 {
    if sum == 0.0 { 0.0 } else { inverse_denominator(sum, sink - max) }
}

/// `1 / (sum + exp(sink))`. Under a sink that dwarfs the sum this may be subnormal, which the fast instructions would
/// flush although the output is not. A product keeps it.
fn inverse_denominator(sum: f32, sink: f32) -> f32 {
    let dwarfs = sink > 60.0;
    let power = math::exp(if dwarfs { -0.5 * sink } else { sink });
    if dwarfs { power * power } else { math::reciprocal(sum + power) }
}

/// Stores an accumulator in the [`Quad`](crate::fragment::Quad) layout, already scaled, from `first_column` on.
pub fn store_quad<const N: usize>(output: &[f32; N], targets: &[Target; 2], first_column: u32) {
    let in_quad = warp::lane() % 4;
    let pair = |group: usize, row: usize| [output[4 * group + 2 * row], output[4 * group + 2 * row + 1]];
    if targets[0].is_f32 {
        // Neighbours trade pairs, as 16 bytes a lane leave a busy SM a fifth faster than 8.
        let column = first_column + in_quad % 2 * 8 + in_quad / 2 * 4;
        for i in 0..N / 4 {
            let (group, row) = (i / 2 * 2, i % 2);
            let [left, right] = [group, group + 1].map(|group| pair(group, row).map(f32::to_bits));
            let [[a, c], [b, d]] = [0, 1].map(|i| trade([left[i], right[i]], 1));
            targets[row].store_f32(column + 8 * group as u32, [a, b, c, d].map(f32::from_bits));
        }
    } else {
        for i in 0..N / 8 {
            let (group, row) = (i / 2 * 4, i % 2);
            let pairs = [0, 1, 2, 3].map(|next| pair(group + next, row)).map(|[low, high]| math::pack(low, high));
            targets[row].store_packed(first_column + 8 * (group as u32 + in_quad), transpose_in_quad(pairs));
        }
    }
}

/// Writes a warp's 16 rows in that layout to `tile`, from `first_row` on, rounded to the element type.
#[cfg(not(arch = "sm80"))]
pub fn stage_quad<const ROWS: u32, const DIM: u32, const N: usize>(
    output: &[f32; N],
    tile: crate::tile::Tile<ROWS, DIM>,
    first_row: u32,
) {
    let row = first_row + warp::lane() % 16;
    for step in 0..N / 8 {
        let pairs = core::array::from_fn(|i| math::pack(output[8 * step + 2 * i], output[8 * step + 2 * i + 1]));
        crate::ptx::shared::store_matrices(tile.element(row, 16 * step as u32 + warp::lane() / 16 * 8), pairs);
    }
}

/// Trades a pair from each of four column groups for one whole group, so that a lane stores 16 bytes at once.
fn transpose_in_quad(mut words: [u32; 4]) -> [u32; 4] {
    for (bit, low) in [(1, 0), (1, 2), (2, 0), (2, 1)] {
        let high = low + bit as usize;
        [words[low], words[high]] = trade([words[low], words[high]], bit);
    }
    words
}

/// Of two lanes whose numbers differ in `bit`, the lower gets both first words and the upper both second ones.
pub fn trade([first, second]: [u32; 2], bit: u32) -> [u32; 2] {
    let is_upper = warp::lane() & bit != 0;
    let received = warp::exchange(if is_upper { first } else { second }, bit);
    [if is_upper { received } else { first }, if is_upper { second } else { received }]
}
