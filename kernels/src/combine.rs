//! Joins the pieces of the tiles that were cut along their keys. A warp takes one row, or 128 channels of it.

use fmha_params::args::Args;
use fmha_params::schedule::TokenTile;
use fmha_params::variant::{COMBINE_COLUMNS, COMBINE_WARPS};

use crate::epilogue::Target;
use crate::join::join;
use crate::ptx::{global, grid, math, warp};
use crate::schedule::ThisWarp;
use crate::scores;
use crate::softmax::Totals;

crate::entry!(|args: Args| {
    grid::let_next_kernel_start();
    combine(&args);
});

fn combine(args: &Args) {
    let schedule = &args.schedule;
    let index = grid::cta() * COMBINE_WARPS + warp::index();
    let (tile, row) = (index / schedule.piece_rows, index % schedule.piece_rows);
    let (token_tile, head_tile) = (tile / schedule.head_tiles, tile % schedule.head_tiles);
    let (token, head) = (row / schedule.tile_heads, head_tile * schedule.tile_heads + row % schedule.tile_heads);
    // The kernel's time is latency, so all that needs no memory comes before the wait.
    if args.batch.cu_seqlens_q != 0 {
        grid::wait_for_earlier_kernels();
    }
    if tile >= schedule.tiles() {
        return;
    }
    scores::prefetch(args.outputs.sink, head);
    let tokens = TokenTile::new(args, token_tile, ThisWarp);
    if token >= tokens.tokens.len() {
        return;
    }
    let record = schedule.pieces_at(token_tile, head_tile);
    grid::wait_for_earlier_kernels();
    // SAFETY: the workspace has a record for every tile.
    let [first_slot, count] = unsafe { global::load(record) };
    // A record is nonsense only if two runs share the workspace at once, but even that must not lead outside it.
    if count <= 1 || u64::from(first_slot) + u64::from(count) > schedule.slots() {
        return;
    }
    let place = [tokens.q_outer(args), tokens.queries.start + tokens.tokens.start + token, head];
    let row_at = |index| schedule.piece_row_at(first_slot + index, row);
    if grid::layers() * COMBINE_COLUMNS < args.v.dim {
        finish::<16, 4>(args, place, count, row_at);
    } else {
        finish::<4, 16>(args, place, count, row_at);
    }
}

/// Joins and stores a lane's `N` channels, four in every 128, from `BATCH` of the `count` pieces at a time.
fn finish<const N: usize, const BATCH: usize>(args: &Args, place: [u32; 3], count: u32, row_at: impl Fn(u32) -> u64) {
    let column = |i: usize| (grid::layer() + i as u32 / 4) * COMBINE_COLUMNS + 4 * warp::lane();
    let (sums, totals) = join::<N, BATCH>(count, |index| {
        let at = |column: u32| row_at(index) + 4 * u64::from(column);
        let mut sums = [0.0; N];
        for i in (0..N / 4).map(|four| 4 * four) {
            // SAFETY: the row is one of the tile's pieces', and the column is within it.
            let four = unsafe { global::load::<4>(at(column(i).min(args.v.dim - 4))) };
            [sums[i], sums[i + 1], sums[i + 2], sums[i + 3]] = four.map(f32::from_bits);
        }
        // SAFETY: the totals follow the row's channels.
        let [max, sum] = unsafe { global::load(at(args.schedule.piece_dim)) }.map(f32::from_bits);
        (sums, Totals { max, sum })
    });
    let target = Target::of_result(&args.outputs, place, args.v.dim, totals, column(0) == 0);
    for i in (0..N / 4).map(|four| 4 * four) {
        let [a, b, c, d] = [0, 1, 2, 3].map(|next| sums[i + next] * target.factor);
        if target.is_f32 {
            target.store_f32(column(i), [a, b, c, d]);
        } else {
            target.store_packed(column(i), [math::pack(a, b), math::pack(c, d)]);
        }
    }
}
