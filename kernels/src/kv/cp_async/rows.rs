//! Rows whose channels are contiguous. Each of `WARPS` warps takes an equal run of a tile's rows.

use fmha_params::Span;
use fmha_params::kv::Rope;
use fmha_params::pipeline::layout::{self, ROW_BYTES};
use fmha_params::tensor::Rows;

use crate::kv::rope;
use crate::math::fp8;
use crate::pipeline::tile::{Place, Tile};
use crate::ptx::{copy, shared, warp};

/// How a warp's lanes cover some columns of a few rows with 16 bytes each, for elements of `BYTES` bytes.
///
/// Bytes that are neighbours in global memory stay neighbours in the slab that they are copied to, as a copy that
/// parts them is several times slower. So e4m3 rows wait in the first of the two slabs that they will fill.
struct Pass<const BYTES: u32, const DIM: u32>;

impl<const BYTES: u32, const DIM: u32> Pass<BYTES, DIM> {
    const LANES_IN_ROW: u32 = if (DIM * BYTES).is_multiple_of(ROW_BYTES) { 8 } else { 4 };
    const ROWS: u32 = 32 / Self::LANES_IN_ROW;
    const COLUMNS: u32 = Self::LANES_IN_ROW * 16 / BYTES;

    /// Each warp's share of `rows`. It is at least one pass, so the last warps may have none.
    fn share(rows: u32, warps: u32) -> u32 {
        (rows / warps).max(Self::ROWS)
    }

    /// This lane's row, and the number of its 16 bytes there.
    fn cell() -> (u32, u32) {
        let lane = warp::lane_afresh();
        (lane / Self::LANES_IN_ROW, lane % Self::LANES_IN_ROW)
    }

    /// The column that those bytes are copied to. Short rows take either half by turns, and so all banks.
    fn landing(row: u32, chunk: u32) -> u32 {
        (row * Self::LANES_IN_ROW + chunk) % 8 * 8
    }
}

/// Starts this warp's copies of rows with `channels` elements of `BYTES` bytes. The rest of the tile becomes zeros.
///
/// `address` says where a row lies in `tensor` or in that of its `rope`, or gives 0 for a row of zeros. Each lane asks
/// for one row, so a page table is read once and with one latency.
pub fn start<const WARPS: u32, const BYTES: u32, const ROWS: u32, const DIM: u32>(
    tile: Tile<ROWS, DIM>,
    warp: u32,
    channels: u32,
    [tensor, rope]: [Rows; 2],
    address: impl Fn(Rows, u32) -> u64,
) {
    let start = |columns, channels, from| {
        start_columns::<WARPS, BYTES, _, _>(tile, warp, columns, channels, |row| address(from, row))
    };
    if DIM > Rope::FIRST && rope::is_apart(rope) {
        start(Span::new(0, Rope::FIRST), Rope::FIRST, tensor);
        start(Span::new(Rope::FIRST, DIM), Rope::CHANNELS, rope);
    } else {
        start(Span::new(0, DIM), channels, tensor);
    }
}

