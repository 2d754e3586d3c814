//! The tile sizes that an attention kernel is compiled for.

use core::fmt;

use crate::pipeline::layout::SLAB_COLUMNS;

/// How keys and values reach shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// As they are stored, by the architecture's asynchronous copies.
    Direct,
    /// By threads' copies, in any format: the threads then dequantise FP8 or transpose V.
    Converted,
    /// In FP8, by TMA. The decode kernel dequantises them in registers, and the others have FP8 products.
    Fp8,
}

/// The tile sizes of an attention kernel over dense, ragged or paged keys.
///
/// A *sub-tile* of Q (FlashAttention-4's `q_stage`) is the query rows that one group of threads works on: some heads of
/// one KV group times some tokens. A *tile* is `subtiles` of them, for consecutive tokens. It meets the keys one
/// *block* at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Channels of Q and K, a multiple of 32. Narrower heads are padded with zeros.
    pub qk_dim: u32,
    /// Channels of V and the output, likewise.
    pub v_dim: u32,
    /// Query rows in a sub-tile.
    pub subtile_rows: u32,
    /// Sub-tiles in a tile.
    pub subtiles: u32,
    /// Keys in a block.
    pub keys: u32,
    /// Blocks of K, and as many of V, that shared memory holds.
    pub stages: u32,
    /// How they get there.
    pub source: Source,
    /// False in the two-products diagnostic, which computes `(Q K^T) V`.
    pub softmax: bool,
    /// Whether it is for calls with a softcap, ALiBi or a bias, and has longer and faster code for those.
    pub modifiers: bool,
}

impl Tiling {
    /// The width of a row of K in shared memory, in units of 16 bits.
    pub const fn stored_columns(self) -> u32 {
        self.columns_of(self.qk_dim)
    }

    /// That of any row of so many `channels`. It is at least one slab.
    pub const fn columns_of(self, channels: u32) -> u32 {
        if matches!(self.source, Source::Fp8) { channels.div_ceil(2).next_multiple_of(SLAB_COLUMNS) } else { channels }
    }

    /// Whether it can load K once and use it as V too.
    pub const fn takes_keys_as_values(self) -> bool {
        self.qk_dim == self.v_dim || self.qk_dim == 576
    }

    /// Whether it goes through a tile's blocks from last to first. Under ALiBi the scores then fall from block to block,
    /// where otherwise every block would raise the maxima.
    pub const fn goes_backwards(self) -> bool {
        self.modifiers
    }

    /// Whether, on Hopper, a sub-tile leaves out the last blocks of a tile if none of its rows sees them. With two
    /// sub-tiles that gains less than the drained pipeline costs.
    pub const fn trims_subtiles(self) -> bool {
        self.subtiles > 2
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "d{}v{}_m{}x{}_n{}", self.qk_dim, self.v_dim, self.subtiles, self.subtile_rows, self.keys)?;
        f.write_str(match self.source {
            Source::Direct => "",
            Source::Converted => "_converted",
            Source::Fp8 => "_fp8",
        })?;
        if self.modifiers {
            f.write_str("_modifiers")?;
        }
        if !self.softmax {
            f.write_str("_products")?;
        }
        Ok(())
    }
}

/// What a kernel for sparse KV can do, and what that costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SparseTiling {
    /// The most channels that keys may have. Narrower ones are padded with zeros.
    pub qk_dim: u32,
    /// Query rows in a tile, which is one sub-tile.
    pub rows: u32,
    /// Keys in a block.
    pub keys: u32,
    /// Whether its first argument is [`Maps`](crate::kv::tma::Maps), of which it may use `q` and `out`.
    pub takes_maps: bool,
    /// The clocks that a block of 16-bit rows takes, or `None` if it cannot read them.
    pub plain_clocks: Option<u32>,
    /// The same where either pool is FP8.
    pub fp8_clocks: Option<u32>,
    /// The clocks that a tile takes beside its blocks.
    pub tile_clocks: u32,
}
