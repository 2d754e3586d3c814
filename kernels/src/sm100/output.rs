//! A finished panel, from tensor memory to global memory.
//!
//! A warp reads its 32 lanes as two bands of 16 in the layout of [`Quad`], in which its stores fill whole sectors.

use core::array::from_fn;

use fmha_params::layout::SLAB_COLUMNS;

use super::issue::OUTPUT_WIDTH;
use super::task::Task;
use super::{CTAS, FORM, OUTPUT_COLUMNS, ROWS, SHARED, lane, stepped};
use crate::epilogue::{Row, Target, stage_quad, store_quad};
use crate::fragment::{Fragment, Quad};
use crate::ptx::cta::NamedBarrier;
use crate::ptx::tcgen05::{self, Cell};
use crate::ptx::tma::{self, Map};
use crate::ptx::{shared, warp};
use crate::schedule::SharedWork;
use crate::softmax::Totals;
use crate::source::tma::panel_box;
use crate::tile::{Shared, Tile};

/// Barriers 1 and 2 are the softmax's.
const WARPGROUP: NamedBarrier<128> = NamedBarrier(3);

/// Something for each of a thread's two rows in each band.
type ByRow<T> = [[T; 2]; 2];

/// A warp's part of a panel whose softmax has ended.
pub struct Finished<'a> {
    task: Task<'a>,
    work: SharedWork,
    panel: u32,
    output: Cell,
    targets: ByRow<Target>,
}

impl<'a> Finished<'a> {
    /// The lanes of this thread's rows.
    pub fn lanes() -> ByRow<u32> {
        [0, 1].map(|band| Quad::rows().map(|row| first_lane(band) + row))
    }

    /// Stores the statistics of the rows in [`lanes`](Self::lanes), which have these `totals`.
    pub fn new(task: Task<'a>, work: SharedWork, panel: u32, output: Cell, totals: ByRow<Totals>) -> Self {
        let leader = (lane() < ROWS) & warp::lane().is_multiple_of(4);
        let targets = from_fn(|band| {
            let rows = rows(task, panel, band);
            from_fn(|row| Target::of_work(task.args(), &work.read(), rows[row], totals[band][row], leader))
        });
        Self { task, work, panel, output, targets }
    }

    /// Stores their channels. TMA stores only whole panels, as the next rows may be another sequence's.
    pub fn store(self) {
        let is_whole = self.task.args().schedule.tokens_of_panel(self.panel).end <= self.work.read().tokens;
        match SHARED.staging {
            Some(staging) if warp::any(is_whole & !self.targets[0][0].is_f32) => self.store_by_tma(staging),
            _ => self.store_by_threads(),
        }
    }

    fn store_by_threads(&self) {
        for column in stepped(OUTPUT_COLUMNS, SLAB_COLUMNS) {
            for band in 0..2 {
                store_quad(&self.load(band, column), &self.targets[band], channel(column));
            }
        }
    }

    fn store_by_tma(&self, staging: u32) {
        let tile = Tile::<ROWS, { SHARED.staging_dim }>::at(shared::base() + staging);
        for first in stepped(OUTPUT_COLUMNS, SHARED.staging_dim) {
            tma::wait_for_stores();
            WARPGROUP.sync();
            for column in stepped(SHARED.staging_dim, SLAB_COLUMNS) {
                for band in 0..2 {
                    let slab = tile.slabs::<SLAB_COLUMNS>(column / SLAB_COLUMNS);
                    stage_quad(&self.load(band, first + column), slab, first_lane(band));
                }
            }
            shared::fence_for_async();
            WARPGROUP.sync();
            for slab in 0..SHARED.staging_dim / SLAB_COLUMNS {
                let to = panel_box(self.task.args(), &self.work.read(), self.panel, first / SLAB_COLUMNS + slab);
                Map::new(&self.task.maps.out).store_if(lane() == 0, to, tile.slab_row(slab, 0));
            }
            tma::commit_stores();
        }
    }

    /// 64 columns of one band, normalised.
    fn load(&self, band: usize, column: u32) -> [f32; 32] {
        let mut output = tcgen05::load_quads(self.output.down(16 * band as u32).right(column));
        Quad::scale(&mut output, self.targets[band].map(|target| target.factor));
        self.task.conclude(&mut output, self.work, rows(self.task, self.panel, band), channel(column));
        output
    }
}

fn rows(task: Task, panel: u32, band: usize) -> [Row; 2] {
    Finished::lanes()[band].map(|lane| Row::new(&task.args().schedule, panel, lane % ROWS))
}

/// The first lane of one of this warp's bands.
fn first_lane(band: usize) -> u32 {
    lane() / 32 * 32 + 16 * band as u32
}

/// The channel of the output that this warp's lanes hold in `column`.
fn channel(column: u32) -> u32 {
    const PART: u32 = FORM.columns(OUTPUT_WIDTH);
    let half = lane() / ROWS;
    // The halves of a folded product come from the two halves of its B, which in a pair lie in a CTA each.
    if FORM.folded && CTAS > 1 {
        half * OUTPUT_COLUMNS + column
    } else {
        column / PART * OUTPUT_WIDTH + half * PART + column % PART
    }
}
