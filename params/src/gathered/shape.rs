//! What the host needs to know of a kernel for gathered keys.

/// What a kernel for gathered keys can do, and what that costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gathering {
    /// The most channels that keys may have. Narrower ones are padded with zeros.
    pub qk_dim: u32,
    /// Query rows in a tile, which is one panel.
    pub rows: u32,
    /// Keys in a block.
    pub keys: u32,
    /// CTAs that work on one tile together, as a cluster.
    pub cluster: u32,
    /// Whether, where there are no lists, a tile may hold several tokens.
    pub packs_tokens: bool,
    /// Whether its first argument is [`Maps`](crate::args::Maps), of which it may use `q` and `out`.
    pub takes_maps: bool,
    /// The clocks that a block of 16-bit rows takes, or `None` if it cannot read them.
    pub plain_clocks: Option<u32>,
    /// The same where either pool is FP8.
    pub fp8_clocks: Option<u32>,
    /// The clocks that a tile takes beside its blocks.
    pub tile_clocks: u32,
}
