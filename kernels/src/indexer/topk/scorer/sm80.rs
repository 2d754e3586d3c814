//! Ampere's products, which are all [by warp](super::by_warp).

use fmha_params::indexer::{HEADS, IndexArgs, Work};

use super::blocks::{self, Blocks};
use super::by_warp::Halves;
use super::keys::{Keys, Stored};
use super::{queries, sums};
use crate::indexer::topk::pipelines::Thread;

/// Scores a tile's blocks.
pub fn score(args: &IndexArgs, work: &Work, blocks: &mut Blocks) {
    queries::replace(args, work, false);
    let thread = Thread::this();
    blocks.each(thread, |keys, scores| {
        let own = Keys::new(Stored::load(keys.buffer, thread, false));
        let (halves, scale) = (Halves::new(&own), own.scales.own(thread));
        blocks::release(keys, thread);
        for row in 0..work.rows {
            sums::store(thread, scores, row, halves.sums(thread, row, HEADS), scale);
        }
    });
}
