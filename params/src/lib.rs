//! What the host and the kernels must agree on, as plain data and pure functions.
//!
//! The crate is compiled twice, for the CPU and for the GPU, so whatever is proved of it in a CPU test holds in the
//! kernels too. Addresses are device addresses, strides count bytes, and an address of 0 means "absent".
#![no_std]
#![forbid(unsafe_code)]

pub mod args;
pub mod bundle;
pub mod decode;
pub mod few;
pub mod gathered;
pub mod layout;
pub mod mask;
pub mod rowwise;
pub mod schedule;
pub mod scoring;
pub mod sm100;
pub mod sm80;
pub mod sm90;
pub mod table;
pub mod transposed;
pub mod variant;
pub mod wide;

/// The most keys that one sequence may have.
pub const MAX_KEYS: u32 = 1 << 24;

/// The quotient and the remainder, for a `divisor` that a plan has made positive. `/` would check it for zero, and
/// that way out of a loop keeps the assembler from seeing that a warp stays together.
pub fn divide(dividend: u32, divisor: u32) -> (u32, u32) {
    let divisor = divisor.max(1);
    (dividend / divisor, dividend % divisor)
}

/// A half-open range of indices. Unlike `Range` it is `Copy` and has a fixed layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first index.
    pub start: u32,
    /// One past the last index; never below `start`.
    pub end: u32,
}

impl Span {
    /// The indices from `start` up to `end`, or none if `end` comes first.
    pub fn new(start: u32, end: u32) -> Self {
        Self { start, end: end.max(start) }
    }

    /// How many indices it holds.
    pub fn len(self) -> u32 {
        self.end - self.start
    }

    /// Whether it holds none.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// Whether it holds `index`.
    pub fn contains(self, index: u32) -> bool {
        index.wrapping_sub(self.start) < self.len()
    }

    /// How many of the `count` indices from `first` on it holds.
    pub fn overlap(self, first: u32, count: u32) -> u32 {
        Self::new(self.start.max(first), self.end.min(first + count)).len()
    }
}
