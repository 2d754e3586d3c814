//! Rows whose channels are contiguous. Each of `WARPS` warps takes an equal run of a tile's rows.

use fmha_params::layout::SLAB_COLUMNS;

use crate::fp8;
use crate::ptx::{copy, shared, warp};
use crate::tile::Tile;

/// How a warp's lanes cover a few rows of one slab with 16 bytes each, for elements of `BYTES` bytes.
struct Pass<const BYTES: u32>;

impl<const BYTES: u32> Pass<BYTES> {
    const LANES_IN_ROW: u32 = SLAB_COLUMNS * BYTES / 16;
    const ROWS: u32 = 32 / Self::LANES_IN_ROW;

    /// Each warp's share of `rows`. It is at least one pass, so the last warps may have none.
    fn share(rows: u32, warps: u32) -> u32 {
        (rows / warps).max(Self::ROWS)
    }

    /// This lane's row and first column.
    fn cell() -> (u32, u32) {
        let lane = warp::lane_afresh();
        (lane / Self::LANES_IN_ROW, lane % Self::LANES_IN_ROW * (16 / BYTES))
    }
}

/// Starts this warp's copies of rows with `channels` elements of `BYTES` bytes. The rest of the tile becomes zeros.
///
/// `address` says where a row lies in a tensor of the call, or gives 0 for a row of zeros. Each lane asks for one row,
/// so a page table is read once and with one latency.
pub fn start<const WARPS: u32, const BYTES: u32, const ROWS: u32, const DIM: u32>(
    tile: Tile<ROWS, DIM>,
    warp: u32,
    channels: u32,
    address: impl Fn(u32) -> u64,
) {
    // Not in a `const` block, which would also refuse the kernels that never come here.
    assert!(ROWS.is_multiple_of(WARPS) && (ROWS / WARPS).is_power_of_two());
    let share = Pass::<BYTES>::share(ROWS, WARPS);
    if share * WARPS > ROWS && warp * share >= ROWS {
        return;
    }
    let count = share.min(32);
    for index in 0..share / count {
        let first = warp * share + index * count;
        let own = address(first + warp::lane() % count);
        start_passes::<BYTES, _, _>(tile, first, count, channels, |row, down| {
            let [low, high] = [own as u32, (own >> 32) as u32].map(|half| warp::from_lane(half, row + down));
            (u64::from(high) << 32 | u64::from(low), low | high != 0)
        });
    }
}

/// Like [`start`], for 16-bit rows that lie `stride` apart from `first`, the address of this warp's first, or 0.
pub fn start_evenly<const WARPS: u32, const ROWS: u32, const DIM: u32>(
    tile: Tile<ROWS, DIM>,
    warp: u32,
    channels: u32,
    first: u64,
    stride: u64,
) {
    const { assert!((ROWS / WARPS).is_multiple_of(Pass::<2>::ROWS)) };
    start_passes::<2, _, _>(tile, warp * (ROWS / WARPS), ROWS / WARPS, channels, |row, down| {
        (first + u64::from(row) * stride + u64::from(down) * stride, first != 0)
    });
}

/// Copies `count` rows from `first` on. Given a row of the first pass and a distance from it, `source` says where that
/// row lies and whether it exists.
fn start_passes<const BYTES: u32, const ROWS: u32, const DIM: u32>(
    tile: Tile<ROWS, DIM>,
    first: u32,
    count: u32,
    channels: u32,
    source: impl Fn(u32, u32) -> (u64, bool),
) {
    let (row, column) = Pass::<BYTES>::cell();
    let place = tile.place(first + row, column);
    for pass in 0..count / Pass::<BYTES>::ROWS {
        let down = pass * Pass::<BYTES>::ROWS;
        let (address, exists) = source(row, down);
        for slab in 0..Tile::<ROWS, DIM>::SLABS {
            let right = slab * SLAB_COLUMNS;
            let from = address + u64::from(column * BYTES) + u64::from(right * BYTES);
            // SAFETY: a row that exists is a tensor's, aligned to 16 bytes and a multiple of them long.
            unsafe { copy::start_or_zero(exists & (column + right < channels), place.at(down, right), from) }
        }
    }
}

/// Widens the e4m3 rows that [`start`] has brought. A lane's 16 bytes lie in the first half of the 32 that they become.
pub fn widen<const WARPS: u32, const ROWS: u32, const DIM: u32>(tile: Tile<ROWS, DIM>, warp: u32) {
    /// Loads that are in flight together: the assembler will not lift one above a store.
    const BATCH: usize = 2;
    let share = Pass::<1>::share(ROWS, WARPS);
    if share * WARPS > ROWS && warp * share >= ROWS {
        return;
    }
    let ((row, column), slabs) = (Pass::<1>::cell(), Tile::<ROWS, DIM>::SLABS);
    let place = tile.place(warp * share + row, column);
    let half =
        |chunk: u32, half: u32| place.at(chunk / slabs * Pass::<1>::ROWS, chunk % slabs * SLAB_COLUMNS + 8 * half);
    let chunks = share / Pass::<1>::ROWS * slabs;
    let mut loaded = [[0; 4]; BATCH];
    for step in 0..chunks + BATCH as u32 {
        let codes = loaded[step as usize % BATCH];
        if step < chunks {
            loaded[step as usize % BATCH] = shared::load_words(half(step, 0));
        }
        if let Some(chunk) = step.checked_sub(BATCH as u32) {
            let [[a, b], [c, d], [e, f], [g, h]] = codes.map(fp8::widen);
            shared::store_words_if(true, half(chunk, 0), [a, b, c, d]);
            shared::store_words_if(true, half(chunk, 1), [e, f, g, h]);
        }
    }
}
