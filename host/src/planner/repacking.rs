//! Which inputs the repack kernel copies into the workspace, so that a kernel which cannot read them as they are, or only
//! slowly, can run the call.

use fmha_params::table::{self, Family};

use super::cost;
use super::kernel::{Kernel, has_small_runs};
use crate::arch::Arch;
use crate::lowering::Target;
use crate::problem::{Format, Keys, Problem, saturate};

/// The most that the copies of K and V may take together.
const MOST_KEY_BYTES: u64 = 256 << 20;

/// The copies of one call. Each is packed, and holds the same values as its source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Repacking {
    /// An FP8 Q is widened.
    pub queries: bool,
    /// K and V become rows with no pages, and are widened unless the products are FP8.
    pub keys: bool,
}

impl Repacking {
    /// Q is widened wherever no kernel has FP8 products for the call, and where the decode kernel is faster without them.
    pub(super) fn of_queries(problem: &Problem, target: Target) -> Self {
        let families_for = |problem: Problem| {
            let longest = saturate(problem.queries.max_len());
            let runs = move |kernel: Kernel| kernel.can_run(&problem, target.arch, longest);
            table::families(target.arch.into()).iter().filter(move |&&it| Kernel::of(it, &problem).is_some_and(runs))
        };
        let is_faster = |family: &Family| match family {
            Family::Sm90Decode(tiling) => tiling.subtile_rows <= 16 && 2 * problem.head_dim > tiling.qk_dim as usize,
            _ => false,
        };
        let widens = || {
            families_for(*problem).next().is_none()
                || families_for(Problem { fp8_queries: false, ..*problem }).any(is_faster)
        };
        Self { queries: problem.fp8_queries && widens(), keys: false }
    }

    /// These copies and one of K and V, if that spares the attention kernel some work. `is_only_pass` says that no other
    /// kernel needs Q as it is here.
    ///
    /// Whether a sequence is copied depends on the batch, so a batch-invariant call makes none. Ampere's threads copy the
    /// keys anyway.
    pub(super) fn with_keys(self, problem: &Problem, target: Target, is_only_pass: bool) -> Option<Self> {
        let spares_queries =
            is_only_pass && !problem.transposed_v && !Self::of_queries(&unpaged(problem), target).queries;
        let repacking = Self { queries: self.queries && !spares_queries, keys: true };
        // Only the offsets of ragged queries can divide the sequences between two passes.
        let repacking = match repacking.holds_all(problem) {
            true => repacking,
            false if problem.queries.are_ragged() && has_lengths(problem) => Self { keys: true, ..self },
            false => return None,
        };
        let helps = repacking.widens_keys(problem) || has_small_runs(problem) || problem.transposed_v;
        let may_copy = target.arch != Arch::Sm80 && !problem.k_rope && !problem.batch_invariant;
        (helps && may_copy && repacking.room(problem) != 0).then_some(repacking)
    }

    /// The problem that the attention kernel then has, as the planner sees it. Sequences of a copy that
    /// [is packed](Self::packs) count as padded, since its size says nothing of their lengths.
    pub fn applied_to(self, problem: &Problem) -> Problem {
        let rest = Problem { fp8_queries: problem.fp8_queries && !self.queries, ..*problem };
        let format = if self.widens_keys(problem) { Format::Plain } else { problem.format };
        if self.keys { Problem { format, transposed_v: false, ..unpaged(&rest) } } else { rest }
    }

    pub fn widens_keys(self, problem: &Problem) -> bool {
        self.keys && problem.format == Format::Fp8 && (self.queries || !problem.fp8_queries)
    }

    /// Whether the sequences are laid end to end by their lengths on the device, and become ragged keys.
    pub fn packs(self, problem: &Problem) -> bool {
        self.keys && has_lengths(problem)
    }

    /// The tokens that the copies of K and V have room for.
    pub fn room(self, problem: &Problem) -> u64 {
        if self.keys { stored_tokens(problem).min(MOST_KEY_BYTES / self.token_bytes(problem)) } else { 0 }
    }

    /// Whether that is enough, whatever the lengths.
    pub fn holds_all(self, problem: &Problem) -> bool {
        self.room(problem) == stored_tokens(problem)
    }

    /// The bytes of a row in the copy of K, and in that of V.
    pub fn row_bytes(self, problem: &Problem) -> [u64; 2] {
        let size = if problem.format == Format::Fp8 && !self.widens_keys(problem) { 1 } else { 2 };
        [problem.head_dim, if problem.k_as_v { 0 } else { problem.v_dim }].map(|dim| size * dim as u64)
    }

    fn token_bytes(self, problem: &Problem) -> u64 {
        self.row_bytes(problem).iter().sum::<u64>() * problem.kv_heads as u64
    }

    /// What the copy of K and V takes, by the cost model, if it is of so many `sequences`.
    pub(super) fn clocks(self, problem: &Problem, sequences: usize, target: Target) -> f64 {
        let seen = problem.device_mask().reach(saturate(problem.queries.max_len()), problem.keys.capacity());
        let tokens = if has_lengths(problem) { sequences as u64 * u64::from(seen) } else { stored_tokens(problem) };
        let written = tokens as f64 * self.token_bytes(problem) as f64;
        cost::of_copy(written * if self.widens_keys(problem) { 1.5 } else { 2.0 }, target.sm_count)
    }
}

/// Whether its sequences have room for more keys than they may turn out to have.
fn has_lengths(problem: &Problem) -> bool {
    matches!(problem.keys, Keys::Paged { .. }) || matches!(problem.keys, Keys::Dense { .. }) && problem.kv_lens
}

/// The most keys that all sequences have together.
fn stored_tokens(problem: &Problem) -> u64 {
    match problem.keys {
        Keys::Ragged { total, .. } => total as u64,
        keys => problem.queries.batch() as u64 * u64::from(keys.capacity()),
    }
}

fn unpaged(problem: &Problem) -> Problem {
    let Keys::Paged { .. } = problem.keys else { return *problem };
    Problem {
        keys: Keys::Dense { len: problem.keys.capacity() as usize },
        kv_lens: true,
        page_indices: None,
        ..*problem
    }
}
