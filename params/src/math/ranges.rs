//! `chunk` and `key_ranges`, which narrow the range of keys that the mask gives each query.

use crate::tensor::{Memory, Rows};
use crate::{MAX_KEYS, Span};

/// A call's `chunk` and `key_ranges`.
///
/// Every field is used as it stands. The assembler would keep a register throughout for what it derives from one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Ranges {
    /// An `i32` start and stop for each `[outer, token]`, which are not trusted.
    key_ranges: Rows,
    /// `2^63 / chunk`, rounded up.
    inverse: u64,
    /// The keys in a chunk, or 0.
    chunk: u32,
    /// 0 if the call has neither. Else the highest bit is set, and so are all others if it has [`Self::origin`]s.
    bits: u32,
}

impl Ranges {
    /// A `chunk` holds at least one key. Only dense keys can have `origins`.
    pub fn new(chunk: Option<u32>, key_ranges: Rows, origins: bool) -> Self {
        let bits = match chunk.is_some() || key_ranges.exists() {
            true => 1 << 31 | if origins { u32::MAX } else { 0 },
            false => 0,
        };
        let chunk = chunk.map_or(0, |keys| keys.min(MAX_KEYS));
        Self { key_ranges, inverse: (1u64 << 63).div_ceil(chunk.max(1).into()), chunk, bits }
    }

    /// Whether the call has either.
    pub fn is_active(&self) -> bool {
        self.bits != 0
    }

    /// The number from which a tile counts its keys, given the first that it sees. With that one as 0, its first block is
    /// whole, as in a ragged batch of the same documents.
    pub fn origin<M: Memory>(&self, first: u32, _: M) -> u32 {
        if M::HAS_ORIGINS { first & self.bits } else { 0 }
    }

    /// What is left of `keys` for the query at `[outer, token]` of `q`, which stands at `position`.
    ///
    /// # Safety
    /// That query exists.
    pub unsafe fn narrow(&self, keys: Span, [outer, token]: [u32; 2], position: i32, memory: impl Memory) -> Span {
        let Span { mut start, mut end } = keys;
        if self.chunk != 0 {
            let number = ((u128::from((position as u32) << 1) * u128::from(self.inverse)) >> 64) as u32;
            start = start.max(number * self.chunk);
            end = end.min(if position < 0 { 0 } else { (number + 1) * self.chunk });
        }
        if self.key_ranges.exists() {
            // SAFETY: there are two numbers for each query.
            let own = |side| unsafe { memory.read_clamped(self.key_ranges.at(outer, token, 0), side, u32::MAX) };
            (start, end) = (start.max(own(0)), end.min(own(1)));
        }
        Span::new(start, end)
    }
}
