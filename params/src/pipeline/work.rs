//! What the tile scheduler hands to the warps of a CTA.

use crate::Span;
use crate::math::mask::View;

/// One tile, or one split or segment of it: everything that a CTA's roles need to know about it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// The key blocks to visit. Empty only in the `Work` that says there is no more.
    pub blocks: Span,
    /// The keys that some query of the sequence sees or, under `chunk` or `key_ranges`, only those
    /// around the tile's own. V must read as zero outside them.
    pub seen: Span,
    /// What its tokens see.
    pub view: View,
    /// How many of the tile's tokens exist.
    pub tokens: u32,
    /// Its index in the outer dimension of `q` and the outputs.
    pub q_outer: u32,
    /// Its first token's index in `q` and the outputs.
    pub token: u32,
    /// Its first query head.
    pub head: u32,
    /// The row of the workspace from which its result goes as a partial, or [`Work::OUTPUT`].
    pub partial: u32,
    /// In a segment after a tile's first: where its sum with those before goes, like `partial`. Else [`Work::NO_SUM`].
    pub sum: u32,
    /// Its sequence: its row of the page table, or its index in the outer dimension of keys that are not paged. With
    /// ragged keys or page lists, those have a stride of 0.
    pub kv_outer: u32,
    /// Its [origin](crate::math::ranges::Ranges::origin) in a dense `k`, or the index of the sequence's first key in a ragged one, or that of its first page in page lists.
    pub key_offset: u32,
    /// Its KV head.
    pub kv_head: u32,
}

impl Work {
    /// In place of a row of the workspace.
    pub const OUTPUT: u32 = u32::MAX;
    /// See [`Work::sum`].
    pub const NO_SUM: u32 = u32::MAX - 1;

    /// Whether its result goes to the output.
    pub fn is_final(&self) -> bool {
        self.partial == Self::OUTPUT
    }

    /// Whether this is the default `Work`, which says that there is no more.
    pub fn is_end(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Where its blocks of `keys` end for some of its `tokens`: they see nothing in the rest. At least one is left.
    pub fn blocks_end_for(&self, tokens: Span, keys: u32) -> u32 {
        let seen = if tokens.start < self.tokens { self.view.keys(tokens.end - 1).end.div_ceil(keys) } else { 0 };
        seen.min(self.blocks.end).max(self.blocks.start + 1)
    }
}
