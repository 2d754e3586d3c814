//! The usual decode over dense or paged keys, in a form that leaves the tile scheduler little to do.
//!
//! One warp runs the scheduler, at some 3 ns an instruction, and DRAM is idle until it has found the first tile.

use super::args::Args;
use crate::Span;
use crate::math::ranges::Ranges;
use crate::pipeline::{Batch, Call, Order, Run, Schedule, TokenTile, Work};
use crate::tensor::Memory;

/// A call whose sequences are seen from their first key to their last, with no plan kernel. It has the same tiles as its
/// [`Args`].
#[derive(Clone, Copy, Debug)]
pub struct PlainDecode(Args);

impl PlainDecode {
    /// `args`, if it is such a call.
    pub fn of(args: &Args) -> Option<Self> {
        let Args { batch, schedule, mask, ranges, .. } = *args;
        let is_stream_k = schedule.order == Order::StreamK;
        let is_simple = is_stream_k | (schedule.order == Order::Static) & (schedule.run.token_tiles == 1);
        let sees_all = mask.hides_no_past() & !ranges.is_active() & (batch.cu_seqlens_k == 0);
        // The constants tell the compiler what has just been tested.
        let order = if is_stream_k { Order::StreamK } else { Order::Static };
        let call = Args {
            batch: Batch { cu_seqlens_k: 0, ..batch },
            schedule: Schedule { order, run: Run { token_tiles: 1, ..schedule.run }, is_planned: false, ..schedule },
            mask: mask.with_whole_past(),
            ranges: Ranges::default(),
            ..*args
        };
        (is_simple & sees_all & !schedule.is_planned).then_some(Self(call))
    }
}

impl Call for PlainDecode {
    const CARRIES: bool = true;

    fn batch(&self) -> &Batch {
        &self.0.batch
    }

    fn schedule(&self) -> &Schedule {
        &self.0.schedule
    }

    fn has_device_lengths(&self) -> bool {
        self.0.has_device_lengths()
    }

    fn is_listed(&self) -> bool {
        false
    }

    fn most_blocks(&self, all: &TokenTile, keys: u32, memory: impl Memory) -> u32 {
        self.0.batch.keys(all.sequence, memory).len().div_ceil(keys).max(1)
    }

    fn work(&self, tile: &TokenTile, head_tile: u32, keys: u32, memory: impl Memory) -> Work {
        let work = self.0.work(tile, head_tile, keys, memory);
        let end = work.view.keys(work.tokens.wrapping_sub(1)).end.div_ceil(keys).max(1);
        let seen = Span { start: 0, end: self.0.batch.keys(tile.sequence, memory).len() };
        Work { blocks: Span { start: 0, end: if work.tokens == 0 { 0 } else { end } }, seen, ..work }
    }
}
