//! The launches of the repack kernel, and the tensors that the attention kernel gets in place of their sources.

use fmha_params::Divisor;
use fmha_params::attention::Args;
use fmha_params::kv::{self, Pages, Storage};
use fmha_params::ops::repack::RepackArgs;
use fmha_params::pipeline::Batch;
use fmha_params::tensor::Rows;

use crate::Operand::{self, K, KvLens, Q, QRope, QScale, V};
use crate::planner::Repacking;
use crate::problem::{dim_beside, saturate};
use crate::tensors::{Operands, Tensor};
use crate::{Keys, Problem};

/// What each copy is aligned to in the workspace: a line of the caches.
const ALIGNMENT: u64 = 128;

/// The copies of a call's inputs, which lie end to end in the workspace.
#[derive(Clone, Copy)]
pub(super) struct Copies {
    /// The caller's.
    pub problem: Problem,
    pub repacking: Repacking,
}

impl Copies {
    /// Their room in the workspace, from any address on.
    pub fn bytes(&self) -> u64 {
        ALIGNMENT + self.tensors().map(|(_, tensor)| tensor.span.next_multiple_of(ALIGNMENT)).sum::<u64>()
    }

    pub fn launches(&self) -> usize {
        usize::from(self.repacking.queries) + usize::from(self.repacking.keys)
    }

    /// The caller's `tensors`, with the copies from `address` on in place of their sources.
    pub fn in_place_of(&self, tensors: &Operands, mut address: u64) -> Operands {
        let mut replaced = tensors.clone();
        for (operand, tensor) in self.tensors() {
            address = address.next_multiple_of(ALIGNMENT);
            replaced[operand] = Tensor { address, ..tensor };
            address += tensor.span;
        }
        replaced
    }

    /// The argument of each launch, given those of attention on the caller's tensors and on the copies.
    pub fn arguments(&self, given: &Args, copied: &Args) -> impl Iterator<Item = RepackArgs> + use<> {
        let (problem, repacking) = (&self.problem, self.repacking);
        let queries = repacking.queries.then(|| {
            let source = |rows, dim| kv::Operand { rows, dim: saturate(dim), ..given.k };
            let ([first, rope], [size, kv_tokens]) = (self.query_dims(), problem.queries.extents());
            let (sources, targets) = ([source(given.q, first), source(given.rope.q, rope)], [copied.q, copied.rope.q]);
            let batch = Batch { size, kv_tokens, ..Batch::default() };
            RepackArgs {
                scales: [given.score_mod.head_scale, copied.score_mod.head_scale],
                scale_count: saturate(problem.kv_heads),
                ..rows(sources, targets, (batch, Pages::default()), problem.heads, true)
            }
        });
        let keys = repacking.keys.then(|| {
            let sources = [given.k, if problem.k_as_v { kv::Operand::default() } else { given.v }];
            let batch = match problem.keys {
                Keys::Ragged { total, .. } => Batch { size: 1, kv_tokens: saturate(total), ..Batch::default() },
                _ => given.batch,
            };
            let (targets, widens) = ([copied.k.rows, copied.v.rows], repacking.widens_keys(problem));
            RepackArgs {
                lengths: if self.unpages() { copied.batch.kv_lens } else { 0 },
                ..rows(sources, targets, (batch, given.pages), problem.kv_heads, widens)
            }
        });
        queries.into_iter().chain(keys)
    }

    fn unpages(&self) -> bool {
        self.repacking.keys && matches!(self.problem.keys, Keys::Paged { .. })
    }

    /// The channels of `q` and of `q_rope`.
    fn query_dims(&self) -> [usize; 2] {
        let first = dim_beside(self.problem.q_rope, self.problem.head_dim);
        [first, self.problem.head_dim - first]
    }

    /// Each copy, with no address yet.
    fn tensors(&self) -> impl Iterator<Item = (Operand, Tensor)> {
        let (problem, Repacking { queries, keys }) = (&self.problem, self.repacking);
        let packed = |is_made: bool, [outer, tokens]: [u64; 2], is_ragged: bool, heads: usize, row: u64| {
            let token = heads as u64 * row;
            let strides = if is_ragged { [token, row, 0, 0] } else { [tokens * token, token, row, 0] };
            Tensor { address: 0, strides, span: if is_made { outer * tokens * token } else { 0 } }
        };
        let words = |is_made: bool, count: usize| packed(is_made, [1, 1], true, count, 4);
        let (extents, is_ragged) = (problem.queries.extents().map(u64::from), problem.queries.are_ragged());
        let [q, q_rope] =
            self.query_dims().map(|dim| packed(queries, extents, is_ragged, problem.heads, 2 * dim as u64));
        let (extents, is_ragged) = (Repacking::key_extents(problem), matches!(problem.keys, Keys::Ragged { .. }));
        let [k, v] =
            self.repacking.row_bytes(problem).map(|row| packed(keys, extents, is_ragged, problem.kv_heads, row));
        let (scales, lengths) = (words(queries, problem.kv_heads), words(self.unpages(), problem.queries.batch()));
        let all = [(Q, q), (QRope, q_rope), (QScale, scales), (K, k), (V, v), (KvLens, lengths)];
        all.into_iter().filter(|(_, tensor)| tensor.span != 0)
    }
}

/// A copy of every row of the first of the `sources`, and of the second, which is no wider.
fn rows(
    sources: [kv::Operand; 2],
    targets: [Rows; 2],
    (batch, pages): (Batch, Pages),
    heads: usize,
    widens: bool,
) -> RepackArgs {
    let chunks = sources.map(|source| source.dim / if source.storage == Storage::Fp8 && !widens { 16 } else { 8 });
    RepackArgs {
        sources,
        targets,
        lengths: 0,
        scales: Default::default(),
        scale_count: 0,
        batch,
        pages,
        page_size: Divisor::new(pages.size.max(1)),
        tokens: Divisor::new(batch.kv_tokens),
        heads: Divisor::new(saturate(heads)),
        rows: batch.size * batch.kv_tokens * saturate(heads),
        chunks,
        width: chunks[0].div_ceil(2).next_power_of_two().ilog2(),
        widens,
    }
}
