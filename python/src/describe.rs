//! The operation that a call's tensors and options stand for.

use fmha::Operand::{self, *};
use fmha::{DType, Keys, Mask, Merge, Pool, Problem, Queries, Selection, limits};

use crate::error::{Result, invalid};
use crate::options::Options;
use crate::shapes::Shapes;

pub fn attention(shapes: &Shapes, options: &mut Options) -> Result<Problem> {
    let (keys, kv_heads) = keys(shapes, options.count("max_seqlen_k")?)?;
    let mut problem = problem(shapes, keys, options)?;
    let transposed_v = options.flag("transposed_v")?;
    if transposed_v {
        problem.v_dim = shapes.dims(V, ["batch", "kv_heads", "dim", "tokens"])?[2];
    } else if shapes.has(V) {
        problem.v_dim = shapes.last_dim(V)?;
    }
    if shapes.has(SinkBias) {
        let shared = shapes.dims(SinkBias, ["heads or 1"])? == [1];
        problem.sink_bias = Some(if shared { fmha::SinkBias::Shared } else { fmha::SinkBias::PerHead });
    }
    if shapes.has(AlibiSlopes) {
        let is_shared = shapes.rank(AlibiSlopes)? < 2;
        problem.alibi_slopes =
            Some(if is_shared { fmha::AlibiSlopes::PerHead } else { fmha::AlibiSlopes::PerSequence });
    }
    Ok(problem
        .chunk(options.count("chunk")?)
        .key_ranges(shapes.has(KeyRanges))
        .bias(shapes.has(Bias).then(|| bias(shapes, problem.dtype)).transpose()?)
        .kv_heads(kv_heads)
        .kv_lens(shapes.has(KvLens))
        .page_indices(shapes.has(PageIndices).then(|| shapes.last_dim(PageIndices)).transpose()?)
        .k_as_v(!shapes.has(V))
        .q_rope(shapes.has(QRope))
        .k_rope(shapes.has(KRope))
        .transposed_v(transposed_v)
        .format(shapes.format_for(K, problem.head_dim)?)
        .mask(mask(options)?))
}

fn bias(shapes: &Shapes, of_queries: DType) -> Result<fmha::Bias> {
    let shape = match shapes.has(CuSeqlensQ) {
        true => shapes.dims(Bias, ["heads", "total", "keys"]).map(|[heads, total, keys]| [1, heads, total, keys]),
        false => shapes.dims(Bias, ["batch", "heads", "tokens", "keys"]),
    };
    Ok(fmha::Bias::new(shapes.dtype_among(Bias, &[DType::F32, of_queries, DType::Bool])?, shape?))
}

pub fn sparse_attention(shapes: &Shapes, options: &mut Options) -> Result<Problem> {
    let (window, ratio) = (options.count("window")?, options.count("compress_ratio")?);
    let first = match window {
        Some(len) => Selection::Window { len, max_pages: max_pages(shapes, PageTable)? },
        None => listed(shapes, [Indices, TopkLens, PageTable])?,
    };
    let second = match ratio {
        Some(ratio) => Some(Selection::Compressed { ratio, max_pages: max_pages(shapes, ExtraPageTable)? }),
        None => {
            shapes.has(ExtraK).then(|| listed(shapes, [ExtraIndices, ExtraTopkLens, ExtraPageTable])).transpose()?
        }
    };
    let mut extra = second.map(|selection| pool(shapes, ExtraK, selection)).transpose()?;
    let mut pool = pool(shapes, K, first)?;
    if options.flag("interleaved")? {
        let pools = [&mut pool].into_iter().chain(&mut extra);
        if pools.filter_map(|pool| pool.format.interleaved().map(|format| pool.format = format)).count() == 0 {
            return Err(invalid("interleaved is for pools with rows of 528 or 288 bytes"));
        }
    }
    let rope = shapes.has(RopeTable).then(|| shapes.dims(RopeTable, ["positions", "64"])).transpose()?;
    let keys = Keys::Gathered { pool, extra };
    Ok(problem(shapes, keys, options)?.inverse_rope(rope.map(|[rows, _]| rows)))
}

pub fn merge(shapes: &Shapes, options: &mut Options) -> Result<Merge> {
    let [parts, tokens, heads, dim] = shapes.dims(PartialOut, ["parts", "tokens", "heads", "dim"])?;
    Ok(Merge::new(shapes.dtype(PartialOut)?, parts, tokens, heads, dim).sink(shapes.has(Sink)).arch(options.arch()?))
}

pub fn index_topk(shapes: &Shapes, options: &mut Options) -> Result<fmha::IndexTopk> {
    let (queries, heads) = queries(shapes, options.count("max_seqlen_q")?)?;
    let topk = options.count("topk")?.ok_or_else(|| invalid("topk is missing"))?;
    let index = fmha::IndexTopk::new(shapes.format(K)?, heads, queries, keys(shapes, None)?.0, topk);
    Ok(index
        .compress_ratio(options.count("compress_ratio")?.unwrap_or(index.compress_ratio))
        .weights_dtype(shapes.dtype_among(Weights, &[DType::F32, DType::Bf16])?)
        .q_scale(shapes.has(QScale))
        .splits(options.count("splits")?)
        .arch(options.arch()?))
}

pub const PAGED: [&str; 4] = ["pages", "page_size", "kv_heads", "dim"];

