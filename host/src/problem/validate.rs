//! The rules that a problem must keep on every architecture.

use super::limits::{self, GATHERED_KEYS, HEADS, INDEX, KEYS, ROWS};
use super::{Bias, Format, Keys, Mask, Pool, Problem, Queries, Selection};
use crate::error::require;
use crate::{DType, Result};

pub(crate) fn problem(problem: &Problem) -> Result<()> {
    check_dtype(problem.dtype)?;
    check_heads(problem.heads)?;
    require(
        problem.kv_heads > 0 && problem.heads.is_multiple_of(problem.kv_heads),
        format_args!("{} query heads are no multiple of {} KV heads", problem.heads, problem.kv_heads),
    )?;
    check_head_dims(problem.head_dim, problem.v_dim)?;
    check_rope(problem.q_rope, problem.k_rope, problem.head_dim, problem.k_as_v)?;
    queries(problem.queries, problem.heads)?;
    keys(problem)?;
    storage(problem)?;
    scores(problem)?;
    positional(problem)?;
    output(problem)
}

pub(crate) fn check_dtype(dtype: DType) -> Result<()> {
    require(
        matches!(dtype, DType::Bf16 | DType::F16),
        format_args!("the element type must be bf16 or f16, not {dtype}"),
    )
}

pub(crate) fn check_heads(heads: usize) -> Result<()> {
    require(heads > 0, "there must be at least one head")?;
    limits::check("heads", heads, HEADS)
}

pub(crate) fn check_head_dims(head_dim: usize, v_dim: usize) -> Result<()> {
    require(
        matches!(head_dim, 8..=512 | 576) && head_dim.is_multiple_of(8),
        format_args!("the head dimension must be a multiple of 8 up to 512, or 576, not {head_dim}"),
    )?;
    require(
        matches!((head_dim, v_dim), (192, 128) | (576, 512)) || (v_dim == head_dim && head_dim != 576),
        format_args!("V must be as wide as K, or 128 for 192, or 512 for 576, not {v_dim} for {head_dim}"),
    )
}

/// The rules for rotary channels in tensors of their own, which `Append` shares.
pub(crate) fn check_rope(q_rope: bool, k_rope: bool, head_dim: usize, k_as_v: bool) -> Result<()> {
    require(
        !(q_rope || k_rope) || head_dim == 576,
        format_args!("q_rope and k_rope hold the last 64 channels of 576, not of {head_dim}"),
    )?;
    require(!k_rope || k_as_v, "with k_rope, `k` serves as V: there is no `v`")
}

pub(crate) fn check_format(format: Format, dtype: DType, head_dim: usize) -> Result<()> {
    if let Some((channels, bytes)) = format.record() {
        require(head_dim == channels, format_args!("rows of {bytes} bytes hold {channels} channels, not {head_dim}"))?;
        require(dtype == DType::Bf16, format_args!("rows of {bytes} bytes go with bf16, not {dtype}"))?;
    }
    require(
        format != Format::Fp8 || head_dim.is_multiple_of(16),
        format_args!("an FP8 cache needs a head dimension that is a multiple of 16, not {head_dim}"),
    )
}

fn queries(queries: Queries, heads: usize) -> Result<()> {
    limits::check("sequences", queries.batch(), INDEX)?;
    limits::check_product("query rows (tokens times heads)", queries.tokens(), heads, ROWS)?;
    limits::check("queries in a sequence", queries.max_len(), ROWS)
}

fn keys(problem: &Problem) -> Result<()> {
    let is_paged = matches!(problem.keys, Keys::Paged { .. });
    require(is_paged || problem.page_indices.is_none(), "page_indices is for paged keys")?;
    match problem.keys {
        Keys::Dense { len } => limits::check("keys in a sequence", len, KEYS),
        Keys::Ragged { total, max_len } => {
            require(!problem.kv_lens, "ragged keys take their lengths from cu_seqlens_k, not kv_lens")?;
            limits::check("keys in a ragged batch", total, INDEX)?;
            limits::check("keys in a sequence", max_len.min(total), KEYS)
        }
        Keys::Paged { pages, page_size, max_pages } => {
            limits::check("pages", pages, INDEX)?;
            limits::check("entries of page_indices", problem.page_indices.unwrap_or(0), INDEX)?;
            page_table(page_size, max_pages)
        }
        Keys::Gathered { pool, extra } => sparse(problem, pool, extra),
    }
}

pub(crate) fn page_table(page_size: usize, max_pages: usize) -> Result<()> {
    require(page_size > 0, "a page must hold at least one key")?;
    limits::check("keys in a page", page_size, KEYS)?;
    limits::check_product("keys in a sequence (page table columns times page size)", max_pages, page_size, KEYS)
}

