//! What the tile scheduler asks of a call.

use super::batch::Batch;
use super::schedule::Schedule;
use super::scheduler::Warp;
use super::work::Work;
use crate::tensor::Memory;
use crate::{Span, divide};

/// A sequence with at most so many queries counts as decode.
pub const FEW_QUERIES: u32 = 8;

/// A call that can be scheduled: it knows which keys a tile meets.
pub trait Call {
    /// Whether its kernels can carry a tile from one segment to the next.
    const CARRIES: bool;

    /// Its sequences.
    fn batch(&self) -> &Batch;

    /// How it is cut into tiles.
    fn schedule(&self) -> &Schedule;

    /// Whether any length is read on the device.
    fn has_device_lengths(&self) -> bool;

    /// Whether each token has a list of keys. The scheduler then takes every token for a sequence of its own.
    fn is_listed(&self) -> bool;

    /// `tile` with its true sequence, if [`Self::work`] needs that and [`TokenTile::all`] does not know it.
    fn locate(&self, tile: TokenTile, _warp: impl Warp) -> TokenTile {
        tile
    }

    /// The whole of `tile` for one head tile, in blocks of `keys`. A tile with no tokens has no blocks.
    fn work(&self, tile: &TokenTile, head_tile: u32, keys: u32, memory: impl Memory) -> Work;

    /// Narrows a whole tile to the blocks of `keys` that its tokens' own ranges touch, if they have any.
    fn narrow<W: Warp>(&self, _work: &mut Work, _keys: u32, _warp: W) {}

    /// The most blocks that any tile has of a sequence, `all` of which is given. It is cheaper than [`Self::work`].
    fn most_blocks(&self, all: &TokenTile, keys: u32, memory: impl Memory) -> u32;

    /// The same after [`Self::narrow`], if the sequence has [few queries](FEW_QUERIES). Each lane may ask about another.
    fn most_narrowed_blocks(&self, all: &TokenTile, keys: u32, warp: impl Warp) -> u32 {
        self.most_blocks(all, keys, warp)
    }

    /// How many sequences the scheduler sees.
    fn sequences(&self) -> u32 {
        let batch = self.batch();
        match (self.is_listed(), batch.cu_seqlens_q) {
            (false, _) => batch.size,
            (true, 0) => batch.size * batch.q_tokens,
            (true, _) => batch.q_tokens,
        }
    }
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct TokenTile {
    /// Its sequence. For a token with lists in a ragged `q`, it is 0 until [`Call::locate`] finds it.
    pub sequence: u32,
    /// Where the whole sequence lies in `q`.
    pub queries: Span,
    /// Its tokens, counted from the sequence's first.
    pub tokens: Span,
}

impl TokenTile {
    /// All tokens of number `index` among the [`Call::sequences`]. There are none if another launch takes them, or if
    /// `index` is past the last.
    pub fn all(call: &impl Call, index: u32, memory: impl Memory) -> Self {
        let (batch, last) = (call.batch(), call.sequences() - 1);
        let (exists, index) = (index <= last, index.min(last));
        let (sequence, queries) = match (call.is_listed(), batch.cu_seqlens_q) {
            (false, _) => (index, batch.queries(index, memory)),
            (true, 0) => {
                let (sequence, token) = divide(index, batch.q_tokens);
                (sequence, Span::new(token, token + 1))
            }
            (true, _) => (0, Span::new(index, index + u32::from(batch.all_queries(memory).contains(index)))),
        };
        let is_taken = exists & call.schedule().query_lens.contains(queries.len());
        Self { sequence, queries, tokens: Span::new(0, if is_taken { queries.len() } else { 0 }) }
    }

    /// Token tile number `index` of such a sequence. One past the last has no tokens.
    pub fn nth(self, schedule: &Schedule, index: u32) -> Self {
        let (size, len) = (schedule.tile_tokens, self.tokens.len());
        // Decode waits for every division.
        if len <= size {
            return Self { tokens: Span::new(0, if index == 0 { len } else { 0 }), ..self };
        }
        // Whole sub-tiles that the sequence does not fill come off its first tile, which under a causal mask is cheapest.
        let spare = size - 1 - divide(len - 1, size).1;
        let (start, shift) = (index.saturating_mul(size), spare - divide(spare, schedule.subtile_tokens).1);
        Self { tokens: Span::new(start.saturating_sub(shift), (start.saturating_add(size) - shift).min(len)), ..self }
    }

    /// How many token tiles such a sequence has.
    pub fn count(&self, schedule: &Schedule) -> u32 {
        schedule.by.tile_tokens.divide(self.tokens.len().saturating_sub(1))[0] + self.tokens.len().min(1)
    }

    /// Its index in the outer dimension of `q`.
    pub fn q_outer(&self, call: &impl Call) -> u32 {
        if call.batch().cu_seqlens_q == 0 { self.sequence } else { 0 }
    }
}
