//! fmha behind the functions of candle-flash-attn, on candle's own stream.
//!
//! Tensors are bf16 or f16, and views need no copy. Masks face the last query to the last key, and a window of `None`
//! is unbounded. There are no gradients.
#![expect(clippy::too_many_arguments, reason = "the signatures are candle-flash-attn's")]

mod contexts;
mod op;
mod options;
mod prefix_ranges;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use fmha::{Keys, Operand, Queries};
use op::Attention;
pub use options::{FlashAttn, with_max_sms};

/// Loads every kernel. The driver lets a GPU's work finish before it loads one, so a call that needs a new one may wait.
pub fn load_kernels(device: &Device) -> Result<()> {
    let device = contexts::device(device.as_cuda_device()?)?;
    device.load_kernels(device.arch()).map_err(Error::wrap)
}

/// Attention over `q` of `(batch, len_q, heads, dim)`, and `k` and `v` of `(batch, len_k, kv_heads, dim)`.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] over this many keys to each side of the query's own.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(q, k, v, None, softmax_scale, window_size_left, window_size_right, 0.0)
}

/// [`flash_attn`] with ALiBi. `alibi_slopes` is f32, with one for each query head.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_windowed`] with ALiBi.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let (left, right) = (window_size_left, window_size_right);
    flash_attn_alibi_windowed_softcap(q, k, v, Some(alibi_slopes), softmax_scale, left, right, 0.0)
}

/// [`flash_attn_windowed`] with any ALiBi, and a softcap, or 0 for none.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    q.apply_op3(k, v, FlashAttn::new(softmax_scale, alibi_slopes, [window_size_left, window_size_right], Some(softcap)))
}

/// Attention over a ragged batch: `q` is `(total_q, heads, dim)`, and `k` and `v` are `(total_k, kv_heads, dim)`.
/// `seqlens_q` and `seqlens_k` say where each sequence starts, and where the last ends. Rows of no sequence are 0.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let right = causal.then_some(0);
    flash_attn_varlen_windowed(q, k, v, seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, None, right)
}

/// [`flash_attn_varlen`] over this many keys to each side of the query's own.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let (max_q, max_k, left, right) = (max_seqlen_q, max_seqlen_k, window_size_left, window_size_right);
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        seqlens_q,
        seqlens_k,
        max_q,
        max_k,
        softmax_scale,
        left,
        right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with ALiBi.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let (max_q, max_k, scale, right) = (max_seqlen_q, max_seqlen_k, softmax_scale, causal.then_some(0));
    flash_attn_varlen_alibi_windowed(q, k, v, alibi_slopes, seqlens_q, seqlens_k, max_q, max_k, scale, None, right)
}

/// [`flash_attn_varlen_windowed`] with ALiBi.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen_windowed`] with any ALiBi, and a softcap, or 0 for none.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let attention = Attention {
        queries: ragged(q, seqlens_q, max_seqlen_q)?,
        keys: Keys::Ragged { total: k.dim(0)?, max_len: max_seqlen_k },
        indices: vec![(Operand::CuSeqlensQ, seqlens_q.clone()), (Operand::CuSeqlensK, seqlens_k.clone())],
        options: FlashAttn::new(softmax_scale, alibi_slopes, [window_size_left, window_size_right], Some(softcap)),
    };
    q.apply_op3(k, v, attention)
}

/// [`flash_attn_varlen_windowed`] over `k` and `v` of `(pages, page_block_size, kv_heads, dim)`, with a `block_table` of
/// `(batch, max_pages)`. Pages may have any size. `seqlens_k` must be u32.
///
/// `mm_prefix_ranges` is i32, `(batch, ranges, 2)`. A query at a position `start <= p < end` of a range sees all of
/// that range, whatever the window.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    // candle cannot subtract i32 on a GPU.
    if seqlens_k.dtype() != DType::U32 {
        bail!("with a block table, seqlens_k must be u32, not {}", seqlens_k.dtype().as_str());
    }
    let queries = ragged(q, seqlens_q, max_seqlen_q)?;
    let kv_lens = (seqlens_k.narrow(0, 1, queries.batch())? - seqlens_k.narrow(0, 0, queries.batch())?)?;
    let max_pages = block_table.dim(1)?.min(max_seqlen_k.div_ceil(page_block_size.max(1)));
    let page_table = block_table.narrow(1, 0, max_pages)?;
    let mut indices = vec![(Operand::CuSeqlensQ, seqlens_q.clone()), (Operand::PageTable, page_table)];
    let mut window = [window_size_left, window_size_right];
    if let Some(ranges) = mm_prefix_ranges
        && let Some(key_ranges) = prefix_ranges::key_ranges(ranges, queries, seqlens_q, &kv_lens, window)?
    {
        indices.push((Operand::KeyRanges, key_ranges));
        window = [None; 2];
    }
    indices.push((Operand::KvLens, kv_lens));
    let keys = Keys::Paged { pages: k.dim(0)?, page_size: page_block_size, max_pages };
    q.apply_op3(
        k,
        v,
        Attention { queries, keys, indices, options: FlashAttn::new(softmax_scale, None, window, softcap) },
    )
}

fn ragged(q: &Tensor, seqlens_q: &Tensor, max_len: usize) -> Result<Queries> {
    Ok(Queries::Ragged { batch: seqlens_q.dims1()?.saturating_sub(1), total: q.dim(0)?, max_len })
}
