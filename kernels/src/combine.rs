//! Joins the pieces of the tiles that were cut along their keys. [`Joining`] says which thread takes what.

use core::array::from_fn;

use fmha_params::args::Args;
use fmha_params::divide;
use fmha_params::schedule::{Joining, Pieces, Portion, TokenTile};

use crate::epilogue::Target;
use crate::join::{join, join_lanes};
use crate::ptx::{cta, global, grid, warp};
use crate::schedule::ThisWarp;
use crate::softmax::Totals;

crate::entry!(|args: Args, joining: Joining| {
    grid::let_next_kernel_start();
    combine(&args, joining);
});

/// All that needs no memory comes before the wait.
fn combine(args: &Args, joining: Joining) {
    let (schedule, portion) = (&args.schedule, joining.portion(grid::cta(), cta::thread()));
    let (tile, row) = divide(portion.row, schedule.piece_rows);
    let (token_tile, head_tile) = divide(tile, schedule.head_tiles);
    let (token, head) = divide(row, schedule.tile_heads);
    let head = head_tile * schedule.tile_heads + head;
    if args.batch.cu_seqlens_q != 0 {
        grid::wait_for_earlier_kernels();
    }
    let tokens = TokenTile::new(args, token_tile, ThisWarp);
    let place = [tokens.q_outer(args), tokens.queries.start + tokens.tokens.start + token, head];
    let (exists, record) = (token < tokens.tokens.len(), schedule.pieces_at(token_tile, head_tile));
    if args.outputs.sink.exists() {
        global::prefetch(args.outputs.sink.at(head));
    }
    warp::sync();
    grid::wait_for_earlier_kernels();

    // SAFETY: the workspace has a record for every tile.
    let [first_slot, count] = unsafe { global::load_or_zeros(exists, record) };
    if args.outputs.sink.exists() {
        global::prefetch_near(args.outputs.sink.at(head));
    }
    // A record is nonsense only if two runs share the workspace at once, but even that must not lead outside it.
    let is_cut = (count > 1) & (u64::from(first_slot) + u64::from(count) <= schedule.slots());
    if !warp::any(is_cut) {
        return;
    }
    let pieces = Pieces { first_slot, count: if is_cut { count } else { 0 } };
    if joining.is_wide {
        finish::<{ Joining::WIDE as usize }>(args, joining, portion, pieces, row, place);
    } else {
        finish::<{ Joining::NARROW as usize }>(args, joining, portion, pieces, row, place);
    }
}

/// Joins a thread's `N` channels of one `row` of `pieces`, and stores them at `place`.
fn finish<const N: usize>(args: &Args, joining: Joining, portion: Portion, pieces: Pieces, row: u32, place: [u32; 3]) {
    let (schedule, own) = (&args.schedule, joining.pieces(portion, pieces.count));
    let column = |four: usize| portion.column + four as u32 * joining.stride();
    let (sums, totals) = join::<N, { Joining::BATCH as usize }>(own.len(), |index| {
        let at =
            |column: u32| schedule.piece_row_at(pieces.first_slot + own.start + index, row) + u64::from(4 * column);
        let mut sums = [0.0; N];
        for four in 0..N / 4 {
            // SAFETY: the row is one of the tile's pieces', and the column is within it.
            let words = unsafe { global::load::<4>(at(column(four).min(args.v.dim - 4))) };
            [sums[4 * four], sums[4 * four + 1], sums[4 * four + 2], sums[4 * four + 3]] = words.map(f32::from_bits);
        }
        // SAFETY: the totals follow the row's channels.
        let [max, sum] = unsafe { global::load(at(schedule.piece_dim)) }.map(f32::from_bits);
        (sums, Totals { max, sum })
    });
    warp::sync();
    let (sums, totals) = join_lanes(sums, totals, joining.lanes());
    let channels = if portion.stores & (pieces.count != 0) { args.v.dim } else { 0 };
    let target = Target::of_result(&args.outputs, place, channels, totals, portion.column == 0);
    for four in 0..N / 4 {
        target.store_four(column(four), from_fn(|i| sums[4 * four + i]));
    }
}
