//! The argument of the repack kernel, and how its work is numbered.

use crate::Divisor;
use crate::arch::Footprint;
use crate::kv::{Operand, Pages};
use crate::math::mask::Mask;
use crate::pipeline::Batch;
use crate::tensor::{PerHead, Rows};

/// Its CTAs are persistent, and a thread has two loads of each source in flight.
pub const FOOTPRINT: Footprint = Footprint { threads: 256, shared_bytes: 0, ctas_per_sm: 4 };

/// The argument of the repack kernel, which lays the tokens of sequences end to end: those of Q, or of K and V.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RepackArgs {
    /// In 16 bits or e4m3, and perhaps in pages. The second may be transposed. If it is absent, it has no channels.
    pub sources: [Operand; 2],
    /// Where their rows go, as `[_, token, head]`.
    pub targets: [Rows; 2],
    /// Absent unless the lengths are on the device.
    pub offsets: Offsets,
    /// For Q: its scales, and where their products with those of the first source go.
    pub scales: [PerHead; 2],
    /// How many such scales there are.
    pub scale_count: u32,
    /// The sequences, whose keys are the tokens to copy.
    pub batch: Batch,
    /// Those with fewer queries are left out.
    pub least_queries: u32,
    /// With `offsets`, the keys that it hides from a whole sequence keep their places, and are not copied.
    pub mask: Mask,
    /// The tokens that the targets hold. The first sequence that does not fit is left out, with all after it.
    pub room: u32,
    /// The sources' pages.
    pub pages: Pages,
    /// The tokens that lie side by side in a source: those of a page, or of one index of its outer dimension.
    pub page_size: Divisor,
    /// The heads of a token.
    pub heads: Divisor,
    /// The chunks of 16 bytes in a row of each target.
    pub chunks: [u32; 2],
    /// The threads of one row are 2 to this power, and at least two. Each takes two chunks.
    pub width: u32,
    /// A warp takes 2 to this power tokens side by side, so that it reads whole sectors of a transposed source.
    pub token_bits: u32,
    /// Whether e4m3 becomes the kernel's element type. Otherwise the bytes stay as they are.
    pub widens: bool,
}

/// The `i32[batch + 1]` that the kernel writes for the attention kernels. A sequence that would end before it starts is empty.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Offsets {
    /// Where each sequence's keys lie in the targets.
    pub keys: u64,
    /// Absent if all sequences fit. Else `cu_seqlens_q`, with only those that do.
    pub fitting_queries: u64,
    /// The same with only the others.
    pub other_queries: u64,
}

impl RepackArgs {
    /// The warps' turns that a sequence of so many `tokens` takes.
    pub fn turns(&self, tokens: u32) -> u32 {
        let groups = (tokens + (1 << self.token_bits) - 1) >> self.token_bits;
        ((u64::from(groups) * u64::from(self.heads.value())) << (self.width + self.token_bits)).div_ceil(32) as u32
    }

    /// The token, the head and the first chunk of one `lane` in a `turn` of a sequence.
    pub fn place(&self, turn: u32, lane: u32) -> [u32; 3] {
        // From the lowest bit: the half of a sector, the token in its group, the rest of the chunk, and the row.
        let (thread, low) = (u64::from(turn) * 32 + u64::from(lane), |bits: u32| (1 << bits) - 1);
        let chunk = lane & 1 | (thread >> self.token_bits) as u32 & low(self.width) & !1;
        let [group, head] = self.heads.divide((thread >> (self.width + self.token_bits)) as u32);
        [group << self.token_bits | lane >> 1 & low(self.token_bits), head, chunk]
    }
}
