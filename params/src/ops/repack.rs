//! The argument of the repack kernel.

use crate::Divisor;
use crate::arch::Footprint;
use crate::kv::{Operand, Pages};
use crate::pipeline::Batch;
use crate::tensor::{PerHead, Rows};

/// Its CTAs are persistent, and a thread has two loads of each source in flight.
pub const FOOTPRINT: Footprint = Footprint { threads: 256, shared_bytes: 0, ctas_per_sm: 5 };

/// The argument of the repack kernel, which copies rows of `[sequence, token, head]`: those of Q, or of K and V.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RepackArgs {
    /// In 16 bits or e4m3, and perhaps in pages. An absent second one has no channels.
    pub sources: [Operand; 2],
    /// Where their rows go.
    pub targets: [Rows; 2],
    /// For paged sources, where the sequences' lengths go.
    pub lengths: u64,
    /// For Q: its scales, and where their products with those of the first source go.
    pub scales: [PerHead; 2],
    /// How many such scales there are.
    pub scale_count: u32,
    /// The sequences, whose keys are the tokens to copy.
    pub batch: Batch,
    /// The sources' pages.
    pub pages: Pages,
    /// Their size, or 1.
    pub page_size: Divisor,
    /// The tokens that a sequence has room for.
    pub tokens: Divisor,
    /// The heads of a token.
    pub heads: Divisor,
    /// The rows of all sequences: fewer than 2^31.
    pub rows: u32,
    /// The chunks of 16 bytes in a row of each target.
    pub chunks: [u32; 2],
    /// The threads of one row are 2 to this power. Each takes two chunks.
    pub width: u32,
    /// Whether e4m3 becomes the kernel's element type. Otherwise the bytes stay as they are.
    pub widens: bool,
}

impl RepackArgs {
    /// The rows that a CTA copies at once.
    pub fn cta_rows(&self) -> u32 {
        FOOTPRINT.threads >> self.width
    }
}
