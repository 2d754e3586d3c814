//! The queue that tells every role of the CTA's tiles, which it numbers from 0.
//!
//! Nobody gives a slot back: the ring of stages keeps the roles within five tiles of each other.

use fmha_params::Span;
use fmha_params::wide::{WORK_SLOT_BYTES, WORK_SLOTS};

use super::PLAN;
use super::source::{SharedWork, Work};
use crate::ptx::barrier::Barrier;
use crate::ptx::{shared, warp};
use crate::tile::Shared;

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

pub fn publish(tile: u32, work: Work) {
    of(tile).write(work);
    published(tile).arrive_if(warp::lane() == 0);
}

/// Waits for a tile, and returns its blocks: none if the CTA has no such tile.
pub fn wait(tile: u32) -> Span {
    published(tile).wait(tile / WORK_SLOTS % 2);
    let blocks = of(tile).read().blocks;
    Span { start: warp::uniform(blocks.start), end: warp::uniform(blocks.end) }
}
