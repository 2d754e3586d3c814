//! The launches of the repack kernel, and the tensors that the attention kernel gets in place of their sources.

use fmha_params::Divisor;
use fmha_params::attention::Args;
use fmha_params::kv::{self, Pages, Storage};
use fmha_params::ops::repack::{Offsets, RepackArgs};
use fmha_params::pipeline::Batch;
use fmha_params::tensor::Rows;

use crate::Operand::{self, CuSeqlensK, CuSeqlensQ, K, KvLens, Q, QRope, QScale, V};
use crate::planner::Repacking;
use crate::problem::{dim_beside, saturate};
use crate::tensors::{Operands, Tensor};
use crate::{Keys, Problem};

/// What each copy is aligned to in the workspace: a line of the caches.
const ALIGNMENT: u64 = 128;
/// See [`RepackArgs::token_bits`].
const TRANSPOSED_TOKEN_BITS: u32 = 4;

/// The copies of a call's inputs, which lie end to end in the workspace.
pub(super) struct Copies {
    /// The caller's.
    pub problem: Problem,
    repacking: Repacking,
    /// As a kernel sees it that reads the caller's K and V, and as one that reads their copies.
    problems: [Problem; 2],
    /// Each copy with no address yet, after who reads it and what it stands for.
    tensors: Vec<(Inputs, Operand, Tensor)>,
}

/// Which of the call's inputs a kernel reads. All have the copy of Q, if there is one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Inputs {
    /// The caller's K and V.
    Given,
    /// Their copies, and the sequences that fit there.
    Copied,
    /// The caller's K and V, and the other sequences.
    LeftOver,
}

impl Inputs {
    pub const ALL: [Self; 3] = [Self::Given, Self::Copied, Self::LeftOver];
}

impl Copies {
    pub fn new(problem: &Problem, repacking: Repacking) -> Self {
        let problems = [false, true].map(|keys| {
            let repacking = Repacking { keys, ..repacking };
            let mut seen = repacking.applied_to(problem);
            if repacking.packs(problem) {
                let (total, max_len) = (repacking.room(problem) as usize, seen.keys.capacity() as usize);
                (seen.keys, seen.kv_lens) = (Keys::Ragged { total, max_len }, false);
            }
            seen
        });
        let copies = Self { problem: *problem, repacking, problems, tensors: Vec::new() };
        Self { tensors: copies.lay_out(), ..copies }
    }

    /// Their room in the workspace, from any address on.
    pub fn bytes(&self) -> u64 {
        ALIGNMENT + self.tensors.iter().map(|(.., tensor)| tensor.span.next_multiple_of(ALIGNMENT)).sum::<u64>()
    }

    pub fn launches(&self) -> usize {
        usize::from(self.repacking.queries) + usize::from(self.repacking.keys)
    }

    /// What pass number `index` reads.
    pub fn inputs_of(&self, index: usize) -> Inputs {
        match index {
            0 if self.repacking.keys => Inputs::Copied,
            1 if self.may_overflow() => Inputs::LeftOver,
            _ => Inputs::Given,
        }
    }

    /// The problem of a kernel that reads those `inputs`.
    pub fn problem_of(&self, inputs: Inputs) -> &Problem {
        &self.problems[usize::from(inputs == Inputs::Copied)]
    }

    /// Its tensors: the caller's, or in place of those the copies from `address` on.
    pub fn tensors_of(&self, inputs: Inputs, tensors: &Operands, mut address: u64) -> Operands {
        let mut replaced = tensors.clone();
        for &(reader, operand, tensor) in &self.tensors {
            address = address.next_multiple_of(ALIGNMENT);
            if reader == inputs || reader == Inputs::Given {
                replaced[operand] = Tensor { address, ..tensor };
            }
            address += tensor.span;
        }
        if inputs == Inputs::Copied && self.repacking.packs(&self.problem) {
            replaced[KvLens] = Tensor::ABSENT;
        }
        replaced
    }

