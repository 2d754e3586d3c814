//! The rows of a sub-tile, and how its warpgroup stores them.

use fmha_params::attention::Args;
use fmha_params::pipeline::Row;

use super::config::{EPILOGUE, PLAN, SUBTILES, TILING};
use crate::epilogue::{OutputRow, partial, staged, store_quad};
use crate::kv::tma::subtile_box;
use crate::math::fragment::{Fragment, Quad};
use crate::math::softmax::RowStats;
use crate::pipeline::tile::{Shared, Tile};
use crate::pipeline::work::SharedWork;
use crate::ptx::tma::{self, Map};
use crate::ptx::{cta, shared, warp};

/// The registers of a thread's output.
pub const CHANNELS: usize = TILING.v_dim as usize / 2;

/// Of the two rows that neighbouring lanes share, each concludes one.
pub fn own_row([upper, lower]: [RowStats; 2]) -> RowStats {
    if warp::lane().is_multiple_of(2) { upper } else { lower }
}

/// Normalises and stores the `output` of sub-tile `index`, given the `stats` of its [`own_row`]. TMA stores only whole
/// sub-tiles, as the next rows may be another sequence's.
pub fn store(
    args: &Args,
    out: Map,
    (index, rows): (u32, Rows),
    ending: SharedWork,
    stats: RowStats,
    output: &mut [f32; CHANNELS],
) {
    let work = ending.read();
    let own = OutputRow::of_work(args, &work, rows.get(warp::lane() % 2), stats, warp::lane() % 4 < 2);
    Quad::scale(output, [0, 1].map(|lane| f32::from_bits(warp::from_neighbour::<2>(own.factor.to_bits(), lane))));
    let has_room = PLAN.bias.is_none() || args.score_mod.bias.staged_size != 4;
    let is_whole = has_room && !own.is_f32 && (index + 1) * args.schedule.subtile_tokens <= work.tokens;
    match PLAN.output {
        Some(offset) if is_whole => {
            let tile = Tile::<64, { TILING.v_dim }>::nth(shared::base() + offset, index);
            let warpgroup = EPILOGUE.nth(index);
            tma::wait_for_stores();
            warpgroup.sync();
            staged::write(staged::matrix_row(tile, cta::thread() / 32 % 4 * 16, warp::lane()), 0, output);
            let to = |slab| subtile_box(args, &work, index, slab);
            staged::store(tile, (warpgroup, cta::thread().is_multiple_of(128)), out, to);
            tma::commit_stores();
        }
        _ => {
            store_quad(output, &own.of_neighbours(), 0);
            warp::sync();
            if partial::is_later_segment(args, &ending.read()) {
                core::hint::cold_path();
                let first = warp::uniform(cta::thread() / 32 % 4 * 16);
                partial::add_segment::<{ TILING.v_dim }>(args, &ending.read(), index, [first, 16]);
            }
        }
    }
}

/// A thread's two rows, in one register: a byte for the token and one for the head of each.
#[derive(Clone, Copy)]
pub struct Rows(u32);

impl Rows {
    pub fn new(args: &Args, subtile: u32, thread: u32) -> Self {
        const { assert!(SUBTILES * 64 < 256) };
        let rows = [0, 8].map(|row| Row::new(&args.schedule, subtile, thread / 32 % 4 * 16 + thread % 32 / 4 + row));
        let [upper, lower] = rows.map(|row| row.head << 8 | row.token);
        // The shuffle hides that they were ever apart.
        Self(warp::from_lane(lower << 16 | upper, warp::lane()))
    }

    pub fn both(self) -> [Row; 2] {
        [0, 1].map(|row| self.get(row))
    }

    fn get(self, row: u32) -> Row {
        let bytes = self.0 >> (16 * row);
        Row { token: bytes & 0xFF, head: bytes >> 8 & 0xFF }
    }
}
