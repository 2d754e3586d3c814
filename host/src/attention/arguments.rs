//! The kernels' arguments for one run.

use fmha_params::attention::Args;
use fmha_params::epilogue::Outputs;
use fmha_params::kv::{self, Pages, Rope, Storage};
use fmha_params::math::ranges::Ranges;
use fmha_params::math::score_mod::{Alibi, Bias, ScoreMod, Softcap};
use fmha_params::math::softmax::Units;
use fmha_params::pipeline::{Batch, KeyOffsets};
use fmha_params::tensor::{PerHead, Rows};

use crate::planner::Pass;
use crate::problem::saturate;
use crate::tensors::Operands;
use crate::{AlibiSlopes, Format, Keys, Mask, Operand, Problem, SinkBias};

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
        // FP8 products give V stages of its own all the same.
        let storage = if pass.family.has_fp8_products() { k.storage } else { Storage::SameAsKeys };
        v = kv::Operand { dim: v.dim, storage, ..k };
    } else if problem.transposed_v {
        v.rows.strides.swap(1, 2);
        v.storage = if v.storage == Storage::Fp8 { Storage::TransposedFp8 } else { Storage::Transposed };
    }
    let (score_mod, mut schedule) = (score_mod(problem, tensors), pass.schedule);
    let unfolded =
        if pass.family.folds_scales() { ScoreMod { head_scale: PerHead::default(), ..score_mod } } else { score_mod };
    schedule.workspace.address = address(Operand::Workspace);
    let units = Units::new(&unfolded, crate::lowering::element(problem.dtype), problem.unnormalised || problem.row_max);
    let has_statistics = [Operand::Lse, Operand::RowMax, Operand::RowSum].into_iter().any(|it| address(it) != 0);
    let units = if has_statistics { units.with_exact_scores() } else { units };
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
        batch: batch(problem, tensors),
        pages: pages(problem, tensors),
        score_mod,
        units: Units { may_fold: score_mod.can_fold() && !problem.batch_invariant, ..units },
        mask: problem.device_mask(),
        schedule,
        rope: Rope { q: query_rows(Operand::QRope), k: key_rows(Operand::KRope) },
        ranges: Ranges::new(problem.chunk.map(saturate), query_rows(Operand::KeyRanges), has_origins(problem)),
    }
}

/// Whether a tile's blocks may start at any key. A bias and a transposed V are read in aligned pieces.
fn has_origins(problem: &Problem) -> bool {
    let Problem { keys, bias, transposed_v, batch_invariant, .. } = problem;
    matches!(keys, Keys::Dense { .. }) && bias.is_none() && !transposed_v && !batch_invariant
}

fn score_mod(problem: &Problem, tensors: &Operands) -> ScoreMod {
    let stride = if problem.sink_bias == Some(SinkBias::PerHead) { 4 } else { 0 };
    ScoreMod {
        scale: problem.scale,
        // Beside a widened Q, that tensor holds the products of both scales.
        head_scale: tensors[if tensors[Operand::QScale].address == 0 { Operand::KScale } else { Operand::QScale }]
            .per_head(),
        softcap: problem.softcap.map(|cap| Softcap::new(cap, problem.scale)).unwrap_or_default(),
        sink_bias: fmha_params::math::score_mod::SinkBias {
            values: PerHead { address: tensors[Operand::SinkBias].address, stride },
            first_key: if let Mask::Segmented { n_comp, .. } = problem.mask { saturate(n_comp) } else { 0 },
        },
        alibi: alibi(problem, tensors),
        bias: bias(problem, tensors),
    }
}

fn alibi(problem: &Problem, tensors: &Operands) -> Alibi {
    let slopes = tensors[Operand::AlibiSlopes];
    let outer = if problem.alibi_slopes == Some(AlibiSlopes::PerSequence) { slopes.strides[0] } else { 0 };
    Alibi { slopes: Rows { address: slopes.address, strides: [outer, 0, 4] } }
}

fn bias(problem: &Problem, tensors: &Operands) -> Bias {
    let (Some(bias), tensor) = (problem.bias, tensors[Operand::Bias]) else { return Bias::default() };
    let [outer, head, token] = if problem.queries.are_ragged() { tensor.flat_rows() } else { tensor.rows() }.strides;
    let dimensions = [(bias.batch, outer), (bias.queries, token), (bias.heads, head)];
    let strides = dimensions.map(|(extent, stride)| if extent == 1 { 0 } else { stride });
    Bias::new(Rows { address: tensor.address, strides }, bias.dtype.size() as u32)
}

fn batch(problem: &Problem, tensors: &Operands) -> Batch {
    let address = |operand| tensors[operand].address;
    let batch = Batch {
        cu_seqlens_q: address(Operand::CuSeqlensQ),
        cu_seqlens_k: address(Operand::CuSeqlensK),
        kv_lens: address(Operand::KvLens),
        size: saturate(problem.queries.batch()),
        q_tokens: problem.queries.extents()[1],
        kv_tokens: problem.keys.capacity(),
        key_offsets: KeyOffsets::default(),
    };
    match (problem.keys, problem.page_indices) {
        (Keys::Ragged { total, .. }, _) => {
            Batch { kv_tokens: saturate(total), key_offsets: KeyOffsets::ragged(saturate(total)), ..batch }
        }
        (Keys::Paged { pages, page_size, max_pages }, Some(entries)) => {
            let (unit, capacity) = (saturate(page_size), if pages == 0 { 0 } else { saturate(max_pages) });
            let (lens, counted) =
                if problem.kv_lens { (Operand::KvLens, u32::MAX) } else { (Operand::LastPageLens, unit) };
            let key_offsets = KeyOffsets { most: saturate(entries), unit, capacity, counted };
            Batch { cu_seqlens_k: address(Operand::PageOffsets), kv_lens: address(lens), key_offsets, ..batch }
        }
        _ => batch,
    }
}

fn pages(problem: &Problem, tensors: &Operands) -> Pages {
    let Keys::Paged { pages, page_size, .. } = problem.keys else { return Pages::default() };
    let table = tensors[if problem.page_indices.is_some() { Operand::PageIndices } else { Operand::PageTable }];
    let table_stride = if problem.page_indices.is_some() { 0 } else { table.strides[0] };
    Pages { table: table.address, table_stride, size: saturate(page_size), count: saturate(pages) }
}
