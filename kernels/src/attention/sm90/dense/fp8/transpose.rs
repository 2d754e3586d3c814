//! Turns a block of V from a row for each key into a row for each channel.
//!
//! `ldmatrix` transposes pairs of bytes. So of 16 keys, a lane gets two channels of the keys `2 q`, `2 q + 1`, `2 q + 8`
//! and `2 q + 9`, where `q` is its place in its quad. Those are just the keys whose scores it holds. Stored side by side,
//! they meet their probabilities as these lie in the registers, and P needs no shuffle.

use core::array::from_fn;

use crate::attention::sm90::dense::config::{KEYS, TILING, ValueTile};
use crate::pipeline::tile::{Place, Shared, Tile};
use crate::ptx::{math, mma, shared, warp};

/// The warps that share a block's keys.
pub const WARPS: u32 = 2;

/// V as it is stored, two channels to a column.
pub type StoredValues = Tile<KEYS, { TILING.columns_of(TILING.v_dim) }>;

/// The loads in flight. Each takes 16 channels of 32 keys. Three sub-tiles leave registers for only two.
const LOADS: usize = if TILING.subtiles > 2 { 2 } else { 4 };

/// One warp's places in any pair of stages.
#[derive(Clone, Copy)]
pub struct Transposer {
    from: Place<KEYS>,
    to: Place<{ TILING.v_dim }>,
    /// Picks one of a lane's two channels. Half of the lanes take the odd one first, which spreads a store over all banks.
    selector: u32,
}

impl Transposer {
    pub fn new(index: u32) -> Self {
        let (lane, first_key) = (warp::lane_afresh(), index * (KEYS / WARPS));
        let (matrix, row) = (lane / 8, lane % 8);
        Self {
            from: StoredValues::at(0).place(first_key + lane, 0).afresh(),
            to: ValueTile::at(0)
                .place(2 * row + ((row / 4) ^ (matrix % 2)), (first_key + matrix / 2 * 16) / 2)
                .afresh(),
            selector: 0x6420 + lane / 16 * 0x1111,
        }
    }

    pub fn run(self, stored: StoredValues, transposed: ValueTile) {
        const ACROSS: u32 = KEYS / WARPS / 32;
        let (from, to) = (stored.same_place(self.from), transposed.same_place(self.to));
        let selectors = [self.selector, self.selector ^ 0x1111];
        let origins: [_; LOADS] = from_fn(|i| (i as u32 % ACROSS * 32, i as u32 / ACROSS * 16));
        let mut first = 0;
        // The vote keeps the assembler from unrolling the loop, for which it lacks the registers.
        while warp::any(first < TILING.v_dim) {
            let (from, to) = (from.moved(0, first / 2), to.moved(first, 0));
            let loaded = origins.map(|(key, channel)| mma::load_matrices_transposed(from.at(key, channel / 2)));
            for i in 0..LOADS {
                let ((key, channel), halves) = (origins[i], loaded[i].as_chunks().0);
                let words = from_fn(|word| math::permute_bytes(halves[word / 2], selectors[word % 2]));
                shared::store_matrices(to.at(channel, key / 2), words);
            }
            first += 16 * LOADS as u32 / ACROSS;
        }
    }
}
