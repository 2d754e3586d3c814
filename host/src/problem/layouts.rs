//! The tensors that a valid problem takes.

use super::sizes::{ROPE_DIM, dim_beside};
use super::{AlibiSlopes, Format, Keys, Pool, Problem, Queries, Selection, SinkBias};
use crate::DType::{F32, I32, U8};
use crate::Layout;
use crate::Operand::{self, *};

pub(crate) fn of(problem: &Problem) -> Vec<Layout> {
    let mut layouts = Vec::with_capacity(12);
    queries_and_results(problem, &mut layouts);
    keys_and_values(problem, &mut layouts);
    options(problem, &mut layouts);
    layouts
}

/// The shape of a tensor that has `inner` for each query.
fn per_token(problem: &Problem, inner: &[usize]) -> Vec<usize> {
    match problem.queries {
        Queries::Dense { batch, len } => [&[batch, len], inner].concat(),
        Queries::Ragged { total, .. } => [&[total], inner].concat(),
    }
}

fn queries_and_results(problem: &Problem, layouts: &mut Vec<Layout>) {
    let &Problem { dtype, heads, head_dim, v_dim, unnormalised, .. } = problem;
    let statistic = |operand| Layout::packed(operand, F32, &per_token(problem, &[heads])).written();
    let out_dtype = if unnormalised { F32 } else { dtype };
    let q_dtype = if problem.fp8_queries { U8 } else { dtype };
    layouts.push(Layout::vectors(Q, q_dtype, &per_token(problem, &[heads, dim_beside(problem.q_rope, head_dim)])));
    layouts.extend(problem.q_rope.then(|| Layout::vectors(QRope, q_dtype, &per_token(problem, &[heads, ROPE_DIM]))));
    layouts.extend(problem.fp8_queries.then(|| Layout::packed(QScale, F32, &[problem.kv_heads])));
    layouts.push(Layout::vectors(Out, out_dtype, &per_token(problem, &[heads, v_dim])).written());
    layouts.push(statistic(Lse).optional());
    layouts.extend((unnormalised || problem.row_max).then(|| statistic(RowMax)));
    layouts.extend(unnormalised.then(|| statistic(RowSum)));
    if let Queries::Ragged { batch, .. } = problem.queries {
        layouts.push(Layout::packed(CuSeqlensQ, I32, &[batch + 1]));
    }
}

fn keys_and_values(problem: &Problem, layouts: &mut Vec<Layout>) {
    let &Problem { dtype, format, kv_heads, head_dim, v_dim, .. } = problem;
    let batch = problem.queries.batch();
    let kv_lens = Layout::packed(KvLens, I32, &[batch]);
    let rows = match problem.keys {
        Keys::Dense { len } => {
            layouts.extend(problem.kv_lens.then_some(kv_lens));
            vec![batch, len]
        }
        Keys::Ragged { total, .. } => {
            layouts.push(Layout::packed(CuSeqlensK, I32, &[batch + 1]));
            vec![total]
        }
        Keys::Paged { pages, page_size, max_pages } => {
            match problem.page_indices {
                None => layouts.extend([kv_lens, Layout::rows(PageTable, I32, &[batch, max_pages])]),
                Some(entries) => layouts.extend([
                    if problem.kv_lens { kv_lens } else { Layout::packed(LastPageLens, I32, &[batch]) },
                    Layout::packed(PageOffsets, I32, &[batch + 1]),
                    Layout::packed(PageIndices, I32, &[entries]),
                ]),
            }
            vec![pages, page_size]
        }
        Keys::Gathered { pool, extra } => {
            layouts.extend(matches!(pool.selection, Selection::Window { .. }).then_some(kv_lens));
            sparse(problem, pool, [K, Indices, TopkLens, PageTable], layouts);
            if let Some(extra) = extra {
                sparse(problem, extra, [ExtraK, ExtraIndices, ExtraTopkLens, ExtraPageTable], layouts);
            }
            return;
        }
    };
    let mut cache = |operand, scale, shape: &[usize]| {
        layouts.push(Layout::cache(operand, format, dtype, shape));
        layouts.extend((format == Format::Fp8).then(|| Layout::packed(scale, F32, &[kv_heads])));
    };
    cache(K, KScale, &[&rows[..], &[kv_heads, dim_beside(problem.k_rope, head_dim)]].concat());
    if problem.transposed_v {
        cache(V, VScale, &[batch, kv_heads, v_dim, rows[1]]);
    } else if !problem.k_as_v {
        cache(V, VScale, &[&rows[..], &[kv_heads, v_dim]].concat());
    }
    layouts.extend(
        problem.k_rope.then(|| Layout::cache(KRope, format, dtype, &[&rows[..], &[kv_heads, ROPE_DIM]].concat())),
    );
}

fn sparse(problem: &Problem, pool: Pool, [rows, indices, counts, table]: [Operand; 4], layouts: &mut Vec<Layout>) {
    layouts.push(Layout::cache(rows, pool.format, problem.dtype, &[pool.pages, pool.page_size, 1, problem.head_dim]));
    if let Some((topk, lens)) = pool.selection.list() {
        layouts.push(Layout::rows(indices, I32, &per_token(problem, &[topk])));
        layouts.extend(lens.then(|| Layout::packed(counts, I32, &per_token(problem, &[]))));
    }
    if let Some(max_pages) = pool.selection.max_pages() {
        layouts.push(Layout::rows(table, I32, &[problem.queries.batch(), max_pages]));
    }
}

fn options(problem: &Problem, layouts: &mut Vec<Layout>) {
    layouts.extend(problem.sink.then(|| Layout::packed(Sink, F32, &[problem.heads])));
    if let Some(bias) = problem.sink_bias {
        let len = if bias == SinkBias::PerHead { problem.heads } else { 1 };
        layouts.push(Layout::packed(Operand::SinkBias, F32, &[len]));
    }
    layouts.extend(problem.key_ranges.then(|| Layout::rows(KeyRanges, I32, &per_token(problem, &[2]))));
    if let Some(bias) = problem.bias {
        let shape = [bias.batch, bias.heads, bias.queries, bias.keys];
        layouts.push(Layout::rows(Bias, bias.dtype, &shape[usize::from(problem.queries.are_ragged())..]));
    }
    if let Some(slopes) = problem.alibi_slopes {
        let shape = [problem.queries.batch(), problem.heads];
        layouts.push(Layout::rows(Operand::AlibiSlopes, F32, &shape[usize::from(slopes == AlibiSlopes::PerHead)..]));
    }
    if let Some(rows) = problem.inverse_rope {
        layouts.push(Layout::packed(Positions, I32, &per_token(problem, &[])));
        layouts.push(Layout::packed(RopeTable, F32, &[rows, 64]).aligned());
    }
}
