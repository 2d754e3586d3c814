//! The queue that tells every role of the CTA's tiles, which it numbers from 0.
//!
//! Nobody gives a slot back: the ring of stages keeps the roles within five tiles of each other.

use fmha_params::Span;
use fmha_params::schedule::{Walk, Work};
use fmha_params::wide::{TOTALS_BYTES, WORK_SLOT_BYTES, WORK_SLOTS};

use super::source::Call;
use super::{KEYS, PLAN, is_quad_leader, quad};
use crate::ptx::barrier::Barrier;
use crate::ptx::{grid, shared, warp};
use crate::schedule::{SharedWork, ThisWarp, start_walk};
use crate::softmax::Totals;
use crate::tile::Shared;

/// How many tiles the loads can be ahead, a tile being at least two items.
pub const AHEAD: u32 = 2;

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

/// Starts the walk and publishes the first [`AHEAD`] tiles, from a warp of the scorer, which has nothing to do yet.
pub fn start(call: Call) {
    if warp::index() == 0 {
        let (mut walk, mut tile) = (start_walk(call.scheduled(), KEYS), 0);
        while tile < AHEAD {
            publish(call, &mut walk, tile);
            tile = warp::uniform(tile + 1);
        }
    }
}

/// Publishes a later tile, from a warp of the right half, which has the most time to spare at the start of a tile.
pub fn extend(call: Call, tile: u32) {
    if warp::index() == 8 {
        wait(tile - 1);
        let progress = shared::load_words(shared::base() + PLAN.walk);
        publish(call, &mut Walk::resume(KEYS, grid::cta(), grid::ctas(), progress), tile);
    }
}

fn publish(call: Call, walk: &mut Walk, tile: u32) {
    let has_ended = tile != 0 && of(tile - 1).read().is_end();
    let work = if has_ended { Work::default() } else { walk.next(call.scheduled(), ThisWarp) };
    // Every other warp waits for this one, so one wait covers them all.
    grid::wait_for_earlier_kernels();
    warp::sync();
    shared::store_words_if(warp::lane() == 0, shared::base() + PLAN.walk, walk.progress());
    of(tile).write(work);
    published(tile).arrive_if(warp::lane() == 0);
    warp::sync();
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