/// Fills those `columns` of the tile from one tensor.
fn start_columns<const WARPS: u32, const BYTES: u32, const ROWS: u32, const DIM: u32>(
    tile: Tile<ROWS, DIM>,
    warp: u32,
    columns: Span,
    channels: u32,
    address: impl Fn(u32) -> u64,
) {
    // Not in a `const` block, which would also refuse the kernels that never come here.
    assert!(ROWS.is_multiple_of(WARPS) && (ROWS / WARPS).is_power_of_two());
    let share = Pass::<BYTES, DIM>::share(ROWS, WARPS);
    if share * WARPS > ROWS && warp * share >= ROWS {
        return;
    }
    let count = share.min(32);
    for index in 0..share / count {
        let first = warp * share + index * count;
        let own = address(first + warp::lane() % count);
        start_passes::<BYTES, _, _>(tile, first, count, columns, channels, |row, down| {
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
    const { assert!((ROWS / WARPS).is_multiple_of(Pass::<2, DIM>::ROWS)) };
    start_passes::<2, _, _>(tile, warp * (ROWS / WARPS), ROWS / WARPS, Span::new(0, DIM), channels, |row, down| {
        (first + u64::from(row) * stride + u64::from(down) * stride, first != 0)
    });
}

/// Copies `count` rows from `first` on. Given a row of the first pass and a distance from it, `source` says where that
/// row lies and whether it exists.
fn start_passes<const BYTES: u32, const ROWS: u32, const DIM: u32>(
    tile: Tile<ROWS, DIM>,
    first: u32,
    count: u32,
    columns: Span,
    channels: u32,
    source: impl Fn(u32, u32) -> (u64, bool),
) {
    let (row, chunk) = Pass::<BYTES, DIM>::cell();
    let (place, column) = (tile.place(first + row, Pass::<BYTES, DIM>::landing(row, chunk)), chunk * (16 / BYTES));
    for pass in 0..count / Pass::<BYTES, DIM>::ROWS {
        let down = pass * Pass::<BYTES, DIM>::ROWS;
        let (address, exists) = source(row, down);
        for step in 0..columns.len() / Pass::<BYTES, DIM>::COLUMNS {
            let right = step * Pass::<BYTES, DIM>::COLUMNS;
            let from = address + u64::from(column * BYTES) + u64::from(right * BYTES);
            // SAFETY: a row that exists is a tensor's, aligned to 16 bytes and a multiple of them long.
            unsafe {
                copy::start_or_zero(exists & (column + right < channels), place.at(down, columns.start + right), from)
            }
        }
    }
}

/// Dequantises the e4m3 rows that [`start`] has brought, or else TMA, a pass's columns of 8 rows at a time.
pub fn dequantise<const WARPS: u32, const ROWS: u32, const DIM: u32>(tile: Tile<ROWS, DIM>, warp: u32, by_tma: bool) {
    let share = Pass::<1, DIM>::share(ROWS, WARPS);
    if share * WARPS > ROWS && warp * share >= ROWS {
        return;
    }
    let (row, chunk) = Pass::<1, DIM>::cell();
    // With the second slab's lanes on the neighbouring row, no two of eight lanes store to the same banks.
    let row = row ^ (chunk / 4);
    let landing = if by_tma { 8 * chunk } else { Pass::<1, DIM>::landing(row, chunk) };
    let [from, to] = [landing, 16 * chunk].map(|at| tile.place(warp * share + row, at));
    let (passes, steps) = (share.min(8) / Pass::<1, DIM>::ROWS, DIM / Pass::<1, DIM>::COLUMNS);
    let at = |place: Place<ROWS>, turn: u32, pass: u32, right: u32| {
        let offset = layout::offset(ROWS, turn / steps * 8, turn % steps * Pass::<1, DIM>::COLUMNS);
        place.at(pass * Pass::<1, DIM>::ROWS, right) + offset
    };
    let load =
        |turn| [0, 1].map(|pass| if pass < passes { shared::load_words(at(from, turn, pass, 0)) } else { [0; 4] });

    // The count is hidden so that the loop is not unrolled: K's and V's would crowd the instruction cache.
    let last = warp::uniform(share.div_ceil(8) * steps - 1);
    warp::sync();
    let (mut turn, mut codes) = (0, load(0));
    while turn <= last {
        let next = load((turn + 1).min(last));
        // Lanes store over what others have loaded.
        warp::sync();
        for pass in 0..passes {
            let [[a, b], [c, d], [e, f], [g, h]] = codes[pass as usize].map(fp8::dequantise);
            shared::store_words_if(true, at(to, turn, pass, 0), [a, b, c, d]);
            shared::store_words_if(true, at(to, turn, pass, 8), [e, f, g, h]);
        }
        (turn, codes) = (turn + 1, next);
    }
}
