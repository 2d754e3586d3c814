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
    /// K and V are taken out of their pages, and widened unless the products are FP8.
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

    /// The copies that include one of K and V, if that spares the attention kernel some work and has room.
    ///
    /// The room depends on the batch, so a batch-invariant call makes none. Ampere's threads copy the keys anyway.
    pub(super) fn with_keys(problem: &Problem, target: Target) -> Option<Self> {
        if target.arch == Arch::Sm80 {
            return None;
        }
        let unpaged = Self { queries: false, keys: true }.applied_to(problem);
        let repacking = Self { keys: true, ..Self::of_queries(&unpaged, target) };
        let helps = repacking.widens_keys(problem) || has_small_runs(problem);
        let fits = (1..=MOST_KEY_BYTES).contains(&repacking.key_bytes(problem).iter().sum());
        (helps && fits && !(problem.transposed_v || problem.k_rope || problem.batch_invariant)).then_some(repacking)
    }

    /// The problem that the attention kernel then has.
    pub fn applied_to(self, problem: &Problem) -> Problem {
        let mut rest = Problem { fp8_queries: problem.fp8_queries && !self.queries, ..*problem };
        if self.widens_keys(problem) {
            (rest.format, rest.has_widened_keys) = (Format::Plain, true);
        }
        if self.keys && matches!(problem.keys, Keys::Paged { .. }) {
            (rest.keys, rest.kv_lens) = (Keys::Dense { len: problem.keys.capacity() as usize }, true);
            rest.page_indices = None;
        }
        rest
    }

    pub fn widens_keys(self, problem: &Problem) -> bool {
        self.keys && problem.format == Format::Fp8 && (self.queries || !problem.fp8_queries)
    }

    /// The sequences in the copy of K, and the tokens of each. Ragged keys are copied as one sequence.
    pub fn key_extents(problem: &Problem) -> [u64; 2] {
        match problem.keys {
            Keys::Ragged { total, .. } => [1, total as u64],
            keys => [problem.queries.batch() as u64, keys.capacity().into()],
        }
    }

    /// The bytes of a row in the copy of K, and in that of V.
    pub fn row_bytes(self, problem: &Problem) -> [u64; 2] {
        let size = if problem.format == Format::Fp8 && !self.widens_keys(problem) { 1 } else { 2 };
        [problem.head_dim, if problem.k_as_v { 0 } else { problem.v_dim }].map(|dim| size * dim as u64)
    }

    /// The bytes of K's copy, and of V's. They saturate far above any that is made.
    fn key_bytes(self, problem: &Problem) -> [u64; 2] {
        let [sequences, tokens] = Self::key_extents(problem);
        let rows = (sequences * tokens).min(MOST_KEY_BYTES) * problem.kv_heads as u64;
        self.row_bytes(problem).map(|bytes| if self.keys { rows * bytes } else { 0 })
    }

    /// What the copy of K and V takes, by the cost model.
    pub(super) fn clocks(self, problem: &Problem, target: Target) -> f64 {
        let written: u64 = self.key_bytes(problem).iter().sum();
        let read = if self.widens_keys(problem) { written / 2 } else { written };
        if self.keys { cost::of_copy(read + written, target.sm_count) } else { 0.0 }
    }
}