/// What dense and sparse attention share.
fn problem(shapes: &Shapes, keys: Keys, options: &mut Options) -> Result<Problem> {
    let (queries, heads) = queries(shapes, options.count("max_seqlen_q")?)?;
    let dtype = shapes.dtype_among(Q, &[DType::Bf16, DType::F16, DType::U8])?;
    let fp8_queries = dtype == DType::U8;
    let problem =
        Problem::new(if fp8_queries { DType::Bf16 } else { dtype }, heads, shapes.head_dim(Q, QRope)?, queries, keys);
    let unnormalised = options.flag("unnormalised")?;
    Ok(problem
        .scale(options.value("scale")?.unwrap_or(problem.scale))
        .fp8_queries(fp8_queries)
        .softcap(options.value("softcap")?)
        .sink(shapes.has(Sink))
        .unnormalised(unnormalised)
        .row_max(shapes.has(RowMax) && !unnormalised)
        .splits(options.count("splits")?)
        .batch_invariant(options.flag("batch_invariant")?)
        .max_sms(options.count("max_sms")?)
        .clear_padding(options.flag("clear_padding")?)
        .reuse_schedule(options.flag("reuse_schedule")?)
        .arch(options.arch()?))
}

/// The queries, and their heads.
fn queries(shapes: &Shapes, max_len: Option<usize>) -> Result<(Queries, usize)> {
    if shapes.has(CuSeqlensQ) {
        let [total, heads, _] = shapes.dims(Q, ["total", "heads", "dim"])?;
        let [offsets] = shapes.dims(CuSeqlensQ, ["batch + 1"])?;
        Ok((Queries::Ragged { batch: offsets.saturating_sub(1), total, max_len: max_len.unwrap_or(total) }, heads))
    } else if max_len.is_some() {
        Err(invalid("max_seqlen_q goes with cu_seqlens_q"))
    } else {
        let [batch, len, heads, _] = shapes.dims(Q, ["batch", "tokens", "heads", "dim"])?;
        Ok((Queries::Dense { batch, len }, heads))
    }
}

/// The keys, and their heads.
fn keys(shapes: &Shapes, max_len: Option<usize>) -> Result<(Keys, usize)> {
    if shapes.has(CuSeqlensK) {
        let [total, kv_heads, _] = shapes.dims(K, ["total", "kv_heads", "dim"])?;
        Ok((Keys::Ragged { total, max_len: max_len.unwrap_or(total) }, kv_heads))
    } else if shapes.has(PageIndices) {
        let ([pages, page_size, kv_heads, _], [entries]) =
            (shapes.dims(K, PAGED)?, shapes.dims(PageIndices, ["entries"])?);
        let most = max_len.map_or(limits::KEYS / page_size.max(1), |len| len.div_ceil(page_size.max(1)));
        Ok((Keys::Paged { pages, page_size, max_pages: entries.min(most) }, kv_heads))
    } else if max_len.is_some() {
        Err(invalid(
            "max_seqlen_k goes with cu_seqlens_k or page_indices; to bound a table, pass page_table[:, :pages]",
        ))
    } else if shapes.has(PageTable) {
        let [pages, page_size, kv_heads, _] = shapes.dims(K, PAGED)?;
        Ok((Keys::Paged { pages, page_size, max_pages: max_pages(shapes, PageTable)? }, kv_heads))
    } else {
        let [_, len, kv_heads, _] = shapes.dims(K, ["batch", "tokens", "kv_heads", "dim"])?;
        Ok((Keys::Dense { len }, kv_heads))
    }
}

pub fn max_pages(shapes: &Shapes, table: Operand) -> Result<usize> {
    Ok(shapes.dims(table, ["batch", "max_pages"])?[1])
}

/// A list that comes with its pool's page table is logical.
fn listed(shapes: &Shapes, [indices, lens, table]: [Operand; 3]) -> Result<Selection> {
    let (topk, lens) = (shapes.last_dim(indices)?, shapes.has(lens));
    Ok(match shapes.has(table) {
        true => Selection::Logical { topk, lens, max_pages: max_pages(shapes, table)? },
        false => Selection::Listed { topk, lens },
    })
}

fn pool(shapes: &Shapes, rows: Operand, selection: Selection) -> Result<Pool> {
    let [pages, page_size, ..] = shapes.dims(rows, ["pages", "page_size", "1", "row"])?;
    Ok(Pool::new(shapes.format(rows)?, pages, page_size, selection))
}

fn mask(options: &mut Options) -> Result<Mask> {
    let causal = options.flag("causal")?;
    let (left, right) = (options.count("band_left")?, options.count("band_right")?);
    if left.is_some() != right.is_some() {
        return Err(invalid("a band needs a number on each side"));
    }
    let (n_comp, swa_len) = (options.count("n_comp")?, options.count("swa_len")?);
    if swa_len.is_some() && n_comp.is_none() {
        return Err(invalid("swa_len needs n_comp, which selects the segmented mask"));
    }
    match (options.count("window")?, left.zip(right), n_comp) {
        (None, None, None) => Ok(if causal { Mask::Causal } else { Mask::None }),
        (Some(len), None, None) => Ok(Mask::Window(len)),
        (None, Some((left, right)), None) => Ok(Mask::Band { left, right: if causal { 0 } else { right } }),
        (None, None, Some(n_comp)) => Ok(Mask::Segmented { n_comp, swa_len, causal }),
        _ => Err(invalid("window, band and n_comp each select a mask: give one at most")),
    }
}
