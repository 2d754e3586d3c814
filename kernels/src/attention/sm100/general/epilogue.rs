//! A finished sub-tile, from tensor memory to global memory.
//!
//! A warp reads its 32 lanes as two strips of 16 in the layout of [`Quad`], in which its stores fill whole sectors.

use core::array::from_fn;

use fmha_params::pipeline::Row;
use fmha_params::pipeline::layout::SLAB_COLUMNS;

use super::config::{
    CTAS, EPILOGUE, FORM, OUTPUT_COLUMNS, OUTPUT_WIDTH, ROWS, SHARED, lane, own_row, scheduled, stepped,
};
use super::source::KvSource;
use crate::epilogue::{OutputRow, staged, store_quad};
use crate::kv::tma::subtile_box;
use crate::math::fragment::{Fragment, Quad};
use crate::math::softmax::RowStats;
use crate::pipeline::tile::{Shared, Tile};
use crate::pipeline::work::SharedWork;
use crate::ptx::tcgen05::{self, Cell};
use crate::ptx::tma::{self, Map};
use crate::ptx::{shared, warp};

/// Something for each of a thread's two rows in each strip.
type ByRow<T> = [[T; 2]; 2];

/// A warp's part of a sub-tile whose softmax has ended.
pub struct Finished<S> {
    source: S,
    work: SharedWork,
    subtile: u32,
    output: Cell,
    targets: ByRow<OutputRow>,
}

impl<S: KvSource> Finished<S> {
    /// Stores the statistics of the rows in [`row_lanes`], which have these `stats`.
    pub fn new(source: S, work: SharedWork, subtile: u32, output: Cell, stats: ByRow<RowStats>) -> Self {
        let leader = (lane() < ROWS) & warp::lane().is_multiple_of(4);
        let targets = from_fn(|strip| {
            let rows = rows(source, subtile, strip);
            from_fn(|row| OutputRow::of_work(source.args(), &work.read(), rows[row], stats[strip][row], leader))
        });
        Self { source, work, subtile, output, targets }
    }

    /// The same, for outputs that must also be multiplied by these `factors`.
    #[cfg(fp8_products)]
    pub fn times(mut self, factors: ByRow<f32>) -> Self {
        (0..4).for_each(|i| self.targets[i / 2][i % 2].factor *= factors[i / 2][i % 2]);
        self
    }

    /// Stores their channels. TMA stores only whole sub-tiles, as the next rows may be another sequence's.
    pub fn store(self) {
        let is_whole =
            self.source.args().schedule.tokens_of_subtile(scheduled(self.subtile)).end <= self.work.read().tokens;
        match SHARED.staging {
            Some(staging) if warp::any(is_whole & !self.targets[0][0].is_f32) => self.store_by_tma(staging),
            _ => self.store_by_threads(),
        }
    }

    fn store_by_threads(&self) {
        for column in stepped(OUTPUT_COLUMNS, SLAB_COLUMNS) {
            for strip in 0..2 {
                store_quad(&self.load(strip, column), &self.targets[strip], channel(column));
            }
        }
    }

    fn store_by_tma(&self, staging: u32) {
        let tile = Tile::<ROWS, { SHARED.staging_dim }>::at(shared::base() + staging);
        for first in stepped(OUTPUT_COLUMNS, SHARED.staging_dim) {
            tma::wait_for_stores();
            EPILOGUE.sync();
            for column in stepped(SHARED.staging_dim, SLAB_COLUMNS) {
                for strip in 0..2 {
                    let slab = tile.slabs::<SLAB_COLUMNS>(column / SLAB_COLUMNS);
                    staged::write(
                        staged::matrix_row(slab, first_lane(strip), warp::lane()),
                        0,
                        &self.load(strip, first + column),
                    );
                }
            }
            let to = |slab| {
                subtile_box(self.source.args(), &self.work.read(), scheduled(self.subtile), first / SLAB_COLUMNS + slab)
            };
            staged::store(tile, (EPILOGUE, lane() == 0), Map::new(&self.source.maps().out), to);
            tma::commit_stores();
        }
    }

    /// 64 columns of one strip, normalised.
    fn load(&self, strip: usize, column: u32) -> [f32; 32] {
        let mut output = tcgen05::load_quads(self.output.down(16 * strip as u32).right(column));
        Quad::scale(&mut output, self.targets[strip].map(|target| target.factor));
        self.source.conclude(&mut output, self.work, rows(self.source, self.subtile, strip), channel(column));
        output
    }
}

fn rows(source: impl KvSource, subtile: u32, strip: usize) -> [Row; 2] {
    row_lanes()[strip].map(|lane| own_row(&source.args().schedule, subtile, lane % ROWS))
}

/// The first lane of one of this warp's strips.
fn first_lane(strip: usize) -> u32 {
    lane() / 32 * 32 + 16 * strip as u32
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

/// The lanes of this thread's rows.
pub fn row_lanes() -> ByRow<u32> {
    [0, 1].map(|strip| Quad::rows().map(|row| first_lane(strip) + row))
}
