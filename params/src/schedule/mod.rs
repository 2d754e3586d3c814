//! Which CTA computes what.
//!
//! A call is cut into tiles: a *token tile* (consecutive tokens of one sequence) times a *head tile* (heads of one KV
//! group). CTAs take either whole tiles in turn, or equal shares of the line that all tiles' key blocks make when laid
//! end to end. A tile that several CTAs share is left in the workspace as *pieces*, which the combine kernel joins.

mod joining;
mod tile;
mod walk;

pub use joining::{Joining, Portion};
pub use tile::{Call, TokenTile};
pub use walk::{Walk, Warp};

use crate::Span;
use crate::mask::View;

/// How tiles are dealt to CTAs.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// CTA `i` takes tiles `i`, `i + grid`, and so on. For tiles that all cost the same.
    #[default]
    Strided,
    /// Like `Strided`, in clusters of two CTAs that meet the same keys and share their loads.
    Paired,
    /// A CTA that is free draws the next tile from a counter. For tiles that differ.
    Tickets,
    /// Each head tile's line of blocks is cut into `cuts` equal shares, one for a CTA. For few, long tiles.
    Line,
}

/// The host's decisions on how a call is cut up.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    /// Holds the counter, then a [`Pieces`] for each tile, then the pieces. Only the counter must start as zero.
    pub workspace: u64,
    /// How tiles are dealt.
    pub order: Order,
    /// Shares of the line, or in the other orders the pieces that each tile is cut into.
    pub cuts: u32,
    /// Query heads for each KV head.
    pub group: u32,
    /// Heads in a head tile; it divides `group`.
    pub tile_heads: u32,
    /// Tokens in a panel, whose row `r` is token `r / tile_heads` and head `r % tile_heads`.
    pub panel_tokens: u32,
    /// Tokens in a token tile.
    pub tile_tokens: u32,
    /// How many head tiles there are.
    pub head_tiles: u32,
    /// Token tiles in a dense sequence, or in all of a ragged batch, where some may be empty.
    pub token_tiles: u32,
    /// The number of dense sequences; 1 for a ragged batch.
    pub sequences: u32,
    /// How many (sequence, head tile) pairs are worked on together, longest tiles first. Their keys should fit in L2.
    pub section: u32,
    /// Rows in a piece: those of a tile that can exist.
    pub piece_rows: u32,
    /// `f32` channels in a row of a piece. The row's maximum and sum follow them.
    pub piece_dim: u32,
    /// The height of a TMA box of keys; see [`run_rows`](crate::args::run_rows).
    pub run_rows: u32,
    /// Whether only one tile reads each key, so that L2 need not keep it.
    pub reads_keys_once: bool,
}

/// Where the pieces of one tile lie.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pieces {
    /// The first one's slot; the others follow it.
    pub first_slot: u32,
    /// 1 if the tile was not cut, and went straight to the output.
    pub count: u32,
}

impl Schedule {
    /// The bytes at the start of the workspace that must be zero in [`Order::Tickets`].
    pub const COUNTER_BYTES: u64 = 16;

    /// A panel's tokens, counted from the tile's first, whether or not they exist.
    pub fn tokens_of_panel(&self, panel: u32) -> Span {
        Span::new(panel * self.panel_tokens, (panel + 1) * self.panel_tokens)
    }

    /// All token tiles of the call.
    pub fn all_token_tiles(&self) -> u32 {
        self.sequences * self.token_tiles
    }

    /// All tiles of the call.
    pub fn tiles(&self) -> u32 {
        self.all_token_tiles() * self.head_tiles
    }

    /// Whether tiles may be cut, so that the combine kernel must follow.
    pub fn is_split(&self) -> bool {
        self.order == Order::Line || self.cuts > 1
    }

    /// The same schedule, if it cuts no tile, in a form from which the compiler can tell that it does not.
    pub fn whole(self) -> Self {
        Self { cuts: 1, order: if self.order == Order::Line { Order::Strided } else { self.order }, ..self }
    }

    /// The address of a tile's [`Pieces`].
    pub fn pieces_at(&self, token_tile: u32, head_tile: u32) -> u64 {
        self.workspace + Self::COUNTER_BYTES + 8 * u64::from(token_tile * self.head_tiles + head_tile)
    }

    /// The address of one row of the piece in `slot`.
    pub fn piece_row_at(&self, slot: u32, row: u32) -> u64 {
        let row = u64::from(slot) * u64::from(self.piece_rows) + u64::from(row);
        self.workspace + self.table_bytes() + row * self.piece_row_bytes()
    }

    /// The distance between two slots.
    pub fn piece_bytes(&self) -> u32 {
        self.piece_rows * self.piece_row_bytes() as u32
    }

    /// The size of the workspace.
    pub fn workspace_bytes(&self) -> u64 {
        match self.order {
            _ if self.is_split() => self.table_bytes() + self.slots() * u64::from(self.piece_bytes()),
            Order::Tickets => Self::COUNTER_BYTES,
            _ => 0,
        }
    }

    /// How many pieces the workspace of a split call has room for.
    pub fn slots(&self) -> u64 {
        match self.order {
            Order::Line => u64::from(self.head_tiles) * u64::from(self.all_token_tiles() + self.cuts),
            _ => u64::from(self.tiles()) * u64::from(self.cuts),
        }
    }

    fn table_bytes(&self) -> u64 {
        Self::aligned(Self::COUNTER_BYTES + 8 * u64::from(self.tiles()))
    }

    fn piece_row_bytes(&self) -> u64 {
        Self::aligned(u64::from(4 * self.piece_dim + 8))
    }

    /// The rows of pieces start on whole sectors of L2: stores that fill them by halves take half as long again.
    fn aligned(bytes: u64) -> u64 {
        (bytes + 63) & !63
    }
}

/// One tile, or one piece of it: everything that a CTA's roles need to know about it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// The key blocks to visit. Empty only in the `Work` that says there is no more.
    pub blocks: Span,
    /// The keys that some query of the sequence sees. V must read as zero outside them.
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
    /// The slot of the piece, or [`Work::WHOLE`].
    pub slot: u32,
    /// Its row of the page table, or its index in the outer dimension of keys that are not paged.
    pub kv_outer: u32,
    /// The index of the sequence's first key in a ragged `k`.
    pub key_offset: u32,
    /// Its KV head.
    pub kv_head: u32,
}

impl Work {
    /// The `slot` of a tile that is not cut.
    pub const WHOLE: u32 = u32::MAX;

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
