//! What both kinds of tile scheduler work with.

use crate::pipeline::work::Work;
use crate::pipeline::workspace::{SplitTile, Workspace};
use crate::tensor::Memory;

/// The threads that run a tile scheduler together: a warp on the GPU, a single thread in tests.
pub trait Warp: Memory {
    /// How many they are.
    const LANES: u32;
    /// This thread's number among them.
    fn lane(self) -> u32;
    /// The sum of `value` over all lanes.
    fn sum(self, value: u32) -> u32;
    /// The largest `value` of any lane.
    fn max(self, value: u32) -> u32;
    /// The sum of `value` over the lanes up to and including this one.
    fn running_sum(self, value: u32) -> u32;
    /// Adds one, once, to one of the workspace's counters, or clears it if it has reached `last`. Gives its old value.
    fn take_turn(self, workspace: &Workspace, counter: u32, last: u32) -> u32;
    /// Stores `tile`, once, as record number `index`, or as the last if the workspace has no such record.
    fn record(self, workspace: &Workspace, index: u32, tile: SplitTile);
    /// At the start of a loop's body, keeps the assembler from unrolling the loop.
    fn keep_rolled(self) {}
}

/// How far a tile scheduler has come.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// The item in hand or, under stream-K, the sequence.
    pub(super) index: u32,
    /// The number of its run, or the position at which that sequence starts.
    pub(super) cursor: u32,
    /// The token tiles to add to the item's until it is done, or the position reached.
    pub(super) position: u32,
    /// The number of the next segment.
    pub(super) segment: u32,
    /// Which counters it has turned to, or the length of a share.
    pub(super) share: u32,
    /// The position at which this CTA's ends.
    pub(super) end: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct State {
    pub keys: u32,
    pub cta: u32,
    pub ctas: u32,
    pub at: Progress,
}

/// What a scheduler finds at its position: a part of a tile, which may be empty, and the position that follows.
///
/// It is no `Option`. The assembler would take the undefined fields of `None` to be in use through the whole kernel.
pub type Found = (Work, u32);

/// The position that follows where there is no more work.
pub const FINISHED: u32 = u32::MAX;

/// The record of `work`'s tile, which has `count` partials that start at these rows.
pub fn split_tile(work: &Work, count: u32, index: u32, first_rows: [u32; 2], stride: u32) -> SplitTile {
    let (tokens, place) = (work.tokens, [work.q_outer, work.token, work.head]);
    SplitTile { count, index, first_rows, stride, tokens, place, kv_head: work.kv_head, spare: [0; 2] }
}
