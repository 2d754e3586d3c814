//! The warpgroup that turns one panel's scores into weights. A thread has one lane: a row, or half of a folded one.

use fmha_params::sm100::LANES;

use super::links::{Links, Listener, Note};
use super::task::Task;
use super::{FORM, KEYS, ROWS, SHARED, TENSOR, TILING, WeightTile, lane, visits};
use crate::epilogue::Row;
use crate::fragment::Fragment;
use crate::ptx::cta::NamedBarrier;
use crate::ptx::tcgen05::{self, Cell};
use crate::ptx::{math, pin, shared, warp};
use crate::scores;
use crate::softmax::{Softmax, Totals};
use crate::tile::Shared;

/// How many of a block's keys one lane holds.
pub const LANE_KEYS: u32 = FORM.columns(KEYS);

pub type Scores = [f32; LANE_KEYS as usize];
type Weights = [u32; LANE_KEYS as usize / 2];

/// The whole role. `memory` is the first of this warp's lanes.
pub fn run(task: Task, links: Links, memory: Cell, panel: u32) {
    let (mut works, mut scored) = (links.works.consumer(), links.scored.listener());
    let (mut note_read, mut accumulated) = (links.note_read.follower(), links.accumulated.follower());
    let (args, mut softmax) = (task.args(), Softmax::<Lane, 1>::default());
    let row = || Row::new(&args.schedule, panel, Lane::row_in_panel());
    loop {
        let held = works.wait();
        let work = held.buffer.read();
        if warp::any(work.is_end()) {
            return;
        }
        let visits = warp::uniform_span(visits(args, &work, panel));
        let mut masks = task.masks(held.buffer, panel);
        for block in visits.start..visits.end {
            scored.wait(panel);
            let mut scores: Scores = tcgen05::load_lanes(memory.right(TENSOR.scores));
            links.scores_read.send_to_issuer(0);

            let mut factor = [1.0];
            if TILING.softmax {
                if args.units.explicit {
                    let work = held.buffer.read();
                    scores::score::<Lane, _, _>(
                        &mut scores,
                        args,
                        block * KEYS,
                        work.kv_head,
                        [work.head + row().head],
                    );
                }
                masks.apply(&mut scores, block, row);
                factor = softmax.observe(&mut scores, &args.units).factors;
            }
            if block != visits.start {
                send_note(links, &mut note_read, panel, factor);
            }
            if TILING.softmax {
                softmax.weigh(&mut scores, &args.units);
            }
            let mut weights: Weights = math::pack_all(&scores);
            pin(&mut weights);

            accumulated.wait(panel);
            store_weights(memory, panel, weights);
            links.weighed.send_to_issuer(panel);
        }
        warp::sync();
        held.release();
        if !visits.is_empty() {
            let [Totals { max, sum }] = softmax.finish(&args.units);
            send_note(links, &mut note_read, panel, [max, sum]);
        }
    }
}

fn send_note<const N: usize>(links: Links, note_read: &mut Listener, panel: u32, values: [f32; N]) {
    note_read.wait(panel);
    Note::of(panel, lane()).write(values);
    links.noted.send(panel);
}

fn store_weights(memory: Cell, panel: u32, weights: Weights) {
    if FORM.folded {
        let tile = WeightTile::at(shared::base() + SHARED.weights);
        for chunk in 0..weights.len() / 4 {
            let address = tile.element(Lane::row_in_panel(), Lane::first_key() + 8 * chunk as u32);
            shared::store_words_if::<4>(true, address, core::array::from_fn(|i| weights[4 * chunk + i]));
        }
        shared::fence_for_async();
    } else {
        tcgen05::store_lanes(memory.right(TENSOR.weights + panel * KEYS / 2), weights);
        tcgen05::finish_stores();
    }
}

/// A thread holds consecutive columns of one row. The halves of a folded row lie in warps `w` and `w + 2`.
pub struct Lane;

impl Lane {
    fn row_in_panel() -> u32 {
        lane() % ROWS
    }

    /// The first of a block's keys that this thread holds.
    pub fn first_key() -> u32 {
        lane() / ROWS * LANE_KEYS
    }

    fn halves() -> NamedBarrier<64> {
        NamedBarrier(1 + lane() / 32 % 2)
    }
}

impl Fragment<1> for Lane {
    const LANES: u32 = 1;

    fn row(_: usize) -> usize {
        0
    }

    fn position(i: usize) -> u32 {
        i as u32
    }

    fn held_below(column: u32) -> u32 {
        column.saturating_sub(Self::first_key())
    }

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