fn sparse(problem: &Problem, pool: Pool, extra: Option<Pool>) -> Result<()> {
    require(problem.kv_heads == 1 && problem.k_as_v, "sparse keys have one head, and serve as V")?;
    require(!problem.q_rope && !problem.k_rope, "sparse keys take no q_rope or k_rope")?;
    require(problem.mask == Mask::None, "sparse keys take no mask")?;
    require(problem.format == Format::Plain, "sparse keys take their format from each pool")?;
    let is_fp4 = matches!(pool.format, Format::Fp4V41 | Format::Fp4V41Interleaved);
    require(!is_fp4, "in a pool, rows of 288 bytes are V4.1's entries of 512 channels, and can only be extra_k")?;
    for pool in [Some(pool), extra].into_iter().flatten() {
        let is_read = pool.format != Format::Fp8 && !pool.format.is_index_key();
        require(is_read, "a sparse pool is 16-bit, or has rows of 584, 656, 528 or 288 bytes")?;
        check_format(pool.format, problem.dtype, problem.head_dim)?;
        require(pool.page_size > 0, "a page must hold at least one key")?;
        limits::check_product("slots in a pool", pool.pages.max(1), pool.page_size, INDEX)?;
        if let Selection::Window { len: count, .. } | Selection::Compressed { ratio: count, .. } = pool.selection {
            require(count > 0, "a window and a compression ratio must be at least 1")?;
            limits::check("tokens in a window or a compressed entry", count, KEYS)?;
        }
        pool.selection.max_pages().map_or(Ok(()), |max_pages| page_table(pool.page_size, max_pages))?;
    }
    match (pool.selection, extra.map(|extra| extra.selection)) {
        (Selection::Compressed { .. }, _) | (_, Some(Selection::Window { .. })) => {
            require(false, "only the first pool can be a window, and only the second compressed")
        }
        (Selection::Window { .. }, _) => Ok(()),
        (_, Some(Selection::Compressed { .. })) => require(false, "compressed entries with no lists go with a window"),
        _ => require(!problem.kv_lens, "listed keys take their lengths from topk_lens, not kv_lens"),
    }?;
    let lists = problem.keys.pools().filter_map(|pool| pool.selection.list());
    limits::check("gathered keys a query", lists.fold(0, |all, (topk, _)| topk.saturating_add(all)), GATHERED_KEYS)
}

fn storage(problem: &Problem) -> Result<()> {
    require(problem.format.record().is_none(), "records, such as those of 584 bytes, are for sparse keys")?;
    check_format(problem.format, problem.dtype, problem.head_dim)?;
    if problem.fp8_queries {
        require(problem.format == Format::Fp8, "an FP8 q needs a dense, ragged or paged FP8 cache")?;
        require(problem.dtype == DType::Bf16, format_args!("an FP8 q gives bf16, not {}", problem.dtype))?;
    }
    require(
        !problem.transposed_v || (matches!(problem.keys, Keys::Dense { .. }) && !problem.k_as_v),
        "only a dense V of its own can be transposed",
    )
}

fn scores(problem: &Problem) -> Result<()> {
    require(problem.scale.is_finite(), format_args!("the scale must be finite, not {}", problem.scale))?;
    if let Some(softcap) = problem.softcap {
        require(
            softcap.is_normal() && softcap > 0.0,
            format_args!("the softcap must be positive and finite, not {softcap}"),
        )?;
    }
    require(problem.mask != Mask::Window(0), "a window must hold at least one key")?;
    require(
        problem.sink_bias.is_none() || matches!(problem.mask, Mask::Segmented { .. }),
        "sink_bias needs the segmented mask",
    )
}

/// The options that need the keys' positions.
fn positional(problem: &Problem) -> Result<()> {
    let options = [
        ("chunk", problem.chunk.is_some()),
        ("key_ranges", problem.key_ranges),
        ("bias", problem.bias.is_some()),
        ("alibi_slopes", problem.alibi_slopes.is_some()),
    ];
    if let Some((name, _)) = options.into_iter().find(|option| option.1) {
        require(!matches!(problem.keys, Keys::Gathered { .. }), format_args!("sparse keys take no {name}"))?;
        require(!matches!(problem.mask, Mask::Segmented { .. }), format_args!("the segmented mask takes no {name}"))?;
    }
    require(problem.chunk != Some(0), "a chunk must hold at least one key")?;
    problem.bias.map_or(Ok(()), |given| bias(problem, given))
}

fn bias(problem: &Problem, Bias { dtype, batch, heads, queries, keys }: Bias) -> Result<()> {
    require(
        [DType::F32, DType::Bool, problem.dtype].contains(&dtype),
        format_args!("bias must be f32, bool or {} like q, not {dtype}", problem.dtype),
    )?;
    let [outer, tokens] = problem.queries.extents().map(|extent| extent as usize);
    for (name, given, full) in
        [("sequences", batch, outer), ("heads", heads, problem.heads), ("queries", queries, tokens)]
    {
        require(given == 1 || given == full, format_args!("bias must have 1 or {full} {name}, not {given}"))?;
    }
    if let Keys::Dense { len } = problem.keys {
        require(keys == len, format_args!("bias must have a column for each of the {len} keys, not {keys}"))?;
    }
    limits::check("columns of bias", keys, KEYS)
}

fn output(problem: &Problem) -> Result<()> {
    require(!(problem.unnormalised && problem.sink), "an unnormalised output has no denominator for a sink to join")?;
    if let Some(rows) = problem.inverse_rope {
        require(matches!(problem.keys, Keys::Gathered { .. }), "inverse RoPE is for sparse keys")?;
        require(problem.v_dim >= 64, "inverse RoPE needs at least 64 channels")?;
        require(rows > 0, "rope_table must have at least one row")?;
        limits::check("rows of rope_table", rows, INDEX)?;
    }
    require(!problem.clear_padding || problem.queries.are_ragged(), "only ragged queries have padding to clear")?;
    require(problem.max_sms != Some(0), "max_sms must be at least 1")?;
    require(problem.splits != Some(0), "there must be at least one split")?;
    limits::check("splits", problem.splits.unwrap_or(1), KEYS)
}
