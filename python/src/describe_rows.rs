//! The same as `describe`, for the operations that write rows: `norm_rope`, `append` and `compress`.

use fmha::Operand::{self, *};
use fmha::{Append, Compress, DType, Format, NormRope, Quantise, Queries, RowTransform};

use crate::describe::{PAGED, max_pages};
use crate::error::{Result, invalid};
use crate::options::Options;
use crate::shapes::Shapes;

pub fn norm_rope(shapes: &Shapes, options: &mut Options) -> Result<NormRope> {
    let (batch, [tokens, heads, dim]) = match shapes.dims(X, ["batch", "tokens", "heads", "dim"]) {
        Ok([batch, rest @ ..]) => (Some(batch), rest),
        Err(_) => (None, shapes.dims(X, ["tokens", "heads", "dim"])?),
    };
    let quantise = match options.value::<String>("quantise")?.as_deref() {
        None => None,
        Some("fp8") => Some(Quantise::Fp8),
        Some("fp4") => Some(Quantise::Fp4),
        Some(other) => return Err(invalid(format!("quantise must be fp8, fp4 or None, not `{other}`"))),
    };
    Ok(NormRope::new(tokens, heads, dim, transform(shapes, options)?)
        .batch(batch)
        .quantise(quantise)
        .pow2_scale(!options.flag("no_pow2_scale")?)
        .arch(options.arch()?))
}

pub fn append(shapes: &Shapes, options: &mut Options) -> Result<Append> {
    let [tokens, kv_heads, _] = shapes.dims(NewK, ["tokens", "kv_heads", "dim"])?;
    let dim = shapes.head_dim(NewK, NewKRope)?;
    let [pages, page_size, ..] = shapes.dims(K, PAGED)?;
    let mut append = Append::new(shapes.dtype(NewK)?, tokens, kv_heads, dim, pages, page_size);
    append.slots_dtype = shapes.dtype_among(Slots, &[DType::I32, DType::I64])?;
    if shapes.has(NewV) {
        append.v_dim = shapes.last_dim(NewV)?;
    }
    if shapes.has(Positions) {
        append.transform = Some(transform(shapes, options)?);
    } else if options.flag("hadamard")?
        || options.value::<f32>("eps")?.is_some()
        || shapes.has(Weight)
        || shapes.has(RopeTable)
    {
        return Err(invalid("rope_table, eps, weight and hadamard go with positions"));
    }
    Ok(append
        .k_as_v(!shapes.has(NewV) && !shapes.has(V))
        .k_rope(shapes.has(NewKRope))
        .format(format(shapes, K, dim, options)?)
        .pow2_scale(!options.flag("no_pow2_scale")?)
        .arch(options.arch()?))
}

pub fn compress(shapes: &Shapes, options: &mut Options) -> Result<Compress> {
    let ratio = options.count("compress_ratio")?.ok_or_else(|| invalid("compress_ratio must be 4 or 128, not None"))?;
    let (tokens, columns) = tokens(shapes, options.count("max_seqlen_q")?)?;
    let [pages, page_size, ..] = shapes.dims(EntryPool, ["pages", "page_size", "1", "row"])?;
    let [rings, ring_rows, _] = shapes.dims(State, ["rings", "rows", "2 * columns"])?;
    let (dtype, dim) =
        (shapes.dtype_among(Kv, &[DType::F32, DType::Bf16])?, if ratio == 4 { columns / 2 } else { columns });
    let pool = [pages, page_size, max_pages(shapes, PageTable)?];
    Ok(Compress::new(dtype, tokens, dim, ratio, transform(shapes, options)?, pool)
        .format(format(shapes, EntryPool, dim, options)?)
        .pow2_scale(!options.flag("no_pow2_scale")?)
        .rings(rings)
        .ring_rows(ring_rows)
        .state_slots(shapes.has(StateSlots))
        .arch(options.arch()?))
}

/// The tokens of `kv`, and its columns.
fn tokens(shapes: &Shapes, max_len: Option<usize>) -> Result<(Queries, usize)> {
    if shapes.has(CuSeqlensQ) {
        let [total, columns] = shapes.dims(Kv, ["total", "columns"])?;
        let [offsets] = shapes.dims(CuSeqlensQ, ["batch + 1"])?;
        Ok((Queries::Ragged { batch: offsets.saturating_sub(1), total, max_len: max_len.unwrap_or(total) }, columns))
    } else if max_len.is_some() {
        Err(invalid("max_seqlen_q goes with cu_seqlens_q"))
    } else {
        let [batch, len, columns] = shapes.dims(Kv, ["batch", "tokens", "columns"])?;
        Ok((Queries::Dense { batch, len }, columns))
    }
}

fn transform(shapes: &Shapes, options: &mut Options) -> Result<RowTransform> {
    let [rows, _] = shapes.dims(RopeTable, ["positions", "64"])?;
    Ok(RowTransform::new(rows)
        .eps(options.value::<f32>("eps")?)
        .weight(shapes.has(Weight))
        .hadamard(options.flag("hadamard")?))
}

fn format(shapes: &Shapes, pool: Operand, dim: usize, options: &mut Options) -> Result<Format> {
    let format = shapes.format_for(pool, dim)?;
    match options.flag("interleaved")? {
        true => format.interleaved().ok_or_else(|| invalid("only records of 528 or 288 bytes can be interleaved")),
        false => Ok(format),
    }
}
