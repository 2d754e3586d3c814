//! Joins the pieces of the tiles that were cut along their keys. A warp takes 128 channels of one row.

use fmha_params::args::Args;
use fmha_params::schedule::TokenTile;
use fmha_params::variant::{COMBINE_COLUMNS, COMBINE_WARPS};

use crate::epilogue::Target;
use crate::join::join;
use crate::ptx::{global, grid, math, warp};
use crate::schedule::ThisWarp;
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
    let column = grid::layer() * COMBINE_COLUMNS + 4 * warp::lane();
    let (sums, totals) = join::<4, 16>(count, |index| {
        piece(schedule.piece_row_at(first_slot + index, row), column.min(args.v.dim - 4), schedule.piece_dim)
    });
    let target = Target::of_result(&args.outputs, place, args.v.dim, totals, column == 0);
    let [a, b, c, d] = sums.map(|sum| sum * target.factor);
    if target.is_f32 {
        target.store_f32(column, [a, b, c, d]);
    } else {
        target.store_packed(column, [math::pack(a, b), math::pack(c, d)]);
    }
}

/// Four channels from `column` on, and the totals, of the row of a piece at `address`.
fn piece(address: u64, column: u32, dim: u32) -> ([f32; 4], Totals) {
    // SAFETY: the row is one of the tile's pieces', and `column` is within it.
    let (channels, totals) =
        unsafe { (global::load(address + 4 * u64::from(column)), global::load(address + 4 * u64::from(dim))) };
    let [max, sum] = totals.map(f32::from_bits);
    (channels.map(f32::from_bits), Totals { max, sum })
}
