//! Which softmax thread holds which score.

use fmha_params::attention::sm100::LANES;

use super::config::{FORM, LANE_KEYS, ROW_HALVES, ROWS, SHARED, lane};
use crate::math::fragment::{Fragment, RowFold};
use crate::ptx::cta::NamedBarrier;
use crate::ptx::{shared, warp};

/// A thread holds consecutive columns of one row. The halves of a folded row lie in warps `w` and `w + 2`.
pub struct Lane;

impl Lane {
    pub fn row_in_subtile() -> u32 {
        lane() % ROWS
    }

    /// The first of a block's keys that this thread holds.
    pub fn first_key() -> u32 {
        lane() / ROWS * LANE_KEYS
    }

    /// Where this warp meets the one with the other halves of its rows.
    pub fn halves() -> NamedBarrier<64> {
        ROW_HALVES.nth(lane() / 32 % 2)
    }
}

impl Fragment<1> for Lane {
    fn row(_: usize) -> usize {
        0
    }

    fn position(i: usize) -> u32 {
        i as u32
    }

    fn held_below(column: u32) -> u32 {
        column.saturating_sub(Self::first_key())
    }

    fn first_column() -> u32 {
        Self::first_key()
    }

    fn offset(i: usize) -> u32 {
        i as u32
    }
}

impl RowFold<1> for Lane {
    fn across_row(value: f32, fold: impl Fn(f32, f32) -> f32) -> f32 {
        if !FORM.folded {
            return value;
        }
        let slot = |lane: u32| shared::base() + SHARED.exchange + 4 * lane;
        shared::store_if(true, slot(lane()), value.to_bits());
        Self::halves().sync();
        let other = f32::from_bits(shared::load(slot(lane() ^ (LANES / 2))));
        Self::halves().sync();
        fold(value, other)
    }

    fn any(condition: bool) -> bool {
        if FORM.folded { Self::halves().any(condition) } else { warp::any(condition) }
    }
}
