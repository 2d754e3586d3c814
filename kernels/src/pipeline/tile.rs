//! A matrix of 16-bit elements in shared memory, in the layout of [`fmha_params::pipeline::layout`].

use fmha_params::pipeline::layout::{self, Descriptor, ROW_BYTES, SLAB_COLUMNS};

use crate::ptx::Register;

/// Something that has a place in shared memory.
pub trait Shared: Copy {
    /// Its size.
    const BYTES: u32;

    /// The one at `address`.
    fn at(address: u32) -> Self;

    /// Number `index` in an array of them at `base`.
    fn nth(base: u32, index: u32) -> Self {
        Self::at(base + index * Self::BYTES)
    }
}

/// `ROWS` by `COLUMNS` elements.
#[derive(Clone, Copy)]
pub struct Tile<const ROWS: u32, const COLUMNS: u32> {
    address: u32,
}

impl<const ROWS: u32, const COLUMNS: u32> Shared for Tile<ROWS, COLUMNS> {
    const BYTES: u32 = layout::tile_bytes(ROWS, COLUMNS);

    fn at(address: u32) -> Self {
        Self { address }
    }
}

impl<const ROWS: u32, const COLUMNS: u32> Tile<ROWS, COLUMNS> {
    /// How many slabs wide it is.
    pub const SLABS: u32 = COLUMNS.div_ceil(SLAB_COLUMNS);

    /// The same tile, unknown to the compiler, which would otherwise keep every address made from it in a register.
    pub fn afresh(mut self) -> Self {
        self.address.pin();
        self
    }

    /// The address of an element.
    pub fn element(self, row: u32, column: u32) -> u32 {
        self.address + layout::offset(ROWS, row, column)
    }

    /// An element from which the addresses of others are cheap to find.
    pub fn place(self, row: u32, column: u32) -> Place<ROWS> {
        Place(self.element(row, column))
    }

    /// The element that has `place` in a tile at address 0.
    pub fn same_place(self, place: Place<ROWS>) -> Place<ROWS> {
        Place(self.address + place.0)
    }

    /// Where a TMA box goes that starts at `row` of `slab`.
    pub fn slab_row(self, slab: u32, row: u32) -> u32 {
        self.address + (slab * ROWS + row) * ROW_BYTES
    }

    /// Its `WIDTH` columns from slab `first` on.
    pub fn slabs<const WIDTH: u32>(self, first: u32) -> Tile<ROWS, WIDTH> {
        Tile::at(self.slab_row(first, 0))
    }

    /// The operand of step `step`, of 16 columns each, in a product that contracts its columns.
    pub fn column_step(self, step: u32) -> Descriptor {
        Descriptor::k_major(self.address).advance(layout::offset(ROWS, 0, 16 * step))
    }

    /// The operand of step `step`, of 16 rows each, in a product that contracts its rows.
    pub fn row_step(self, step: u32) -> Descriptor {
        Descriptor::mn_major(self.address, ROWS).advance(16 * step * ROW_BYTES)
    }
}

/// An element of a tile of `ROWS` rows.
#[derive(Clone, Copy)]
pub struct Place<const ROWS: u32>(u32);

impl<const ROWS: u32> Place<ROWS> {
    /// The same place, unknown to the compiler, which would otherwise keep each of its terms in a register.
    pub fn afresh(mut self) -> Self {
        self.0.pin();
        self
    }

    /// The place of the element that [`at`](Self::at) finds.
    pub fn moved(self, down: u32, right: u32) -> Self {
        Self(self.at(down, right))
    }

    /// The address of the element `down` rows and `right` columns further on: at most one instruction, for constants.
    /// Neither sum may carry within a group of 8 rows or within a slab.
    pub fn at(self, down: u32, right: u32) -> u32 {
        let offset = layout::offset(ROWS, down, right);
        (self.0 ^ (offset % ROW_BYTES)) + offset / ROW_BYTES * ROW_BYTES
    }
}
