//! A bias on its way through shared memory, a block ahead of its use.
//!
//! Each warp copies that of its own 16 rows, so it needs no barrier. That serves 16-bit and `bool` values in aligned rows,
//! and whole blocks. Any others are [read directly](crate::math::score_mod::bias).

use fmha_params::attention::Args;
use fmha_params::pipeline::Work;

use super::config::{KEYS, PLAN};
use crate::epilogue::staged;
use crate::math::coords::Coords;
use crate::math::fragment::Quad;
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::{copy, cta, global, math, mma, shared, warp};

/// Whether the bias of `block` comes this way.
pub fn takes(args: &Args, work: &Work, block: u32) -> bool {
    let bias = &args.score_mod.bias;
    PLAN.bias.is_some()
        && bias.staged_size != 0
        && warp::any((block < work.blocks.end) & ((block + 1) * KEYS <= work.seen.end))
}

/// Starts the copies for a `block` that it [`takes`], of the tile and the rows that `at` has.
pub fn start(args: &Args, at: &Coords<Quad, 2>, block: u32) {
    let (bias, lane) = (&args.score_mod.bias, warp::lane_afresh());
    let (place, bytes) = (buffer().place(lane / 4, lane % 4 * 8), KEYS * bias.size);
    for row in 0..2 {
        let [outer, token, head] = at.query(at.rows[row]);
        let from = bias.rows.at(outer, token, head) + u64::from(block * bytes + lane % 4 * 16);
        for part in 0..KEYS / 32 {
            if part < KEYS / 64 || bias.size == 2 {
                // SAFETY: the row is aligned, and has a value for each key that the tile sees.
                unsafe { copy::start(place.at(8 * row as u32, 32 * part), from + u64::from(64 * part), 16) };
            }
        }
        if PREFETCH {
            global::prefetch(from + u64::from(bytes + lane % 4 * 48));
        }
    }
    copy::commit();
}
const PREFETCH: bool = true;

/// Multiplies the scores of the block that was started last by `factor`, and adds its bias.
pub fn add<const N: usize>(args: &Args, scores: &mut [f32; N], factor: f32) {
    copy::wait::<0>();
    warp::sync();
    let lane = warp::lane_afresh();
    if args.score_mod.bias.size == 2 {
        let place = staged::matrix_row(buffer(), 0, lane);
        for step in 0..N / 8 {
            let values: [f32; 8] = math::unpack_all(&mma::load_matrices(place.at(0, 16 * step as u32)));
            (0..8).for_each(|i| scores[8 * step + i] = math::fma(scores[8 * step + i], factor, values[i]));
        }
    } else {
        // A lane's two bytes of each eight are one half of a word.
        let (place, shift) = (buffer().place(lane / 4, lane & 2), lane % 2 * 16);
        for pair in 0..N / 2 {
            let word = shared::load(place.at(pair as u32 % 2 * 8, pair as u32 / 2 * 4));
            for i in 0..2 {
                let is_visible = word & 0xFF << (shift + 8 * i as u32) != 0;
                scores[2 * pair + i] = if is_visible { scores[2 * pair + i] * factor } else { f32::NEG_INFINITY };
            }
        }
    }
    warp::sync();
}

fn buffer() -> Tile<16, { KEYS.next_multiple_of(64) }> {
    Tile::nth(shared::base_afresh() + PLAN.bias.unwrap_or(0), cta::thread() / 32 - 4)
}
