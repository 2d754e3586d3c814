//! The launches of the repack kernel, and the tensors that the attention kernel gets in place of their sources.

use fmha_params::Divisor;
use fmha_params::attention::Args;
use fmha_params::kv::{self, Pages, Storage};
use fmha_params::ops::repack::RepackArgs;
use fmha_params::pipeline::Batch;
use fmha_params::tensor::Rows;

use crate::planner::Repacking;
use crate::problem::saturate;
use crate::tensors::{Operands, Tensor};
use crate::{Keys, Operand, Problem};

/// What each copy is aligned to in the workspace: a line of the caches.
const ALIGNMENT: u64 = 128;

/// The copies of a call's inputs, which lie end to end: Q's, K's and V's.
#[derive(Clone, Copy)]
pub(super) struct Copies {
    /// The caller's.
    pub problem: Problem,
    pub repacking: Repacking,
}

impl Copies {
    /// Their room in the workspace, from any address on.
    pub fn bytes(&self) -> u64 {
        let bytes: u64 = self.sizes().iter().sum();
        if bytes == 0 { 0 } else { bytes + ALIGNMENT }
    }

    pub fn launches(&self) -> usize {
        usize::from(self.repacking.queries) + usize::from(self.repacking.keys)
    }

    /// The caller's `tensors`, with the copies from `address` on in place of their sources.
    pub fn in_place_of(&self, tensors: &Operands, address: u64) -> Operands {
        let (problem, mut replaced) = (&self.problem, tensors.clone());
        let mut address = address.next_multiple_of(ALIGNMENT);
        let queries = (problem.queries.extents()[1].into(), problem.heads, problem.queries.are_ragged());
        let keys = (Repacking::key_extents(problem)[1], problem.kv_heads, matches!(problem.keys, Keys::Ragged { .. }));
        let [k_row, v_row] = self.repacking.row_bytes(problem);
        let shapes = [(Operand::Q, queries, 2 * problem.head_dim as u64), (Operand::K, keys, k_row), (Operand::V, keys, v_row)];
        for ((operand, (tokens, heads, is_ragged), row), span) in shapes.into_iter().zip(self.sizes()) {
            let token = heads as u64 * row;
            let strides = if is_ragged { [token, row, 0, 0] } else { [tokens * token, token, row, 0] };
            if span != 0 {
                replaced[operand] = Tensor { address, strides, span };
            }
            address += span;
        }
        replaced
    }

    /// The argument of each launch, given those of attention on the caller's tensors and on the copies.
    pub fn arguments(&self, given: &Args, copied: &Args) -> impl Iterator<Item = RepackArgs> + use<> {
        let (problem, repacking) = (&self.problem, self.repacking);
        let queries = repacking.queries.then(|| {
            let [size, kv_tokens] = problem.queries.extents();
            let sources = [kv::Operand { rows: given.q, storage: Storage::Fp8, ..given.k }, kv::Operand::default()];
            let batch = Batch { size, kv_tokens, ..Batch::default() };
            RepackArgs { widens: true, ..rows(sources, [copied.q; 2], batch, Pages::default(), problem.heads) }
        });
        let keys = repacking.keys.then(|| {
            let [size, kv_tokens] = Repacking::key_extents(problem).map(|extent| extent as u32);
            let sources = [given.k, if problem.k_as_v { kv::Operand::default() } else { given.v }];
            let batch = Batch { size, kv_tokens, kv_lens: given.batch.kv_lens, ..Batch::default() };
            let args = rows(sources, [copied.k.rows, copied.v.rows], batch, given.pages, problem.kv_heads);
            RepackArgs { widens: repacking.widens_keys(problem), ..args }
        });
        queries.into_iter().chain(keys)
    }

    fn sizes(&self) -> [u64; 3] {
        let [keys, values] = self.repacking.key_bytes(&self.problem);
        [self.repacking.query_bytes(&self.problem), keys, values].map(|bytes| bytes.next_multiple_of(ALIGNMENT))
    }
}

/// A plain copy of every row of the first of the `sources`, and of the second, which is no wider.
fn rows(
    sources: [kv::Operand; 2],
    targets: [Rows; 2],
    batch: Batch,
    pages: Pages,
    heads: usize,
) -> RepackArgs {
    let bytes = sources[0].dim * if sources[0].storage == Storage::Fp8 { 1 } else { 2 };
    RepackArgs {
        sources,
        targets,
        batch,
        pages,
        page_size: Divisor::new(pages.size.max(1)),
        tokens: Divisor::new(batch.kv_tokens),
        heads: Divisor::new(saturate(heads)),
        rows: batch.size * batch.kv_tokens * saturate(heads),
        width: (bytes / 16).next_power_of_two().ilog2(),
        widens: false,
    }
}
