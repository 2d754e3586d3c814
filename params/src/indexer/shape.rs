//! Threads and shared memory of the indexer's kernels.

use super::{BLOCK, DIM, EXCHANGE_BYTES, HEADS, HISTOGRAM_BYTES, MAX_TOPK, SELECTORS};
use crate::Divisor;
use crate::arch::{Arch, Footprint, SHARED_LIMIT};
use crate::kv::Record;

/// How the keys are stored. Queries are bf16 with the first, and else e4m3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFormat {
    /// Rows of bf16.
    Bf16,
    /// [`Record::FP8_INDEX`].
    Fp8,
    /// [`Record::FP4_INDEX`].
    Fp4,
}

impl KeyFormat {
    /// The bytes of a key without its scales.
    pub const fn data_bytes(self) -> u32 {
        match self {
            Self::Bf16 => 2 * DIM,
            Self::Fp8 => Record::FP8_INDEX.data_bytes(),
            Self::Fp4 => Record::FP4_INDEX.data_bytes(),
        }
    }

    /// The end of a kernel's name.
    pub const fn suffix(self) -> &'static str {
        match self {
            Self::Bf16 => "",
            Self::Fp8 => "_fp8",
            Self::Fp4 => "_fp4",
        }
    }
}

/// The blocks that a selecting warp takes at once. Ampere has no room for the scores of more than one.
pub const fn blocks_at_once(arch: Arch) -> u32 {
    if matches!(arch, Arch::Sm80) { 1 } else { 4 }
}

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Whose products it scores with.
    pub arch: Arch,
    /// Its keys.
    pub format: KeyFormat,
    /// Whether a tile is always one row. Such a kernel has less code to fetch before its first score.
    pub is_decode: bool,
}

/// Where things lie in shared memory. The candidates follow the last stage of keys.
#[derive(Clone, Copy, Debug)]
pub struct SharedPlan {
    /// A tile's queries.
    pub queries: u32,
    /// The ring of scores.
    pub scores: u32,
    /// A histogram for each row, with bins for each of its warps.
    pub histograms: u32,
    /// An `f32` for each head of each row.
    pub weights: u32,
    /// The exchanges of each row's warps, and that of the loaders.
    pub exchanges: u32,
    /// Barriers, the queue of work and small tables.
    pub control: u32,
    /// The ring of keys.
    pub keys: u32,
}

/// How a call shares out what the [`SharedPlan`] leaves.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Rows in a tile: 1, 2 or 4.
    pub rows: Divisor,
    /// Stages of keys: a multiple of the scoring warpgroups, so that each stage is always the same one's.
    pub stages: u32,
    /// The candidates that a row has room for, at 8 bytes each.
    pub capacity: u32,
}

impl Shape {
    /// The room of [`SharedPlan::control`].
    pub const CONTROL_BYTES: u32 = 1280;

    /// A row's scores of a block, and as much more as keeps a warp's stores to four rows in different banks.
    pub const SCORE_ROW_BYTES: u32 = 4 * BLOCK + 32;

    const fn is_ampere(self) -> bool {
        matches!(self.arch, Arch::Sm80)
    }

    /// Whether the products take e4m3, and not bf16.
    pub const fn has_fp8_products(self) -> bool {
        !self.is_ampere() && !matches!(self.format, KeyFormat::Bf16)
    }

    /// The most rows in a tile: 32 KiB of queries.
    pub const fn rows(self) -> u32 {
        match self.is_decode {
            true => 1,
            false if self.has_fp8_products() => 4,
            false => 2,
        }
    }

    /// Whether a tile of four rows takes half of each score from 16 more columns of the products.
    pub const fn has_linear_half(self) -> bool {
        matches!(self.arch, Arch::Sm90) && self.rows() == 4
    }

    /// The warpgroups that score, taking the blocks in turn.
    pub const fn scorers(self) -> u32 {
        match self.format {
            _ if self.is_ampere() => 1,
            // Widening keeps two from filling the issue slots, and one row leaves registers for a third.
            KeyFormat::Fp4 if self.is_decode => 3,
            _ => 2,
        }
    }

    /// The most stages of keys.
    pub const fn max_stages(self) -> u32 {
        SELECTORS + 4 * self.scorers()
    }

    /// Stages of scores. They let the scorers go on while a row's candidates are thinned out.
    pub const fn score_stages(self) -> u32 {
        (SELECTORS * blocks_at_once(self.arch)).next_multiple_of(self.scorers())
    }

    /// The keys that the selectors of one of a tile's `rows` take at once.
    const fn step(self, rows: u32) -> u32 {
        SELECTORS / rows * blocks_at_once(self.arch) * BLOCK
    }

