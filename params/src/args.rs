//! The arguments of attention over dense, ragged or paged keys, on every architecture.

use crate::mask::Mask;
use crate::schedule::Schedule;
use crate::scoring::{Scoring, Units};
use crate::{MAX_KEYS, Span};

/// A tensor of rows `[outer, token, head]`, where `outer` is the batch or the page.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rows {
    /// The first row.
    pub address: u64,
    /// The strides of the three dimensions.
    pub strides: [u64; 3],
}

impl Rows {
    /// Whether the tensor was given.
    pub fn exists(self) -> bool {
        self.address != 0
    }

    /// The address of one row.
    pub fn at(self, outer: u32, token: u32, head: u32) -> u64 {
        let [outer_stride, token_stride, head_stride] = self.strides;
        self.address + u64::from(outer) * outer_stride + u64::from(token) * token_stride + u64::from(head) * head_stride
    }
}

/// An optional `f32` for each head.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PerHead {
    /// The first head's value.
    pub address: u64,
    /// 0 where all heads share one value.
    pub stride: u64,
}

impl PerHead {
    /// Whether the tensor was given.
    pub fn exists(self) -> bool {
        self.address != 0
    }

    /// The address of one head's value.
    pub fn at(self, head: u32) -> u64 {
        self.address + u64::from(head) * self.stride
    }
}

/// How long the sequences are. Lengths on the device are not trusted: each is clamped to its tensor.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    /// `i32[size + 1]`, for ragged queries.
    pub cu_seqlens_q: u64,
    /// `i32[size + 1]`, for ragged keys.
    pub cu_seqlens_k: u64,
    /// `i32[size]`.
    pub kv_lens: u64,
    /// The number of sequences.
    pub size: u32,
    /// Query tokens in a sequence, or in all of them if they are ragged.
    pub q_tokens: u32,
    /// The keys that a sequence has room for, or all of them if they are ragged.
    pub kv_tokens: u32,
}

/// Reads an `i32` of device memory.
pub trait Memory: Copy {
    /// Element `index` of the array at `address`.
    fn read(self, address: u64, index: u32) -> i32;

    /// The same, brought into `0..=most`.
    fn read_clamped(self, address: u64, index: u32, most: u32) -> u32 {
        (self.read(address, index).max(0) as u32).min(most)
    }
}

impl Batch {
    /// Whether any length is read on the device.
    pub fn has_device_lengths(&self) -> bool {
        self.cu_seqlens_q | self.cu_seqlens_k | self.kv_lens != 0
    }

    /// Where a sequence's queries lie along the token dimension of `q`.
    pub fn queries(&self, sequence: u32, memory: impl Memory) -> Span {
        tokens_of(sequence, self.cu_seqlens_q, self.q_tokens, memory)
    }

    /// Where a sequence's keys lie along the token dimension of `k`.
    pub fn keys(&self, sequence: u32, memory: impl Memory) -> Span {
        let room = tokens_of(sequence, self.cu_seqlens_k, self.kv_tokens, memory);
        let most = room.len().min(MAX_KEYS);
        let count = if self.kv_lens == 0 { most } else { memory.read_clamped(self.kv_lens, sequence, most) };
        Span::new(room.start, room.start + count)
    }
}

fn tokens_of(sequence: u32, cu_seqlens: u64, tokens: u32, memory: impl Memory) -> Span {
    if cu_seqlens == 0 {
        return Span::new(0, tokens);
    }
    let [start, end] = [sequence, sequence + 1].map(|index| memory.read_clamped(cu_seqlens, index, tokens));
    Span::new(start, end)
}

/// The page table of a paged cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pages {
    /// `i32[batch, max_pages]`; absent if the keys are not paged.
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
    /// In the pools of a [`Gathered`](crate::gathered::Gathered) call.
    Gathered,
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

/// Where the results go.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Outputs {
    /// 16-bit rows, or `f32` ones if they are unnormalised.
    pub out: Rows,
    /// Optional.
    pub lse: Rows,
    /// Optional; the row's true maximum.
    pub row_max: Rows,
    /// Optional.
    pub row_sum: Rows,
    /// Joins the denominator when a row is normalised.
    pub sink: PerHead,
    /// Whether `out` is left as the weighted sum.
    pub unnormalised: bool,
}

/// The argument of an attention kernel and of the combine kernel that may follow it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "each field is described by its type")]
pub struct Args {
    pub q: Rows,
    pub k: Operand,
    pub v: Operand,
    pub outputs: Outputs,
    pub batch: Batch,
    pub pages: Pages,
    pub scoring: Scoring,
    pub units: Units,
    pub mask: Mask,
    pub schedule: Schedule,
}

/// A TMA descriptor, encoded by the driver. The build raises its parameter's alignment to the 64 that TMA needs.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug)]
pub struct TensorMap(pub [u8; 128]);

/// K or V as `[channel, token, head, outer]`, with boxes of one slab by three heights.
///
/// Whole blocks move in runs. A block of V that holds rows which nobody sees is put together from smaller boxes
/// instead, those rows being fetched from out of range, so that they arrive as zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct KeyMaps {
    /// [`run_rows`] rows.
    pub run: TensorMap,
    /// [`piece_rows`] rows.
    pub piece: TensorMap,
    /// One row.
    pub row: TensorMap,
}

/// The most rows of a block of `keys` that are sure to lie in one page. `page_size` is 0 for keys that are not paged.
pub fn run_rows(keys: u32, page_size: u32) -> u32 {
    let (mut a, mut b) = (keys, page_size);
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

/// The height of the boxes that make up a block with unseen rows.
pub fn piece_rows(run_rows: u32) -> u32 {
    1 << run_rows.trailing_zeros().min(3)
}

/// The first argument of an attention kernel that uses TMA; [`Args`] is the second.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Maps {
    /// `[channel, head, token, outer]`, with a box of one slab of one panel.
    pub q: TensorMap,
    /// Like `q`. Not used for an unnormalised output.
    pub out: TensorMap,
    /// The keys.
    pub k: KeyMaps,
    /// The values.
    pub v: KeyMaps,
}
