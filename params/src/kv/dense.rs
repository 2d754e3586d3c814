//! Dense, ragged and paged K and V.

use crate::tensor::{PerHead, Rows};

/// The page table of a paged cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pages {
    /// `i32[batch, max_pages]`; absent if the keys are not paged. Page lists are one row for all sequences.
    pub table: u64,
    /// The stride between two sequences' rows of the table.
    pub table_stride: u64,
    /// Keys in a page.
    pub size: u32,
    /// Pages in the cache. A page number outside it reads as zeros.
    pub count: u32,
}

/// How K or V is stored.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storage {
    /// Rows of 16-bit channels.
    #[default]
    Plain,
    /// Rows of e4m3 channels.
    Fp8,
    /// 16-bit, with keys contiguous. The token stride of its [`Rows`] is the stride between channels.
    Transposed,
    /// V is K, and is not loaded again.
    SameAsKeys,
    /// In the pools of a [`SparseArgs`](crate::attention::SparseArgs) call.
    Sparse,
    /// Like `Transposed`, in e4m3.
    TransposedFp8,
}

/// K or V.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Operand {
    /// Where it lies.
    pub rows: Rows,
    /// What each KV head's FP8 values are multiplied by.
    pub scale: PerHead,
    /// Its true number of channels.
    pub dim: u32,
    /// Its format.
    pub storage: Storage,
}

impl Operand {
    /// Whether TMA brings its bytes to the warps that dequantise them, on Hopper. It is too slow for shorter runs.
    pub fn is_fp8_in_boxes(&self, run_rows: u32) -> bool {
        (self.storage == Storage::Fp8) & run_rows.is_multiple_of(8)
    }
}

/// MLA's rotary channels, where Q or K keeps them in a second tensor. [`Operand::dim`] counts them either way.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rope {
    /// Q's.
    pub q: Rows,
    /// K's, in its format. K is then V too.
    pub k: Rows,
}

impl Rope {
    /// The first of them: the latent channels come before.
    pub const FIRST: u32 = 512;
    /// How many there are.
    pub const CHANNELS: u32 = 64;
}
