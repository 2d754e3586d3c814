//! The sequences of a call.

use super::scheduler::Warp;
use crate::tensor::Memory;
use crate::{MAX_KEYS, Span};

/// How long the sequences are. Lengths on the device are not trusted: each is clamped to its tensor.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    /// `i32[size + 1]`, for ragged queries.
    pub cu_seqlens_q: u64,
    /// `i32[size + 1]`, for ragged keys or for page lists.
    pub cu_seqlens_k: u64,
    /// `i32[size]`.
    pub kv_lens: u64,
    /// The number of sequences.
    pub size: u32,
    /// Query tokens in a sequence, or in all of them if they are ragged.
    pub q_tokens: u32,
    /// The keys that a sequence has room for, or all of them if they are ragged.
    pub kv_tokens: u32,
    /// What `cu_seqlens_k` counts.
    pub key_offsets: KeyOffsets,
}

/// How two of the offsets in [`Batch::cu_seqlens_k`] bound a sequence's keys.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyOffsets {
    /// The largest offset.
    pub most: u32,
    /// The keys from one offset to the next: 1, or a page.
    pub unit: u32,
    /// The most units in a sequence.
    pub capacity: u32,
    /// How many of a sequence's last keys `kv_lens` counts: a page, or `u32::MAX` for all.
    pub counted: u32,
}

impl KeyOffsets {
    /// Those of so many ragged keys.
    pub fn ragged(total: u32) -> Self {
        Self { most: total, unit: 1, capacity: MAX_KEYS, counted: u32::MAX }
    }
}

impl Batch {
    /// Whether any length is read on the device.
    pub fn has_device_lengths(&self) -> bool {
        self.cu_seqlens_q | self.cu_seqlens_k | self.kv_lens != 0
    }

    /// Where a sequence's queries lie along the token dimension of `q`. One past the last counts as the last.
    pub fn queries(&self, sequence: u32, memory: impl Memory) -> Span {
        let sequence = sequence.min(self.size - 1);
        self.between([sequence, sequence + 1], self.cu_seqlens_q, self.q_tokens, memory)
    }

    /// Where the queries of all sequences lie, in a ragged `q`.
    pub fn all_queries(&self, memory: impl Memory) -> Span {
        self.between([0, self.size], self.cu_seqlens_q, self.q_tokens, memory)
    }

    /// Where a sequence's keys lie along the token dimension of `k`, likewise. With page lists, the span starts at
    /// its first entry of them.
    pub fn keys(&self, sequence: u32, memory: impl Memory) -> Span {
        let sequence = sequence.min(self.size - 1);
        let (start, uncounted, most) = if self.cu_seqlens_k == 0 {
            (0, 0, self.kv_tokens)
        } else {
            let KeyOffsets { most, unit, capacity, counted } = self.key_offsets;
            let units = self.between([sequence, sequence + 1], self.cu_seqlens_k, most, memory);
            let room = units.len().min(capacity) * unit;
            (units.start, room.saturating_sub(counted), room.min(counted))
        };
        // SAFETY: there is a length for each sequence.
        let count = if self.kv_lens == 0 { most } else { unsafe { memory.read_clamped(self.kv_lens, sequence, most) } };
        Span { start, end: start + uncounted + count }
    }

    /// The sequence that holds a `token` of a ragged `q`. Each lane tries one offset, so two trips serve over a thousand.
    pub fn sequence_of<W: Warp>(&self, token: u32, warp: W) -> u32 {
        let (mut first, mut count) = (0, self.size);
        while count > 1 {
            count = count.div_ceil(W::LANES + 1);
            let own = first + (warp.lane() + 1) * count;
            // SAFETY: there is an offset for each sequence, and one more.
            let start = unsafe { warp.read_clamped(self.cu_seqlens_q, own.min(self.size), self.q_tokens) };
            first += count * warp.sum(u32::from((own < self.size) & (start <= token)));
        }
        first
    }

    /// How many of a sequence's `kv_lens` keys there are up to that of a `token` of `q`, its own included.
    pub fn keys_through(&self, sequence: u32, token: u32, memory: impl Memory) -> u32 {
        // SAFETY: there is a length for each sequence.
        let all = unsafe { memory.read_clamped(self.kv_lens, sequence.min(self.size - 1), self.kv_tokens) };
        all.saturating_sub(self.queries(sequence, memory).end.saturating_sub(token + 1))
    }

    /// The `tokens` between two of the batch's offsets `cu_seqlens`, or all if it has none.
    fn between(&self, offsets: [u32; 2], cu_seqlens: u64, tokens: u32, memory: impl Memory) -> Span {
        if cu_seqlens == 0 {
            return Span::new(0, tokens);
        }
        // SAFETY: there is an offset for each sequence, and one more.
        let [start, end] = offsets.map(|index| unsafe { memory.read_clamped(cu_seqlens, index, tokens) });
        Span::new(start, end)
    }
}
