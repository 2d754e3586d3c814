//! The kernels' arguments for one run.

use fmha_params::attention::Args;
use fmha_params::epilogue::Outputs;
use fmha_params::kv::{self, Pages, Rope, Storage};
use fmha_params::math::score_mod::{ScoreMod, Softcap};
use fmha_params::math::softmax::Units;
use fmha_params::pipeline::Batch;
use fmha_params::tensor::PerHead;

use crate::planner::Pass;
use crate::problem::saturate;
use crate::tensors::Operands;
use crate::{Format, Keys, Mask, Operand, Problem, SinkBias};

pub(super) fn of(problem: &Problem, pass: &Pass, tensors: &Operands) -> Args {
    let has_softmax = pass.family.tiling().is_none_or(|tiling| tiling.softmax);
    let address = |operand| tensors[operand].address;
    let per_head = |operand| tensors[operand].per_head();
    // Ragged tensors have no outer dimension, nor have the matrices of the two-products diagnostic.
    let rows = |operand, is_ragged: bool| {
        if is_ragged || !has_softmax { tensors[operand].flat_rows() } else { tensors[operand].rows() }
    };
    let query_rows = |operand| rows(operand, problem.queries.are_ragged());
    let key_rows = |operand| rows(operand, matches!(problem.keys, Keys::Ragged { .. }));
    let cache = |operand, scale, dim| kv::Operand {
        rows: key_rows(operand),
        scale: per_head(scale),
        dim: saturate(dim),
        storage: if problem.format == Format::Fp8 { Storage::Fp8 } else { Storage::Plain },
    };

    let k = cache(Operand::K, Operand::KScale, problem.head_dim);
    let mut v = cache(Operand::V, Operand::VScale, problem.v_dim);
    if problem.k_as_v {
        v = kv::Operand { dim: v.dim, storage: Storage::SameAsKeys, ..k };
    } else if problem.transposed_v {
        v.rows.strides.swap(1, 2);
        v.storage = if v.storage == Storage::Fp8 { Storage::TransposedFp8 } else { Storage::Transposed };
    }
    let (score_mod, mut schedule) = (score_mod(problem, tensors), pass.schedule);
    schedule.workspace.address = address(Operand::Workspace);
    Args {
        q: query_rows(Operand::Q),
        k,
        v,
        outputs: Outputs {
            out: query_rows(Operand::Out),
            lse: query_rows(Operand::Lse),
            row_max: query_rows(Operand::RowMax),
            row_sum: query_rows(Operand::RowSum),
            sink: per_head(Operand::Sink),
            unnormalised: problem.unnormalised,
            clears_padding: false,
        },
        batch: Batch {
            cu_seqlens_q: address(Operand::CuSeqlensQ),
            cu_seqlens_k: address(Operand::CuSeqlensK),
            kv_lens: address(Operand::KvLens),
            size: saturate(problem.queries.batch()),
            q_tokens: problem.queries.extents()[1],
            kv_tokens: if let Keys::Ragged { total, .. } = problem.keys {
                saturate(total)
            } else {
                problem.keys.capacity()
            },
        },
        pages: pages(problem.keys, tensors),
        score_mod,
        units: Units::new(&score_mod, crate::lowering::element(problem.dtype), problem.unnormalised || problem.row_max),
        mask: problem.mask.on_device(),
        schedule,
        rope: Rope { q: query_rows(Operand::QRope), k: key_rows(Operand::KRope) },
    }
}

fn score_mod(problem: &Problem, tensors: &Operands) -> ScoreMod {
    let stride = if problem.sink_bias == Some(SinkBias::PerHead) { 4 } else { 0 };
    ScoreMod {
        scale: problem.scale,
        key_scale: tensors[Operand::KScale].per_head(),
        softcap: problem.softcap.map(Softcap::new).unwrap_or_default(),
        sink_bias: fmha_params::math::score_mod::SinkBias {
            values: PerHead { address: tensors[Operand::SinkBias].address, stride },
            first_key: if let Mask::Segmented { n_comp, .. } = problem.mask { saturate(n_comp) } else { 0 },
        },
    }
}

fn pages(keys: Keys, tensors: &Operands) -> Pages {
    let Keys::Paged { pages, page_size, .. } = keys else { return Pages::default() };
    let table = tensors[Operand::PageTable];
    Pages { table: table.address, table_stride: table.strides[0], size: saturate(page_size), count: saturate(pages) }
}
