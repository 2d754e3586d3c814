//! Reads partials back from the workspace: for the combine kernel, and to add up the segments of a long tile.

use core::array::from_fn;

use fmha_params::attention::Args;
use fmha_params::pipeline::{Call, Row, Work};

use super::output_row::OutputRow;
use crate::math::combine::combine_parts;
use crate::math::softmax::RowStats;
use crate::ptx::{global, warp};

/// Loads the statistics of a partial's row, and `N` of its `dim` channels: four from each `column`.
///
/// # Safety
/// `address` is that of a row of the workspace.
pub unsafe fn load<const N: usize>(address: u64, dim: u32, column: impl Fn(usize) -> u32) -> ([f32; N], RowStats) {
    let at = |column: u32| address + u64::from(4 * column);
    // SAFETY: each column is clamped to the row, and the statistics follow the last.
    let (fours, [max, sum]) = unsafe {
        let fours: [_; 4] =
            from_fn(|four| if 4 * four < N { global::load::<4>(at(column(four).min(dim - 4))) } else { [0; 4] });
        (fours, global::load(at(dim)).map(f32::from_bits))
    };
    (from_fn(|i| f32::from_bits(fours[i / 4][i % 4])), RowStats { max, sum })
}

/// Whether `work` is a segment after a tile's first, in a form that the warp is known to share.
pub fn is_later_segment<C: Call>(_: &C, work: &Work) -> bool {
    C::CARRIES && warp::any(work.sum != Work::NO_SUM)
}

/// Adds some `rows` of the `subtile` of such a segment to those of the segments before it, of up to `DIM` channels.
///
/// The segment has just been stored as a partial, and a barrier has followed. Going through memory keeps this away from
/// the accumulators, beside which there are no registers for it.
pub fn add_segment<const DIM: u32>(args: &Args, work: &Work, subtile: u32, [first, rows]: [u32; 2]) {
    const CHANNELS: usize = 16;
    let (schedule, lane, row_lanes) =
        (&args.schedule, warp::lane_by_hardware(), DIM.next_power_of_two() / CHANNELS as u32);
    let column = |four: usize| 4 * (four as u32 * row_lanes + lane % row_lanes);
    let mut done = 0;
    // The vote keeps the assembler from unrolling the loop.
    while warp::any(done < rows) {
        let mut row = Row::new(schedule, subtile, first + done + lane / row_lanes);
        let exists = (row.token < work.tokens) & (done + lane / row_lanes < rows);
        let loaded = Row { token: row.token.min(work.tokens - 1), ..row };
        let (sums, stats) = combine_parts::<CHANNELS, 2>(2, |index| {
            let place = work.partial - (1 - index) * schedule.workspace.tile_rows;
            // SAFETY: the segments' two places lie side by side, and have room for every row that exists.
            unsafe { load(schedule.row_at(place, loaded), args.v.dim, column) }
        });
        // The sum may overwrite the statistics that other lanes have read.
        warp::sync();
        row.token = if exists { row.token } else { work.tokens };
        let target =
            OutputRow::of_sums(args, &Work { partial: warp::uniform(work.sum), ..*work }, row, stats, column(0) == 0);
        for four in 0..CHANNELS / 4 {
            target.store::<4>(column(four), from_fn(|i| sums[4 * four + i]));
        }
        warp::sync();
        done += 32 / row_lanes;
    }
}
