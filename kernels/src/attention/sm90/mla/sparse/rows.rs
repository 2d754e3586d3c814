//! The rows of a block, from their pool to a stage.

use fmha_params::attention::sm90::mla::KEYS;
use fmha_params::kv::Place;
use fmha_params::pipeline::layout::ROW_BYTES;

use crate::attention::sm90::mla::config::QK_DIM;
use crate::attention::sm90::mla::stage::{Side, Stage};
use crate::ptx::tma::Reuse;
use crate::ptx::{copy, warp};

pub const SLAB_BYTES: u32 = KEYS * ROW_BYTES;

/// The two rows that `lane` looks up. Neighbouring lanes' rows are swizzled alike, so that their copies' addresses
/// differ by constants.
pub fn rows_of(lane: u32) -> [u32; 2] {
    [0, 32].map(|first| first + lane % 4 * 8 + lane / 4)
}

/// Where the rows lie, in the order of [`rows_of`].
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

    /// Eight lanes copy a slab's width of a row, which is a whole line of the cache.
    pub fn copy_plain(&self, stage: Stage, side: Side) {
        let (chunk, row) = (warp::lane() % 8, warp::lane() / 8 * 2);
        let firsts = [row, row + 1].map(|row| stage.half(side).element(row, 8 * chunk));
        // Where it can see these sums, the assembler makes an illegal instruction of the copy.
        let rotary = [row, row + 1].map(|row| warp::from_lane(stage.rotary().element(row, 8 * chunk), warp::lane()));
        self.for_each::<8>(|quad, offset, source| {
            let source = source.after(ROW_BYTES * side.slabs().start + 16 * chunk);
            for slab in 0..4 {
                source.after(slab * ROW_BYTES).copy_to(firsts[quad] + offset + slab * SLAB_BYTES);
            }
            if QK_DIM > 512 && side == Side::RIGHT {
                source.after(4 * ROW_BYTES).copy_to(rotary[quad] + offset);
            }
        });
    }
}

/// A place in a row.
#[derive(Clone, Copy)]
pub struct Source {
    address: u64,
    exists: bool,
    reuse: Reuse,
}

impl Source {
    /// The place `bytes` further on, which must still be in the row.
    pub fn after(self, bytes: u32) -> Self {
        Self { address: self.address + u64::from(bytes), ..self }
    }

    /// Starts a copy of 16 bytes, or of zeros if the row does not exist.
    pub fn copy_to(self, to: u32) {
        // SAFETY: a row that exists lies in its pool.
        unsafe { copy::with_reuse(true, self.exists, to, self.address, self.reuse) }
    }
}