    /// The argument of each launch, given those of attention on the caller's tensors and on the copies, and the offsets of
    /// the queries that are `left_over`.
    pub fn arguments(&self, given: &Args, copied: &Args, left_over: u64) -> impl Iterator<Item = RepackArgs> + use<> {
        let (problem, repacking) = (&self.problem, self.repacking);
        let queries = repacking.queries.then(|| {
            let source = |rows, dim| kv::Operand { rows, dim: saturate(dim), ..given.k };
            let [first, rope] = self.query_dims();
            let (sources, targets) = ([source(given.q, first), source(given.rope.q, rope)], [copied.q, copied.rope.q]);
            RepackArgs {
                scales: [given.score_mod.head_scale, copied.score_mod.head_scale],
                scale_count: saturate(problem.kv_heads),
                ..all_rows(sources, targets, problem.queries.extents(), problem.heads, true)
            }
        });
        let keys = repacking.keys.then(|| {
            let sources = [given.k, if problem.k_as_v { kv::Operand::default() } else { given.v }];
            let (targets, widens) = ([copied.k.rows, copied.v.rows], repacking.widens_keys(problem));
            let all = RepackArgs {
                token_bits: if problem.transposed_v { TRANSPOSED_TOKEN_BITS } else { 0 },
                ..all_rows(sources, targets, self.key_extents(), problem.kv_heads, widens)
            };
            if !repacking.packs(problem) {
                return all;
            }
            let [fitting_queries, other_queries] =
                if self.may_overflow() { [copied.batch.cu_seqlens_q, left_over] } else { [0; 2] };
            RepackArgs {
                offsets: Offsets { keys: copied.batch.cu_seqlens_k, fitting_queries, other_queries },
                batch: given.batch,
                least_queries: copied.schedule.query_lens.start.max(1),
                mask: given.mask,
                pages: given.pages,
                page_size: Divisor::new(if given.pages.table == 0 { given.batch.kv_tokens } else { given.pages.size }),
                ..all
            }
        });
        queries.into_iter().chain(keys)
    }

    fn may_overflow(&self) -> bool {
        self.repacking.keys && !self.repacking.holds_all(&self.problem)
    }

    /// The channels of `q` and of `q_rope`.
    fn query_dims(&self) -> [usize; 2] {
        let first = dim_beside(self.problem.q_rope, self.problem.head_dim);
        [first, self.problem.head_dim - first]
    }

    /// The outer dimension of the copies of K and V, and their tokens.
    fn key_extents(&self) -> [u32; 2] {
        match self.problem_of(Inputs::Copied).keys {
            Keys::Ragged { total, .. } => [1, saturate(total)],
            keys => [saturate(self.problem.queries.batch()), keys.capacity()],
        }
    }

    fn lay_out(&self) -> Vec<(Inputs, Operand, Tensor)> {
        let (problem, Repacking { queries, keys }) = (&self.problem, self.repacking);
        let packed = |is_made: bool, extents: [u32; 2], is_ragged: bool, heads: usize, row: u64| {
            let ([outer, tokens], token) = (extents.map(u64::from), heads as u64 * row);
            let strides = if is_ragged { [token, row, 0, 0] } else { [tokens * token, token, row, 0] };
            Tensor { address: 0, strides, span: if is_made { outer * tokens * token } else { 0 } }
        };
        let words = |is_made: bool, count: usize| packed(is_made, [1, 1], true, count, 4);
        let (extents, is_ragged) = (problem.queries.extents(), problem.queries.are_ragged());
        let [q, q_rope] =
            self.query_dims().map(|dim| packed(queries, extents, is_ragged, problem.heads, 2 * dim as u64));
        let (extents, is_ragged) =
            (self.key_extents(), matches!(self.problem_of(Inputs::Copied).keys, Keys::Ragged { .. }));
        let [k, v] =
            self.repacking.row_bytes(problem).map(|row| packed(keys, extents, is_ragged, problem.kv_heads, row));
        let offsets = |is_made| words(is_made, problem.queries.batch() + 1);
        let all = [
            (Inputs::Given, Q, q),
            (Inputs::Given, QRope, q_rope),
            (Inputs::Given, QScale, words(queries, problem.kv_heads)),
            (Inputs::Copied, K, k),
            (Inputs::Copied, V, v),
            (Inputs::Copied, CuSeqlensK, offsets(self.repacking.packs(problem))),
            (Inputs::Copied, CuSeqlensQ, offsets(self.may_overflow())),
            (Inputs::LeftOver, CuSeqlensQ, offsets(self.may_overflow())),
        ];
        all.into_iter().filter(|(.., tensor)| tensor.span != 0).collect()
    }
}

/// A copy of every row of the first of the `sources`, and of the second, which is no wider, as one sequence.
fn all_rows(
    sources: [kv::Operand; 2],
    targets: [Rows; 2],
    [outer, tokens]: [u32; 2],
    heads: usize,
    widens: bool,
) -> RepackArgs {
    let chunks = sources.map(|source| source.dim / if source.storage == Storage::Fp8 && !widens { 16 } else { 8 });
    RepackArgs {
        sources,
        targets,
        offsets: Offsets::default(),
        scales: Default::default(),
        scale_count: 0,
        batch: Batch { size: 1, kv_tokens: outer * tokens, ..Batch::default() },
        least_queries: 0,
        mask: Default::default(),
        room: outer * tokens,
        pages: Pages::default(),
        page_size: Divisor::new(tokens),
        heads: Divisor::new(saturate(heads)),
        chunks,
        width: chunks[0].div_ceil(2).next_power_of_two().ilog2().max(1),
        token_bits: 0,
        widens,
    }
}
