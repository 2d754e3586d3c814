//! The kernel that computes rows again, into which the product `P V` has carried a NaN from a key that they do not see.

/// Threads in a CTA.
pub const THREADS: u32 = 256;
/// The CTAs that an SM holds.
pub const CTAS_PER_SM: u32 = 2;

/// Its argument beside [`Args`](crate::attention::Args).
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RepairArgs {
    /// The tokens of `q`, over all sequences.
    pub tokens: u32,
    /// Its heads.
    pub heads: u32,
    /// Each CTA takes so many consecutive rows.
    pub share: u32,
    /// The most tokens of a tile, plus the keys of a block: how far apart two tokens can be if one meets the other's key by
    /// sharing a tile or a block with it.
    pub reach: u32,
}

impl RepairArgs {
    /// For at most so many `ctas`.
    pub fn new(tokens: u32, heads: u32, reach: u32, ctas: u32) -> Self {
        Self { tokens, heads, share: (tokens * heads).div_ceil(ctas).next_multiple_of(THREADS / 8), reach }
    }

    /// The CTAs to launch.
    pub fn ctas(&self) -> u32 {
        (self.tokens * self.heads).div_ceil(self.share)
    }
}
