//! The copiers of the kernels whose Q passes through the stages of K.
//!
//! Each warpgroup copies 256 channels of 64 rows at a time. In one CTA the two share every stage. In a pair a stage holds
//! only its CTA's 256 channels, and they take the stages in turn. Rows go by `cp.async`, so that all free stages are on
//! their way.
//!
//! In a pair, the last 64 of 576 channels have a fifth slab. Both halves of the lanes hold all of Q's, and each CTA half
//! of K's beside zeros, since one descriptor serves both.

use core::array::from_fn;

use fmha_params::attention::Args;
use fmha_params::pipeline::Work;
use fmha_params::pipeline::layout::{ROW_BYTES, SLAB_COLUMNS};
use fmha_params::tensor::Rows;

use super::config::{CTAS, HAS_FIFTH_SLAB, KeyTile, SHARED, TILING, own_row, rank};
use super::pipelines::Pipelines;
use crate::kv::rope;
use crate::pipeline::ring::Producer;
use crate::pipeline::tile::Tile;
use crate::ptx::barrier::Barrier;
use crate::ptx::{copy, warp};

/// Each thread that writes a stage arrives for itself.
pub const WRITERS: u32 = 2 * 128 / CTAS;

pub const SLABS: usize = 4;
pub const CHANNELS: u32 = SLABS as u32 * SLAB_COLUMNS;
/// Eight lanes share this many neighbouring rows, and take a slab's width of one at a time.
pub const ROWS: usize = 4;

/// A warpgroup's part of a stage.
pub type Half = Tile<{ SHARED.key_stage[0] }, CHANNELS>;

/// A warpgroup's way through the stages.
pub struct Turns {
    stages: Producer<KeyTile>,
    /// The first slab of its part of each.
    slab: u32,
    /// Which of the next `CTAS` stages is its own.
    pub turn: u32,
}

impl Turns {
    /// Waits for its next stage to be empty.
    pub fn acquire(&mut self) -> (Half, Barrier) {
        let (stage, full) = self.stages.acquire();
        (1..CTAS).for_each(|_| self.stages.skip());
        (stage.slabs(self.slab), full)
    }
}

/// A lane's place in the work.
#[derive(Clone, Copy)]
pub struct Copier {
    /// Which of the channels it copies of a key.
    pub half: u32,
    /// The first of its [`ROWS`].
    first_row: u32,
}

impl Copier {
    /// For a lane of one of the eight copying warps.
    pub fn new(pipelines: Pipelines, copier: u32) -> (Self, Turns) {
        let (half, turn) = if CTAS == 1 { (copier / 4, 0) } else { (rank(), copier / 4) };
        let mut stages = pipelines.rings.keys.producer();
        if turn != 0 {
            stages.skip();
        }
        let first_row = (copier % 4 * 4 + warp::lane() / 8) * ROWS as u32;
        (Self { half, first_row }, Turns { stages, slab: if CTAS == 1 { SLABS as u32 * half } else { 0 }, turn })
    }

    /// The row whose address this lane finds for the others.
    pub fn looked_up_row(self) -> u32 {
        self.first_row + warp::lane() % ROWS as u32
    }

    /// Whether each of its rows exists, and its address, given those of the looked-up row.
    pub fn rows(exists: bool, address: u64) -> [(bool, u64); ROWS] {
        let present = warp::ballot(exists) >> (warp::lane() / 8 * 8);
        from_fn(|row| (present >> row & 1 != 0, warp::address_from_neighbour::<8>(address, row as u32)))
    }

    /// Where its 8 channels of a row and slab go.
    pub fn target(self, tile: Half, row: usize, slab: usize) -> u32 {
        tile.place(self.first_row, warp::lane() % 8 * 8).at(row as u32, slab as u32 * SLAB_COLUMNS)
    }

    /// Copies the warpgroup's part of this CTA's Q, in the order of slabs that the copy to tensor memory wants.
    pub fn copy_queries(self, args: &Args, work: &Work, turns: &mut Turns) {
        let row = own_row(&args.schedule, 0, self.looked_up_row());
        let address =
            |tensor: Rows| tensor.at(work.q_outer, work.token + row.token.min(work.tokens - 1), work.head + row.head);
        let (first, slabs) = if CTAS == 1 { (4 * self.half, [0, 1, 2, 3]) } else { (2 * turns.turn, [0, 4, 1, 5]) };
        let (rows, (tile, full)) = (Self::rows(row.token < work.tokens, address(args.q)), turns.acquire());
        // One CTA's first slab has a buffer of its own.
        self.copy(rows, first, slabs, CTAS > 1 || self.half != 0, tile);
        if HAS_FIFTH_SLAB && turns.turn == 0 {
            self.copy_fifth_slab(args, Self::rotary(rows, args.rope.q, address(args.rope.q)), true, tile);
        }
        copy::arrive_when_done(full);
    }

    /// Copies a block of 16-bit keys, of which the looked-up one lies at `address` if it `exists`. If its rotary channels lie
    /// apart, they are at `rope`.
    pub fn copy_keys(self, args: &Args, exists: bool, address: u64, rope: u64, turns: &mut Turns) {
        let (rows, (tile, full)) = (Self::rows(exists, address), turns.acquire());
        self.copy(rows, SLABS as u32 * self.half, [0, 1, 2, 3], true, tile);
        if HAS_FIFTH_SLAB {
            self.copy_fifth_slab(args, Self::rotary(rows, args.rope.k, rope), warp::lane() % 8 / 4 == self.half, tile);
        }
        copy::arrive_when_done(full);
    }

    /// Starts to copy these `slabs` of the `rows`, counted from the `first`.
    fn copy(self, rows: [(bool, u64); ROWS], first: u32, slabs: [u32; SLABS], takes_first: bool, tile: Half) {
        for row in 0..ROWS {
            for slab in 0..SLABS {
                let (exists, from) = rows[row];
                let from =
                    from + u64::from(first * ROW_BYTES + warp::lane() % 8 * 16) + u64::from(slabs[slab] * ROW_BYTES);
                // SAFETY: a row that exists has at least 512 channels, and lies in its tensor.
                unsafe { copy::exactly::<16>(takes_first || slab != 0, exists, self.target(tile, row, slab), from) };
            }
        }
    }

    /// The rotary channels of the `rows`. If there is a `tensor` of them, the looked-up row's are at `address`.
    fn rotary(rows: [(bool, u64); ROWS], tensor: Rows, address: u64) -> [(bool, u64); ROWS] {
        if rope::is_apart(tensor) {
            from_fn(|row| (rows[row].0, warp::address_from_neighbour::<8>(address, row as u32)))
        } else {
            rows.map(|(exists, address)| (exists, address + u64::from(2 * TILING.v_dim)))
        }
    }

    /// The lanes that do not `take` their channels write zeros.
    fn copy_fifth_slab(self, args: &Args, rows: [(bool, u64); ROWS], take: bool, tile: Half) {
        for row in 0..ROWS {
            let (exists, from) = (rows[row].0 & take, rows[row].1 + u64::from(warp::lane() % 8 * 16));
            // SAFETY: a row that exists lies in its tensor, and if it has more than 512 channels it has 576.
            unsafe { copy::exactly::<16>(args.k.dim > TILING.v_dim, exists, self.target(tile, row, SLABS), from) };
        }
    }
}
