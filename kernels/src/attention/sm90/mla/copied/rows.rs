//! The rows of a block, from their pool or cache to a stage.

use fmha_params::attention::sm90::mla::KEYS;
use fmha_params::kv::Place;
use fmha_params::pipeline::layout::{ROW_BYTES, SLAB_COLUMNS};

use crate::attention::sm90::mla::config::QK_DIM;
use crate::pipeline::tile::Tile;
use crate::ptx::tma::Reuse;
use crate::ptx::{copy, warp};

pub const SLAB_BYTES: u32 = KEYS * ROW_BYTES;

/// The two rows that `lane` looks up. Neighbouring lanes' rows are swizzled alike, so that their copies' addresses
/// differ by constants.
pub fn rows_of(lane: u32) -> [u32; 2] {
    [0, 32].map(|first| first + lane % 4 * 8 + lane / 4)
}

/// Where the rows lie, in the order of [`rows_of`].
#[derive(Clone, Copy)]
pub struct Rows {
    pub places: [Place; 2],
    /// One bit for each lane whose row exists.
    pub present: [u32; 2],
    reuse: Reuse,
}

impl Rows {
    pub fn new(places: [Place; 2], reuse: Reuse) -> Self {
        Self { places, present: places.map(|place| warp::ballot(place.exists)), reuse }
    }

    /// The same rows, of which the assembler has computed nothing ahead.
    pub fn afresh(&self) -> Self {
        Self { present: self.places.map(|place| warp::ballot(place.exists)), ..*self }
    }

    /// Visits all rows, each group of `LANES` lanes those that its own lanes looked up. `copy` gets the group's quad
    /// that did, the row's offset in a slab from that quad's first row, and its channels.
    pub fn for_each<const LANES: u32>(&self, copy: impl Fn(usize, u32, Source)) {
        for i in 0..2 {
            let present = self.present[i] >> (warp::lane() / LANES * LANES);
            for index in 0..LANES {
                let address = warp::address_from_neighbour::<LANES>(self.places[i].channels, index);
                let source = Source { address, exists: present >> index & 1 != 0, reuse: self.reuse };
                copy(index as usize / 4, rows_of(index % 4)[i] * ROW_BYTES, source);
            }
        }
    }

    /// Copies 16-bit channels, from `first` on, to `tile` and then, if it `goes_on`, to `rotary`. Those from `end` on
    /// become zeros. Eight lanes copy a slab's width of a row, which is a whole line of the cache.
    pub fn copy_plain<const WIDTH: u32>(
        &self,
        tile: Tile<KEYS, WIDTH>,
        (goes_on, rotary): (bool, Tile<KEYS, 64>),
        [first, end]: [u32; 2],
    ) {
        let (chunk, row, slabs) = (warp::lane() % 8, warp::lane() / 8 * 2, WIDTH / SLAB_COLUMNS);
        // Where it can see these sums, the assembler makes an illegal instruction of the copy.
        let hidden = |address| warp::from_lane(address, warp::lane());
        let firsts = [row, row + 1].map(|row| tile.element(row, 8 * chunk));
        let firsts = if cfg!(converted) { firsts.map(hidden) } else { firsts };
        let rotary = [row, row + 1].map(|row| if QK_DIM > 512 { hidden(rotary.element(row, 8 * chunk)) } else { 0 });
        self.for_each::<8>(|quad, offset, source| {
            let source = source.after(2 * first + 16 * chunk);
            let source = |slab| source.after(slab * ROW_BYTES).only_if(is_stored(first + 8 * chunk, slab, end));
            (0..slabs).for_each(|slab| source(slab).copy_to(firsts[quad] + offset + slab * SLAB_BYTES));
            if QK_DIM > 512 && goes_on {
                source(slabs).copy_to(rotary[quad] + offset);
            }
        });
    }
}

/// Whether the channel so many slabs after `column` comes before `end`. Sparse rows always fill the stage.
pub fn is_stored(column: u32, slabs: u32, end: u32) -> bool {
    cfg!(family = "sm90_mla_sparse") || column + slabs * SLAB_COLUMNS < end
}

/// A place in a row.
#[derive(Clone, Copy)]
pub struct Source {
    address: u64,
    exists: bool,
    reuse: Reuse,
}

impl Source {
    /// The place `bytes` further on, which must still be in the row if it is to be read.
    pub fn after(self, bytes: u32) -> Self {
        Self { address: self.address + u64::from(bytes), ..self }
    }

    /// The same place, which reads as zeros unless it `is_stored`.
    pub fn only_if(self, is_stored: bool) -> Self {
        Self { exists: self.exists & is_stored, ..self }
    }

    /// Starts a copy of 16 bytes, or of zeros if the row does not exist.
    pub fn copy_to(self, to: u32) {
        self.copy_if(true, to);
    }

    /// The same in the lanes that are `active`.
    pub fn copy_if(self, active: bool, to: u32) {
        // SAFETY: a row that exists lies in its pool.
        unsafe { copy::with_reuse(active, self.exists, to, self.address, self.reuse) }
    }
}
