//! From a token tile's number to its tokens and keys.

use super::Work;
use crate::args::{Args, Memory};
use crate::{Span, divide};

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct TokenTile {
    /// Its sequence.
    pub sequence: u32,
    /// Where the whole sequence lies in `q`.
    pub queries: Span,
    /// Its tokens, counted from the sequence's first. Empty for a spare tile of a ragged batch.
    pub tokens: Span,
}

impl TokenTile {
    /// Token tile number `index`.
    ///
    /// A ragged sequence's tiles start at number `first_token / tile_tokens + sequence`. That leaves each sequence
    /// enough numbers and at most one spare, and can be searched without a pass over the batch.
    pub fn new(args: &Args, index: u32, memory: impl Memory) -> Self {
        let (batch, size) = (&args.batch, args.schedule.tile_tokens);
        let (sequence, first_tile) = if batch.cu_seqlens_q == 0 {
            let sequence = divide(index, args.schedule.token_tiles).0;
            (sequence, sequence * args.schedule.token_tiles)
        } else {
            let first_tile =
                |sequence| divide(memory.read_clamped(batch.cu_seqlens_q, sequence, batch.q_tokens), size).0 + sequence;
            let mut candidates = Span::new(0, batch.size);
            while candidates.len() > 1 {
                let middle = candidates.start + candidates.len() / 2;
                if first_tile(middle) <= index { candidates.start = middle } else { candidates.end = middle }
            }
            (candidates.start, first_tile(candidates.start))
        };
        let queries = batch.queries(sequence, memory);
        let start = if index < first_tile { queries.len() } else { (index - first_tile).saturating_mul(size) };
        Self { sequence, queries, tokens: Span::new(start, start.saturating_add(size).min(queries.len())) }
    }

    /// Its index in the outer dimension of `q`.
    pub fn q_outer(&self, args: &Args) -> u32 {
        if args.batch.cu_seqlens_q == 0 { self.sequence } else { 0 }
    }

    /// The whole of this token tile for one head tile, in blocks of `keys`. A spare tile has no blocks.
    pub fn work(&self, args: &Args, head_tile: u32, keys: u32, memory: impl Memory) -> Work {
        let stored = args.batch.keys(self.sequence, memory);
        let view = args.mask.view(self.tokens.start, self.queries.len(), stored.len());
        let tokens = self.tokens.len();
        let head = head_tile * args.schedule.tile_heads;
        Work {
            blocks: if tokens == 0 { Span::default() } else { view.blocks(Span::new(0, tokens), keys) },
            seen: args.mask.seen(self.queries.len(), stored.len()),
            view,
            tokens,
            q_outer: self.q_outer(args),
            token: self.queries.start.wrapping_add(self.tokens.start),
            head,
            slot: Work::WHOLE,
            kv_outer: if args.batch.cu_seqlens_k == 0 { self.sequence } else { 0 },
            key_offset: stored.start,
            kv_head: divide(head, args.schedule.group).0,
        }
    }
}
