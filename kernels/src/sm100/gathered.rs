//! The task of attention over gathered keys. A tile is one folded panel, and its keys are its values.

use fmha_params::Span;
use fmha_params::args::{Args, Maps};
use fmha_params::gathered::{Gathered, Place, Pool};
use fmha_params::schedule::Work;

use super::links::Links;
use super::rows::{self, Pending};
use super::softmax::{Lane, Scores};
use super::{KEYS, LOADERS, next_work};
use crate::epilogue::Row;
use crate::ptx::{shared, warp};
use crate::schedule::SharedWork;
use crate::source::gather::Lookup;
use crate::{rope, scores};

/// The arrivals that fill a stage of keys: all the copying warps share each block.
pub const WRITERS: u32 = LOADERS;

crate::entry!(|maps: &Maps, call: Gathered| super::run(Task { maps, call: &call }));

/// The kernel's parameters.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub maps: &'a Maps,
    pub call: &'a Gathered,
}

impl<'a> Task<'a> {
    pub fn args(self) -> &'a Args {
        &self.call.args
    }

    pub fn keys_are_values(self) -> bool {
        true
    }

    /// The role of one of the copying warps. A block's rows wait in registers until its stage is free.
    pub fn load(self, links: Links, copier: u32) {
        let (mut works, mut keys, row) = (links.works.consumer(), links.keys.producer(), rows::of_this_lane(copier));
        while let Some(work) = next_work(&mut works) {
            let blocks = warp::uniform_span(work.blocks);
            let mut lookup = self.look_up(&work, blocks.start, row);
            for block in blocks.start..blocks.end {
                let (pool, place) = self.place(lookup, &work, block, row);
                let pending = Pending::load(pool.format, place, self.args().k.dim);
                lookup = self.look_up(&work, block + 1, row);

                let (tile, full) = keys.acquire();
                pending.store(tile, row);
                shared::fence_for_async();
                warp::sync();
                full.arrive_if(warp::lane() == 0);
            }
        }
    }

    pub fn masks(self, work: SharedWork, _panel: u32) -> Masks<'a> {
        let first = work.read();
        Masks { task: self, work, lookup: self.look_up(&first, first.blocks.start, own_key()) }
    }

    /// Rotates back 64 finished channels of two rows, from `channel` on, if the call asks for that.
    pub fn conclude(self, output: &mut [f32; 32], work: SharedWork, rows: [Row; 2], channel: u32) {
        if self.call.rope.positions.exists() {
            rope::rotate_quad(output, self.call, &work.read(), rows.map(|row| row.token), channel);
        }
    }

    /// A block past the tile's last has no entries.
    fn look_up(self, work: &Work, block: u32, row: u32) -> Lookup {
        let (pool, entries) = self.entries(work, block);
        Lookup::fetch(self.call, &pool, work, entries, row)
    }

    fn place(self, lookup: Lookup, work: &Work, block: u32, row: u32) -> (Pool, Place) {
        let (pool, entries) = self.entries(work, block);
        (pool, lookup.place(self.call, &pool, entries, row))
    }

    fn entries(self, work: &Work, block: u32) -> (Pool, Span) {
        let block = Gathered::block(work, block, KEYS);
        (self.call.pool(warp::any(block.is_extra)), block.entries)
    }
}

/// Hides the keys of a tile that do not exist, or that a row's token does not see.
///
/// A warp holds 32 of a block's keys, so each lane looks one up, a block ahead.
pub struct Masks<'a> {
    task: Task<'a>,
    work: SharedWork,
    lookup: Lookup,
}

impl Masks<'_> {
    /// Called for each of the tile's blocks in turn.
    pub fn apply(&mut self, scores: &mut Scores, block: u32, row: impl Fn() -> Row) {
        let (task, work) = (self.task, self.work.read());
        let present = warp::ballot(task.place(self.lookup, &work, block, own_key()).1.exists);
        self.lookup = task.look_up(&work, block + 1, own_key());
        if present != u32::MAX {
            *scores = core::array::from_fn(|i| if present & 1 << i != 0 { scores[i] } else { f32::NEG_INFINITY });
        }
        if task.args().schedule.tile_tokens > 1 {
            let block = Gathered::block(&work, block, KEYS);
            let visible = task.call.visible(&work, block.is_extra, row().token);
            scores::mask::<Lane, _, _>(scores, block.entries.start, [visible]);
        }
    }
}

fn own_key() -> u32 {
    Lane::first_key() + warp::lane()
}
