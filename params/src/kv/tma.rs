//! The tensor maps through which TMA reads Q, K and V and writes the output.

/// A TMA descriptor, encoded by the driver. The build raises its parameter's alignment to the 64 that TMA needs.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug)]
pub struct TensorMap(pub [u8; 128]);

/// K or V as `[channel, token, head, outer]`, with boxes of one slab by three heights.
///
/// Whole blocks move in runs. A block of V that holds rows which nobody sees is put together from smaller boxes
/// instead, those rows being fetched from out of range, so that they arrive as zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct KeyMaps {
    /// [`run_rows`] rows.
    pub run: TensorMap,
    /// [`piece_rows`] rows.
    pub piece: TensorMap,
    /// One row.
    pub row: TensorMap,
}

/// The most rows of a block of `keys` that are sure to lie in one page. `page_size` is 0 for keys that are not paged.
pub fn run_rows(keys: u32, page_size: u32) -> u32 {
    let (mut a, mut b) = (keys, page_size);
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

/// The height of the boxes that make up a block with unseen rows.
pub fn piece_rows(run_rows: u32) -> u32 {
    1 << run_rows.trailing_zeros().min(3)
}

/// The first argument of an attention kernel that uses TMA; [`Args`](crate::attention::Args) is the second.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Maps {
    /// `[channel, head, token, outer]`, with a box of one slab of one sub-tile.
    pub q: TensorMap,
    /// Like `q`. Not used for an unnormalised output.
    pub out: TensorMap,
    /// The keys.
    pub k: KeyMaps,
    /// The values, or else [`Rope::k`](super::Rope::k).
    pub v: KeyMaps,
    /// [`Rope::q`](super::Rope::q), like `q`.
    pub q_rope: TensorMap,
}
