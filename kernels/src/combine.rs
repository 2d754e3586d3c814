//! Joins the pieces of the tiles that were cut along their keys. A warp takes one row, a lane four channels at a time.

use fmha_params::args::Args;
use fmha_params::schedule::{Pieces, TokenTile};
use fmha_params::variant::COMBINE_WARPS;

use crate::epilogue::Target;
use crate::ptx::{global, grid, math, warp};
use crate::schedule::ThisWarp;
use crate::softmax::Totals;

/// Pieces whose loads are in flight together. The kernel's time is the latency of its loads.
const BATCH: u32 = 16;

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
    grid::wait_for_earlier_kernels();
    if tile >= schedule.tiles() {
        return;
    }
    let tokens = TokenTile::new(args, token_tile, ThisWarp);
    if token >= tokens.tokens.len() {
        return;
    }
    // SAFETY: the attention kernel has written the record of every tile that has tokens.
    let [first_slot, count] = unsafe { global::load(schedule.pieces_at(token_tile, head_tile)) };
    if count == 1 {
        return;
    }
    let place = [tokens.q_outer(args), tokens.queries.start + tokens.tokens.start + token, head];
    let pieces = Pieces { first_slot, count };
    let mut first_column = 0;
    while first_column < args.v.dim {
        let column = first_column + 4 * warp::lane();
        let row_at = |slot| schedule.piece_row_at(slot, row);
        let (sums, totals) = join(pieces, row_at, column.min(args.v.dim - 4), schedule.piece_dim);
        let target = Target::of_result(&args.outputs, place, args.v.dim, totals, column == 0);
        let [a, b, c, d] = sums.map(|sum| sum * target.factor);
        if target.is_f32 {
            target.store_f32(column, [a, b, c, d]);
        } else {
            target.store_packed(column, [math::pack(a, b), math::pack(c, d)]);
        }
        first_column += 128;
    }
}

/// Four channels of one row, from `column` on, summed over its pieces in their order.
fn join(pieces: Pieces, row_at: impl Fn(u32) -> u64, column: u32, dim: u32) -> ([f32; 4], Totals) {
    let (mut channels, mut totals) = ([0.0; 4], Totals { max: f32::NEG_INFINITY, sum: 0.0 });
    let mut first = 0;
    while first < pieces.count {
        let loaded: [([f32; 4], [f32; 2]); BATCH as usize] = core::array::from_fn(|i| {
            let row = row_at(pieces.first_slot + (first + i as u32).min(pieces.count - 1));
            // SAFETY: the slot is one of the tile's, and `column` is within the row.
            let (channels, totals) =
                unsafe { (global::load(row + 4 * u64::from(column)), global::load(row + 4 * u64::from(dim))) };
            (channels.map(f32::from_bits), totals.map(f32::from_bits))
        });
        let max = loaded.map(|(_, [max, _])| max).into_iter().fold(totals.max, f32::max);
        let weight = |own: f32| if own == f32::NEG_INFINITY { 0.0 } else { math::exp(own - max) };
        channels = channels.map(|channel| channel * weight(totals.max));
        totals = Totals { max, sum: totals.sum * weight(totals.max) };
        for i in 0..BATCH {
            let (piece, [piece_max, piece_sum]) = loaded[i as usize];
            let weight = if first + i < pieces.count { weight(piece_max) } else { 0.0 };
            channels = core::array::from_fn(|c| math::fma(piece[c], weight, channels[c]));
            totals.sum = math::fma(piece_sum, weight, totals.sum);
        }
        first += BATCH;
    }
    (channels, totals)
}
