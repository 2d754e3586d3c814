//! The one shared-memory layout of every tile, and the matrix descriptors that read it.
//!
//! A tile is a sequence of *slabs*, each 64 columns (128 bytes) wide and as tall as the tile. Within a row, 16-byte
//! chunks are permuted by the row's number (the 128-byte swizzle). A TMA box of 64 columns writes this layout, and
//! tensor cores read it in either orientation, so V needs no transpose and one buffer can be both K and V.

/// Columns in a slab.
pub const SLAB_COLUMNS: u32 = 64;
/// Bytes in one row of a slab.
pub const ROW_BYTES: u32 = 128;
/// The swizzle repeats every 8 rows, and a tile starts on such a boundary.
pub const TILE_ALIGNMENT: u32 = 8 * ROW_BYTES;

/// The size of a tile of 16-bit elements. Its last slab need not be full.
pub const fn tile_bytes(rows: u32, columns: u32) -> u32 {
    rows * columns.div_ceil(SLAB_COLUMNS) * ROW_BYTES
}

/// Where element (`row`, `column`) lies in a tile of `rows` rows.
pub const fn offset(rows: u32, row: u32, column: u32) -> u32 {
    let (slab, within) = (column / SLAB_COLUMNS, column % SLAB_COLUMNS);
    (slab * rows + row) * ROW_BYTES + ((within * 2) ^ (row % 8 * 16))
}

/// Says to `wgmma` where an operand lies in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    /// The start address and the stride between slabs, both in units of 16 bytes.
    pub low: u32,
}

impl Descriptor {
    /// The stride between groups of 8 rows, and the 128-byte swizzle.
    pub const HIGH: u32 = (TILE_ALIGNMENT / 16) | 1 << 30;

    /// An operand whose columns are contracted: Q and K in `Q K^T`, P in `P V`.
    pub const fn k_major(address: u32) -> Self {
        Self::new(address, 16)
    }

    /// An operand of `rows` rows, which are contracted: V in `P V`.
    pub const fn mn_major(address: u32, rows: u32) -> Self {
        Self::new(address, rows * ROW_BYTES)
    }

    /// In a cluster the upper bits of a shared address name the CTA, and must be left out.
    const fn new(address: u32, slab_stride: u32) -> Self {
        Self { low: ((address & 0x3_FFFF) / 16) | (slab_stride / 16) << 16 }
    }

    /// The same operand from `bytes` further on.
    pub const fn advance(self, bytes: u32) -> Self {
        Self { low: self.low + bytes / 16 }
    }

    /// All 64 bits.
    pub const fn bits(self) -> u64 {
        (Self::HIGH as u64) << 32 | self.low as u64
    }
}
