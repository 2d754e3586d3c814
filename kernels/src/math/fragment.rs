//! Which thread holds which element of a matrix of scores or outputs.

use crate::ptx::warp;

/// A way of dealing a matrix to threads, in which each holds a part of `ROWS` rows.
pub trait Fragment<const ROWS: usize> {
    /// Which of the thread's rows register `i` belongs to.
    fn row(i: usize) -> usize;

    /// How many of the thread's registers in that row come before register `i`.
    fn position(i: usize) -> u32;

    /// How many of the thread's registers in a row hold columns below `column`.
    fn held_below(column: u32) -> u32;

    /// The column of register 0. Only dense KV needs it.
    fn first_column() -> u32 {
        unreachable!()
    }

    /// How far right of that register `i` lies. Likewise.
    fn offset(_i: usize) -> u32 {
        unreachable!()
    }

    /// Multiplies each row of `registers` by its factor.
    fn scale<const N: usize>(registers: &mut [f32; N], factors: [f32; ROWS]) {
        for i in 0..N {
            registers[i] *= factors[Self::row(i)];
        }
    }
}

/// A fragment whose threads can fold a row together.
pub trait RowFold<const ROWS: usize>: Fragment<ROWS> {
    /// Folds `value` over the lanes that share a row.
    fn across_row(value: f32, fold: impl Fn(f32, f32) -> f32) -> f32;

    /// Whether `condition` holds in this warp, or in another that shares its rows.
    fn any(condition: bool) -> bool {
        warp::any(condition)
    }
}

/// `ROWS` groups of 8 rows, as in the accumulators of `mma.sync` and `wgmma`. Lane `l` holds row `l / 4` of each, and in
/// each group of 8 columns the two from `2 * (l % 4)` on.
#[derive(Clone, Copy)]
pub struct Quads<const ROWS: usize>;

/// One such accumulator, in which a warp has 16 rows.
pub type Quad = Quads<2>;

impl<const ROWS: usize> Quads<ROWS> {
    /// The thread's rows among its warp's.
    pub fn rows() -> [u32; ROWS] {
        core::array::from_fn(|row| warp::lane() / 4 + 8 * row as u32)
    }
}

impl<const ROWS: usize> Fragment<ROWS> for Quads<ROWS> {
    fn row(i: usize) -> usize {
        i / 2 % ROWS
    }

    fn position(i: usize) -> u32 {
        (i / (2 * ROWS) * 2 + i % 2) as u32
    }

    fn held_below(column: u32) -> u32 {
        column / 8 * 2 + (column % 8).saturating_sub(warp::lane() % 4 * 2).min(2)
    }

    fn first_column() -> u32 {
        warp::lane_afresh() % 4 * 2
    }

    fn offset(i: usize) -> u32 {
        (i / (2 * ROWS) * 8 + i % 2) as u32
    }
}

impl<const ROWS: usize> RowFold<ROWS> for Quads<ROWS> {
    fn across_row(value: f32, fold: impl Fn(f32, f32) -> f32) -> f32 {
        warp::reduce::<4>(value, fold)
    }
}

/// Scores or outputs of a product with swapped operands: strips of 16 keys or channels, each one such accumulator whose
/// columns are the query rows. A thread holds `HELD` of those, which is a quarter, and two values of each in a strip.
pub struct Swapped<const HELD: usize>;

impl<const HELD: usize> Swapped<HELD> {
    /// The query row that is number `held` among this thread's.
    pub fn held_row(held: usize) -> u32 {
        (held / 2 * 8 + held % 2) as u32 + warp::lane() % 4 * 2
    }

    /// Where a strip has that row: in the thread's upper row of the product, and in its lower one, which is 8 further on.
    pub fn registers_of(held: usize) -> [usize; 2] {
        [0, 2].map(|side| held / 2 * 4 + held % 2 + side)
    }
}

impl<const HELD: usize> Fragment<HELD> for Swapped<HELD> {
    fn row(i: usize) -> usize {
        i % (2 * HELD) / 4 * 2 + i % 2
    }

    fn position(i: usize) -> u32 {
        (i / (2 * HELD) * 2 + i / 2 % 2) as u32
    }

    fn held_below(column: u32) -> u32 {
        (column + 7 - warp::lane() / 4) / 8
    }
}
