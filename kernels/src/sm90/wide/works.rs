//! The queue that tells every role of the CTA's tiles, which it numbers from 0.
//!
//! Nobody gives a slot back: the ring of stages keeps the roles within five tiles of each other.

use fmha_params::Span;
use fmha_params::schedule::Walk;
use fmha_params::wide::{TOTALS_BYTES, WORK_SLOT_BYTES, WORK_SLOTS};

use super::source::Call;
use super::{KEYS, PLAN, is_quad_leader, quad};
use crate::ptx::barrier::Barrier;
use crate::ptx::{grid, shared, warp};
use crate::schedule::{SharedWork, ThisWarp, start_walk};
use crate::softmax::Totals;
use crate::tile::Shared;

/// The warp that walks the schedule. The right half has the most time to spare at the start of a tile.
const WALKER: u32 = 8;

fn published(tile: u32) -> Barrier {
    const { assert!(8 + SharedWork::BYTES <= WORK_SLOT_BYTES) };
    Barrier(shared::base() + PLAN.works + tile % WORK_SLOTS * WORK_SLOT_BYTES)
}

pub fn init() {
    for slot in 0..WORK_SLOTS {
        published(slot).init(1);
    }
}

/// The work of a tile that is known to have been published.
pub fn of(tile: u32) -> SharedWork {
    SharedWork::at(published(tile).0 + 8)
}

/// Waits for a tile, and returns its blocks: none if the CTA has no such tile.
pub fn wait(tile: u32) -> Span {
    published(tile).wait(tile / WORK_SLOTS % 2);
    let blocks = of(tile).read().blocks;
    Span { start: warp::uniform(blocks.start), end: warp::uniform(blocks.end) }
}

/// The scorer is never two tiles ahead of a half that is storing, so two places serve.
fn totals_at(tile: u32) -> u32 {
    shared::base() + PLAN.totals + tile % 2 * TOTALS_BYTES + 16 * quad()
}

/// Notes the totals of the thread's rows, before the tile's last block is handed on.
pub fn write_totals(tile: u32, [first, second]: [Totals; 2]) {
    let words = [first.max, first.sum, second.max, second.sum].map(f32::to_bits);
    shared::store_words_if(is_quad_leader(), totals_at(tile), words);
}

pub fn totals(tile: u32) -> [Totals; 2] {
    let words: [f32; 4] = shared::load_words(totals_at(tile)).map(f32::from_bits);
    [0, 2].map(|at| Totals { max: words[at], sum: words[at + 1] })
}

/// Fills the queue, in one warp. In the others it does nothing.
pub struct Publisher(Option<Walk>);

impl Publisher {
    pub fn new(call: Call) -> Self {
        Self((warp::index() == WALKER).then(|| start_walk(call.scheduled(), KEYS)))
    }

    /// Publishes the next tile, whose number is `tile`.
    pub fn publish(&mut self, call: Call, tile: u32) {
        let Some(walk) = &mut self.0 else { return };
        let work = walk.next(call.scheduled(), ThisWarp);
        if work.is_end() {
            self.0 = None;
        }
        // Every other warp waits for this one, so one wait covers them all.
        grid::wait_for_earlier_kernels();
        of(tile).write(work);
        published(tile).arrive_if(warp::lane() == 0);
    }
}

/// One of a tile's items.
#[derive(Clone, Copy)]
pub struct Item {
    pub work: SharedWork,
    /// 0 for Q.
    pub index: u32,
    /// The tile's first block.
    pub first_block: u32,
    pub is_last: bool,
}

/// A loader's place among the CTA's items.
#[derive(Default)]
pub struct Items {
    tile: u32,
    index: u32,
}

impl Items {
    /// The next item, if there is one.
    pub fn next(&mut self, call: Call) -> Option<Item> {
        let blocks = wait(self.tile);
        if blocks.is_empty() {
            return None;
        }
        let is_last = self.index == blocks.len() << u32::from(call.has_own_values());
        let item = Item { work: of(self.tile), index: self.index, first_block: blocks.start, is_last };
        (self.tile, self.index) = if is_last { (self.tile + 1, 0) } else { (self.tile, self.index + 1) };
        Some(item)
    }
}
