//! How one kernel cuts a call into tiles, and how many blocks of keys those may have.

use fmha_params::kv::tma::run_rows;
use fmha_params::ops::plan::FEW_QUERIES;
use fmha_params::pipeline::{Divisors, Schedule};
use fmha_params::{Divisor, Span};

use super::kernel::Kernel;
use crate::DType;
use crate::lowering::Target;
use crate::problem::{Format, Keys, Problem, Selection, saturate};

/// The keys between the fixed boundaries of a batch-invariant call.
const INVARIANT_KEYS: u32 = 2048;

/// A call, as one kernel would run it.
pub(super) struct Tiles<'a> {
    pub problem: &'a Problem,
    pub kernel: Kernel,
    pub target: Target,
    /// All of the schedule that does not depend on the order.
    pub schedule: Schedule,
    /// The CTAs that run at once.
    pub slots: u32,
    /// The sequences that the tile scheduler sees. Where keys are listed, each token is one.
    pub sequences: u32,
    /// The queries of the longest, if `max_len` is true.
    pub queries: u32,
    /// The most blocks that a tile can have.
    pub blocks: u32,
    /// The most blocks that one accumulator may sum.
    pub segment_blocks: u32,
}

impl<'a> Tiles<'a> {
    /// For the sequences with `query_lens`, of which none should be longer than `longest`.
    pub fn new(problem: &'a Problem, kernel: Kernel, target: Target, query_lens: Span, longest: u32) -> Self {
        let is_listed = problem.keys.are_listed();
        let sequences = saturate(if is_listed { problem.queries.tokens() } else { problem.queries.batch() }).max(1);
        let queries = if is_listed { 1 } else { longest };
        let page_size = if let Keys::Paged { page_size, .. } = problem.keys { saturate(page_size) } else { 0 };
        let mut schedule = Schedule {
            query_lens,
            // Each CTA of a pair that shares its products loads half of a block's keys.
            run_rows: run_rows(kernel.keys / kernel.family.ctas_per_tile(), page_size),
            // Where a row's tile starts decides where its keys are cut, so that must not depend on the batch.
            ..pack_gqa(problem, kernel, if problem.batch_invariant { 1 } else { queries })
        };
        schedule.reads_keys_once = match problem.keys {
            Keys::Gathered { .. } => problem.queries.max_len() == 1,
            _ => queries <= schedule.tile_tokens && schedule.tile_heads == schedule.group,
        };
        let mut tiles = Self {
            problem,
            kernel,
            target,
            schedule,
            slots: target.slots(kernel.family) / kernel.family.ctas_per_tile(),
            sequences,
            queries,
            blocks: 0,
            segment_blocks: segment_keys(problem) / kernel.keys,
        };
        tiles.blocks = tiles.most_blocks();
        tiles
    }

    fn most_blocks(&self) -> u32 {
        let (problem, tokens, keys) = (self.problem, self.schedule.tile_tokens, self.kernel.keys);
        let Keys::Gathered { pool: first, .. } = problem.keys else {
            return problem.device_mask().reach(tokens, problem.keys.capacity()).div_ceil(keys).max(1);
        };
        let entries = problem.keys.pools().map(|pool| match pool.selection {
            Selection::Listed { .. } | Selection::Logical { .. } => pool.capacity(),
            Selection::Window { len, .. } => pool.capacity().min(saturate(len) + tokens - 1),
            Selection::Compressed { ratio, .. } => pool.capacity().min(first.capacity() / saturate(ratio)),
        });
        entries.map(|entries| entries.div_ceil(keys)).sum::<u32>().max(1)
    }

    pub fn is_sparse(&self) -> bool {
        self.kernel.family.tiling().is_none()
    }

    /// Whether only the device knows about how many keys a tile has.
    pub fn keys_vary(&self) -> bool {
        match self.problem.keys {
            Keys::Dense { .. } => self.problem.kv_lens || self.problem.key_ranges && self.queries <= FEW_QUERIES,
            // A window beside a list is taken to be full, as it is in all but the first tokens of a sequence.
            keys if keys.are_listed() => keys.pools().filter_map(|pool| pool.selection.list()).any(|(_, lens)| lens),
            _ => true,
        }
    }

    /// Whether only the device knows how many tiles a sequence has.
    pub fn queries_vary(&self) -> bool {
        self.problem.queries.are_ragged() && !self.problem.keys.are_listed()
    }

