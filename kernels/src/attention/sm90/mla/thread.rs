//! A thread's place in its warpgroup, and so in every matrix of 64 rows.

use crate::epilogue::staged;
use crate::pipeline::tile::{Place, Tile};
use crate::ptx::{cta, warp};

/// The thread's number in its warpgroup, kept in a register. The assembler would otherwise read it anew for each use,
/// which takes a hundred clocks beside the tensor cores.
#[derive(Clone, Copy)]
pub struct Thread(u32);

impl Thread {
    pub fn new() -> Self {
        Self(warp::from_lane(cta::thread() % 128, warp::lane()))
    }

    pub fn is_first(self) -> bool {
        self.0 == 0
    }

    /// Four threads share each pair of rows. This is their number among the warpgroup's 32.
    pub fn quad(self) -> u32 {
        self.0 / 4
    }

    /// Its number among those four.
    pub fn in_quad(self) -> u32 {
        self.0 % 4
    }

    /// Its two rows of an accumulator.
    pub fn rows(self) -> [u32; 2] {
        [0, 8].map(|down| self.0 / 32 * 16 + self.quad() % 8 + down)
    }

    /// The row that it names when its warp loads or stores the first 16 columns of `tile` as matrices.
    pub fn matrix_row<const COLUMNS: u32>(self, tile: Tile<64, COLUMNS>) -> Place<64> {
        staged::matrix_row(tile, self.0 / 32 * 16, self.0)
    }
}