    /// A block of keys and then a word of scales for each, up to the alignment of a tile.
    pub const fn stage_bytes(self) -> u32 {
        BLOCK * self.format.data_bytes() + 1024
    }

    /// Its threads and shared memory.
    pub const fn footprint(self) -> Footprint {
        let shared_bytes = if self.is_ampere() { 99 * 1024 } else { SHARED_LIMIT };
        Footprint { threads: 128 * (2 + self.scorers()), shared_bytes, ctas_per_sm: 1 }
    }

    /// Its shared memory.
    pub const fn shared_plan(self) -> SharedPlan {
        let scores = 32 * 1024 + if self.has_linear_half() { 16 * DIM } else { 0 };
        let histograms = scores + self.score_stages() * self.rows() * Self::SCORE_ROW_BYTES;
        let weights = histograms + SELECTORS * HISTOGRAM_BYTES;
        let exchanges = weights + self.rows() * HEADS * 4;
        let control = exchanges + (self.rows() + 1) * EXCHANGE_BYTES;
        let keys = (control + Self::CONTROL_BYTES).next_multiple_of(1024);
        SharedPlan { queries: 0, scores, histograms, weights, exchanges, control, keys }
    }

    /// The sizes for sequences of up to `tokens` queries, which choose `topk` keys each.
    pub fn sizes(self, tokens: u32, topk: u32) -> Sizes {
        /// The candidates beyond `topk` that a row would like room for, and that it must have room for.
        const SPARE: [u32; 2] = [1536, 384];
        let room = self.footprint().shared_bytes - self.shared_plan().keys;
        let stages = |bytes: u32| (bytes / self.stage_bytes()).min(self.max_stages()) / self.scorers() * self.scorers();
        let least_stages = if self.has_fp8_products() { 4 } else { stages(34 * 1024 * self.scorers()) };
        let mut rows = tokens.clamp(1, self.rows()).next_power_of_two();
        loop {
            let [wanted, least] =
                SPARE.map(|spare| (topk + spare.max(self.step(rows) + BLOCK / 2)).next_multiple_of(4));
            let capacity = wanted.min((room - least_stages * self.stage_bytes()) / (8 * rows) / 4 * 4);
            if capacity >= least {
                return Sizes { rows: Divisor::new(rows), stages: stages(room - 8 * rows * capacity), capacity };
            }
            rows /= 2;
        }
    }
}

/// Threads and shared memory of the merge kernel, whose CTA takes one row.
pub struct MergePlan;

impl MergePlan {
    /// Its warps.
    pub const WARPS: u32 = 16;
    /// After its histogram in shared memory, the numbers of the chunks that are worth reading.
    pub const CHUNKS: u32 = Self::WARPS * HISTOGRAM_BYTES;
    /// The places of the chosen keys.
    pub const CHOSEN: u32 = Self::CHUNKS + 4 * MAX_TOPK;
    /// The warps' exchange.
    pub const EXCHANGE: u32 = Self::CHOSEN + 4 * MAX_TOPK;
    /// A copy of scores that are read more than once.
    pub const COPY: u32 = Self::EXCHANGE + EXCHANGE_BYTES;

    /// How many it has room for.
    pub const fn copied(arch: Arch) -> u32 {
        if matches!(arch, Arch::Sm80) { 8 * MAX_TOPK } else { 16 * MAX_TOPK }
    }

    /// Its launch. No two CTAs fit in an SM of Hopper: they are placed as the first SMs come free, and would take turns
    /// there while others idle.
    pub const fn footprint(arch: Arch) -> Footprint {
        Footprint { threads: 32 * Self::WARPS, shared_bytes: Self::COPY + 4 * Self::copied(arch), ctas_per_sm: 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::{self, Family};

    #[test]
    fn every_topk_fits_every_kernel() {
        for variant in Arch::ALL.into_iter().flat_map(table::variants) {
            let Family::IndexTopk(shape) = variant.family else { continue };
            for (tokens, topk) in (0..6).flat_map(|tokens| (1..=MAX_TOPK).map(move |topk| (tokens, topk))) {
                let Sizes { rows, stages, capacity } = shape.sizes(tokens, topk);
                let end = shape.shared_plan().keys + stages * shape.stage_bytes() + 8 * rows.value() * capacity;
                assert!(stages > 0 && end <= shape.footprint().shared_bytes, "{shape:?}, {tokens}, {topk}");
                assert!(capacity >= topk + shape.step(rows.value()));
            }
        }
    }
}
