//! A bias on its way through shared memory, a block ahead of its use.
//!
//! Each warp copies that of its own 16 rows, so it needs no barrier. That serves aligned rows, and whole blocks.
//! Any others are [read directly](crate::math::score_mod::bias).

use fmha_params::attention::Args;
use fmha_params::pipeline::Work;

use super::config::{KEYS, PLAN, SUBTILES};
use crate::epilogue::staged;
use crate::math::coords::Coords;
use crate::math::fragment::Quad;
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::{copy, cta, math, mma, shared, warp};

/// Whether the call's bias can come this way.
pub fn is_used(args: &Args) -> bool {
    PLAN.bias.is_some() && args.score_mod.bias.staged_size != 0
}

/// Whether that of `block` does. It may be the one before the tile's first.
pub fn takes(args: &Args, work: &Work, block: u32) -> bool {
    is_used(args) && warp::any(work.blocks.contains(block) & (block < work.seen.end / KEYS))
}

/// Where a thread's copies for one block come from.
#[derive(Clone, Copy)]
pub struct Source([u64; 2]);

impl Source {
    /// For a `block` of the tile and the rows that `at` has.
    pub fn of(args: &Args, at: &Coords<Quad, 2>, block: u32) -> Self {
        let bias = &args.score_mod.bias;
        Self(at.rows.map(|row| {
            let [outer, token, head] = at.query(row);
            bias.rows.at(outer, token, head) + u64::from(block * KEYS * bias.size + warp::lane_afresh() % 4 * 16)
        }))
    }

    /// Moves to the block before.
    pub fn go_back(&mut self, args: &Args) {
        self.0 = self.0.map(|row| row.wrapping_sub(u64::from(KEYS * args.score_mod.bias.size)));
    }

    /// Starts the copies.
    ///
    /// # Safety
    /// It [`takes`] that block.
    pub unsafe fn start(self, args: &Args, buffer: Buffer) {
        let (tile, lane) = (buffer.tile(), buffer.lane);
        if args.score_mod.bias.size == 4 {
            let place = buffer.f32_pair(lane / 2 % 2, lane / 4 * 4 + lane % 2 * 2);
            for (row, part) in (0..KEYS / 8).map(|index| (index % 2, index / 2)) {
                // SAFETY: the row is aligned, and has a value for each key that the tile sees.
                unsafe { copy::start(place + 512 * (2 * part + row), self.0[row as usize] + u64::from(64 * part), 16) };
            }
            return copy::commit();
        }
        let place = tile.place(lane / 4, lane % 4 * 8);
        for (row, part) in (0..KEYS / 16).map(|index| (index % 2, index / 2)) {
            if part < KEYS / 64 || args.score_mod.bias.size == 2 {
                // SAFETY: the row is aligned, and has a value for each key that the tile sees.
                unsafe { copy::start(place.at(8 * row, 32 * part), self.0[row as usize] + u64::from(64 * part), 16) };
            }
        }
        copy::commit();
    }
}

/// A warp's room for one block, and the thread's lane in that warp.
#[derive(Clone, Copy)]
pub struct Buffer {
    /// Counted from the first that computes.
    warp: u32,
    lane: u32,
}

impl Buffer {
    /// Found through a shuffle, or its addresses would hold registers through the whole kernel.
    pub fn of_thread() -> Self {
        let thread = warp::from_lane(cta::thread(), warp::lane());
        Self { warp: thread / 32 - 4, lane: thread % 32 }
    }

    /// That of any bias but one in `f32`.
    fn tile(self) -> Tile<16, { KEYS.next_multiple_of(64) }> {
        Tile::nth(shared::base_afresh() + PLAN.bias.unwrap_or(0), self.warp)
    }

    /// Where an `f32` bias has the pair of a `lane` among the first row's first or second eight keys. Those of the second
    /// row, and then of each further 16 keys, lie 512 bytes on. Neither a warp's copies nor its loads meet in a bank.
    fn f32_pair(self, eight: u32, lane: u32) -> u32 {
        const WARP_BYTES: u32 = 16 * KEYS * 4;
        let first = self.tile().slab_row(0, 0) + self.warp * (WARP_BYTES / 2) - SUBTILES * 2 * WARP_BYTES;
        first + 256 * eight + ((8 * lane) ^ (64 * eight))
    }

    /// Multiplies the scores of the block that was started last by `factor`, and adds its bias.
    pub fn add<const N: usize>(self, args: &Args, scores: &mut [f32; N], factor: f32) {
        copy::wait::<0>();
        warp::sync();
        let (tile, lane) = (self.tile(), self.lane);
        if args.score_mod.bias.size == 4 {
            let places = [0, 1].map(|eight| self.f32_pair(eight, lane));
            for pair in 0..N / 2 {
                let values = shared::load_words::<2>(places[pair / 2 % 2] + 512 * (pair / 4 * 2 + pair % 2) as u32);
                (0..2).for_each(|i| {
                    scores[2 * pair + i] = math::fma(scores[2 * pair + i], factor, f32::from_bits(values[i]))
                });
            }
        } else if args.score_mod.bias.size == 2 {
            let place = staged::matrix_row(tile, 0, lane);
            for step in 0..N / 8 {
                let values: [f32; 8] = math::unpack_all(&mma::load_matrices(place.at(0, 16 * step as u32)));
                (0..8).for_each(|i| scores[8 * step + i] = math::fma(scores[8 * step + i], factor, values[i]));
            }
        } else {
            // A lane's two bytes of each eight are one half of a word.
            let (place, shift) = (tile.place(lane / 4, lane & 2), lane % 2 * 16);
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
}
