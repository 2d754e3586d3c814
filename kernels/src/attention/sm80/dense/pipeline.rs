//! The blocks of one tile, on their way through a ring of buffers.
//!
//! The ring holds K and V by turns or, when K is V, only K. Taking a buffer passes a barrier, after which every warp
//! has left the buffer before it, and that one is refilled at once. So all buffers but one are always being filled.

use fmha_params::Span;
use fmha_params::attention::Args;
use fmha_params::kv::Storage;
use fmha_params::pipeline::{Row, Work};
use fmha_params::tensor::Rows;

use super::config::{KEYS, KeyTile, PLAN, QueryTile, TILING, ValueTile};
use crate::kv::cp_async::{BlockCopier, rows};
use crate::pipeline::tile::{Shared, Tile};
use crate::pipeline::work::SharedWork;
use crate::ptx::{copy, cta, shared, warp};

const BUFFERS: u32 = 2 * TILING.stages;

type Copier<'a> = BlockCopier<'a, { PLAN.warps }>;

/// One warp's end of it. All warps must make the same calls from the same places, as their barriers demand.
pub struct Pipeline<'a> {
    args: &'a Args,
    warp: u32,
    work: SharedWork,
    /// The number of the buffer that was taken last.
    taken: u32,
}

impl<'a> Pipeline<'a> {
    /// A pipeline for `work`, with nothing on its way yet.
    pub fn new(args: &'a Args, warp: u32, work: SharedWork) -> Self {
        Self { args, warp, work, taken: 0 }
    }

    /// Starts the copies of Q and of the first blocks.
    pub fn start(&mut self) {
        let (args, work) = (self.args, self.work.read());
        let address = |tensor, row| query_address(args, tensor, &work, row);
        rows::start::<{ PLAN.warps }, 2, _, _>(Self::queries(), self.warp, args.k.dim, [args.q, args.rope.q], address);
        let mut block = warp::uniform(work.blocks.start);
        loop {
            self.refill_with_keys(block);
            self.taken += 1;
            // The count is hidden so that the loop is not unrolled.
            if BUFFERS == 2 || self.taken == warp::uniform(BUFFERS - 1) {
                return;
            }
            if !self.keys_are_values() {
                self.refill_with_values(block);
                self.taken += 1;
            }
            block += 1;
        }
    }

    /// Q, which has arrived once the first keys have.
    pub fn queries() -> QueryTile {
        QueryTile::at(shared::base())
    }

    /// Takes the keys of `block`, which is the next.
    pub fn keys(&mut self, block: u32) -> KeyTile {
        let tile = KeyTile::at(self.buffer(self.next()));
        copy::wait::<{ BUFFERS - 2 }>();
        Copier::keys(self.args, self.warp).finish(&self.work.read(), block, tile);
        cta::sync();
        if self.keys_are_values() {
            self.refill_with_keys(block + BUFFERS - 1);
        } else {
            self.refill_with_values(block + TILING.stages - 1);
        }
        self.taken = self.next();
        tile
    }

    /// Takes the values of `block`, after its keys.
    pub fn values(&mut self, block: u32) -> ValueTile {
        if !self.keys_are_values() {
            copy::wait::<{ BUFFERS - 2 }>();
            let tile = ValueTile::at(self.buffer(self.next()));
            Copier::values(self.args, self.warp).finish(&self.work.read(), block, tile);
            cta::sync();
            self.refill_with_keys(block + TILING.stages);
            self.taken = self.next();
        }
        ValueTile::at(self.buffer(self.taken))
    }

    /// The blocks that may be taken as plain ones: what is copied meanwhile is wholly seen and evenly spaced.
    pub fn plain_blocks(&self, work: &Work) -> Span {
        let is_even =
            Copier::keys(self.args, self.warp).is_even(KEYS) & Copier::values(self.args, self.warp).is_even(KEYS);
        let end = if is_even { work.blocks.end.min(work.seen.end / KEYS) } else { 0 };
        Span::new(work.seen.start.div_ceil(KEYS), end.saturating_sub(TILING.stages))
    }

    /// [`keys`](Self::keys) for a plain block.
    pub fn plain_keys(&mut self, block: u32) -> KeyTile {
        let start = Copier::values(self.args, self.warp).find_even(self.work.read(), block + TILING.stages - 1);
        KeyTile::at(self.take_plain(|free| start(ValueTile::at(free))))
    }

    /// [`values`](Self::values) for a plain block.
    pub fn plain_values(&mut self, block: u32) -> ValueTile {
        let start = Copier::keys(self.args, self.warp).find_even(self.work.read(), block + TILING.stages);
        ValueTile::at(self.take_plain(|free| start(KeyTile::at(free))))
    }

    fn take_plain(&mut self, refill: impl FnOnce(u32)) -> u32 {
        copy::wait::<{ BUFFERS - 2 }>();
        cta::sync();
        refill(self.buffer(self.taken));
        copy::commit();
        self.taken = self.next();
        self.buffer(self.taken)
    }

    fn refill_with_keys(&self, block: u32) {
        self.refill(Copier::keys(self.args, self.warp), block, KeyTile::at(self.buffer(self.taken)));
    }

    fn refill_with_values(&self, block: u32) {
        self.refill(Copier::values(self.args, self.warp), block, ValueTile::at(self.buffer(self.taken)));
    }

    /// Past the last block the batch is empty, which keeps the count of pending ones the same.
    fn refill<const DIM: u32>(&self, copier: Copier, block: u32, tile: Tile<KEYS, DIM>) {
        let work = self.work.read();
        if warp::any(block < work.blocks.end) {
            copier.start(&work, block, tile);
        }
        copy::commit();
    }

    fn keys_are_values(&self) -> bool {
        self.args.v.storage == Storage::SameAsKeys
    }

    fn next(&self) -> u32 {
        if self.taken == BUFFERS - 1 { 0 } else { self.taken + 1 }
    }

    fn buffer(&self, index: u32) -> u32 {
        shared::base() + PLAN.buffers + index * KeyTile::BYTES
    }
}

/// Where a row of the tile lies in a `tensor` of Q, or 0 if it does not exist.
fn query_address(args: &Args, tensor: Rows, work: &Work, row: u32) -> u64 {
    let Row { token, head } = Row::new(&args.schedule, 0, row);
    let address = tensor.at(work.q_outer, work.token + token, work.head + head);
    if token < work.tokens { address } else { 0 }
}