    /// The most tiles that there can be, even if `max_len` is not true.
    pub fn most(&self) -> u64 {
        let (sequences, size) = (u64::from(self.sequences), u64::from(self.schedule.tile_tokens));
        let tokens = self.problem.queries.tokens() as u64;
        let token_tiles = match self.queries_vary() {
            true => tokens.min((tokens + sequences * (size - 1)) / size),
            false => sequences * u64::from(self.queries).div_ceil(size),
        };
        token_tiles * u64::from(self.schedule.head_tiles)
    }

    /// The most rows that a tile can have, likewise.
    pub fn rows(&self) -> u32 {
        self.schedule.tile_rows(self.problem.queries.extents()[1])
    }

    /// The bytes of one KV head in a block.
    pub fn block_bytes(&self) -> u32 {
        let Problem { head_dim, v_dim, k_as_v, format, .. } = *self.problem;
        let channels = saturate(head_dim + if k_as_v { 0 } else { v_dim });
        self.kernel.keys * channels * if format == Format::Fp8 { 1 } else { 2 }
    }
}

/// Whether a sequence can have few queries and many keys. If that is wrongly denied, it only runs on larger tiles.
pub(super) fn may_hold_decodes(problem: &Problem) -> bool {
    let queries = problem.queries;
    let all_but_one = queries.max_len().saturating_mul(queries.batch().saturating_sub(1));
    let least = queries.tokens().saturating_sub(all_but_one);
    let is_self_attention = matches!(problem.keys, Keys::Ragged { total, .. } if total == queries.tokens());
    queries.are_ragged() && least <= FEW_QUERIES as usize && !is_self_attention
}

/// The keys of a segment. The errors that grow with a sum's length stay under a tenth of the tolerance at these.
fn segment_keys(problem: &Problem) -> u32 {
    match problem.keys {
        Keys::Dense { .. } | Keys::Ragged { .. } | Keys::Paged { .. }
            if problem.batch_invariant && problem.splits.is_none() =>
        {
            INVARIANT_KEYS
        }
        _ if problem.dtype == DType::F16 => 1 << 15,
        _ => 1 << 17,
    }
}

/// GQA packing: the tiles that cover so many `tokens` in the fewest, with as many heads to a tile as that allows.
pub(super) fn pack_gqa(problem: &Problem, kernel: Kernel, tokens: u32) -> Schedule {
    let (heads, group) = (saturate(problem.heads), saturate(problem.heads / problem.kv_heads));
    let with = |tile_heads: u32| {
        // A token's list is its own.
        let subtile_tokens = if problem.keys.are_listed() { 1 } else { kernel.subtile_rows / tile_heads };
        let (tile_tokens, head_tiles) = (subtile_tokens * kernel.subtiles, heads / tile_heads);
        let by = Divisors {
            group: Divisor::new(group),
            tile_heads: Divisor::new(tile_heads),
            tile_tokens: Divisor::new(tile_tokens),
            columns: Divisor::new(head_tiles),
        };
        Schedule { group, tile_heads, subtile_tokens, tile_tokens, head_tiles, by, ..Schedule::default() }
    };
    let tiles = |packing: &Schedule| u64::from(packing.head_tiles) * u64::from(tokens.div_ceil(packing.tile_tokens));
    let divisors = (2..=group.min(kernel.subtile_rows)).filter(|count| group.is_multiple_of(*count));
    // A ragged batch may hold short sequences too, which fill a tile only if all their heads share it.
    let spare = if problem.queries.are_ragged() || problem.batch_invariant { 8 } else { u64::MAX };
    // Stream-K runs a sequence's head tiles side by side, but its token tiles in turn, each with a trip to DRAM.
    let is_draft = problem.queries.tokens() == problem.queries.batch() * tokens as usize && tokens <= FEW_QUERIES;
    let splits_tokens = |packing: &Schedule| is_draft && !problem.keys.are_listed() && packing.tile_tokens < tokens;
    divisors.map(with).fold(with(1), |best, wider| {
        let is_as_good = tiles(&wider) <= tiles(&best) + tiles(&best) / spare;
        if is_as_good && !(splits_tokens(&wider) && tiles(&wider) >= tiles(&best)) { wider } else { best }
    })
}
