//! `mm_prefix_ranges` as fmha's `key_ranges`. A query's window and its ranges all hold its own key, so together they
//! are one range of keys.

use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Error, Layout, Result, Shape, Tensor, bail};
use fmha::Queries;

const FURTHEST: i64 = i32::MAX as i64;

/// The keys of each query, as u32 `(total_q, 2)`, or `None` if the window says as much. It does not wait for the GPU.
pub(crate) fn key_ranges(
    ranges: &Tensor,
    queries: Queries,
    seqlens_q: &Tensor,
    kv_lens: &Tensor,
    window: [Option<usize>; 2],
) -> Result<Option<Tensor>> {
    let (batch, total) = (queries.batch(), queries.tokens());
    if ranges.dtype() != DType::I32 || !matches!(ranges.dims(), &[rows, _, 2] if rows == batch) {
        bail!("mm_prefix_ranges must be i32, with the shape ({batch}, ranges, 2), not {ranges:?}");
    }
    if window == [None; 2] || ranges.elem_count() == 0 || total == 0 {
        return Ok(None);
    }
    let number = |value: i64| Tensor::new(&[[value]], ranges.device());
    let (ends, tokens) = (widened(&seqlens_q.narrow(0, 1, batch)?)?, Tensor::arange(0, total as i64, ranges.device())?);
    let passed = tokens.unsqueeze(1)?.broadcast_ge(&ends.unsqueeze(0)?)?.to_dtype(DType::U32)?;
    let sequences = passed.sum(1)?.minimum(batch as u32 - 1)?;
    let positions = (tokens + (widened(kv_lens)? - ends)?.index_select(&sequences, 0)?)?.unsqueeze(1)?;

    let [left, right] = window.map(|side| side.map_or(FURTHEST, |keys| keys.min(FURTHEST as usize) as i64));
    let (first, stop) = (positions.broadcast_sub(&number(left)?)?, positions.broadcast_add(&number(right + 1)?)?);
    let own = widened(ranges)?.index_select(&sequences, 0)?;
    let (starts, stops) = (own.narrow(2, 0, 1)?.squeeze(2)?, own.narrow(2, 1, 1)?.squeeze(2)?);
    let is_inside = (starts.broadcast_le(&positions)? * stops.broadcast_gt(&positions)?)?;
    let first = is_inside.where_cond(&starts.broadcast_minimum(&first)?, &first.expand(starts.shape())?)?.min(1)?;
    let stop = is_inside.where_cond(&stops.broadcast_maximum(&stop)?, &stop.expand(stops.shape())?)?.max(1)?;
    Tensor::stack(&[first, stop], 1)?.clamp(0_i64, FURTHEST)?.to_dtype(DType::U32)?.contiguous().map(Some)
}

/// Integers as i64. On a GPU candle has no arithmetic, cast or strided copy for i32, so their bits pass through u32.
fn widened(x: &Tensor) -> Result<Tensor> {
    if x.dtype() != DType::I32 {
        return x.to_dtype(DType::I64);
    }
    if !x.is_contiguous() {
        return Tensor::stack(&(0..x.dim(0)?).map(|row| widened(&x.get(row)?)).collect::<Result<Vec<_>>>()?, 0);
    }
    let bits = x.apply_op1_no_bwd(&Bits)?.to_dtype(DType::I64)?;
    bits.gt(FURTHEST)?.where_cond(&bits.broadcast_sub(&Tensor::new(1_i64 << 32, x.device())?)?, &bits)
}

/// Copies contiguous i32 into u32.
struct Bits;

impl CustomOp1 for Bits {
    fn name(&self) -> &'static str {
        "bits"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let values = &storage.as_slice::<i32>()?[layout.start_offset()..][..layout.shape().elem_count()];
        Ok((CpuStorage::U32(values.iter().map(|value| value.cast_unsigned()).collect()), layout.shape().clone()))
    }

    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        let values = storage.as_cuda_slice::<i32>()?.slice(layout.start_offset()..);
        // SAFETY: the two types have the same size, and any bits are valid in both.
        let bits = unsafe { values.transmute::<u32>(layout.shape().elem_count()) };
        let bits = bits.ok_or_else(|| Error::msg("a tensor is larger than its storage"))?;
        let slice = CudaStorageSlice::U32(storage.device.cuda_stream().clone_dtod(&bits).w()?);
        Ok((CudaStorage { slice, device: storage.device.clone() }, layout.shape().clone()))
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn ranges_widen_the_windows_of_their_own_queries() -> Result<()> {
        // The queries stand at 6 to 9, and at 0 and 1. The last row is in no sequence.
        let (seqlens_q, kv_lens) =
            (Tensor::new(&[0_i32, 4, 6], &Device::Cpu)?, Tensor::new(&[10_u32, 2], &Device::Cpu)?);
        let ranges = Tensor::new(&[[[2_i32, 8], [7, 9], [0, 99]], [[-1, 2], [-1, -1], [0, 99]]], &Device::Cpu)?
            .narrow(1, 0, 2)?;
        let queries = Queries::Ragged { batch: 2, total: 7, max_len: 4 };
        let found = |window| key_ranges(&ranges, queries, &seqlens_q, &kv_lens, window);
        let windowed = found([Some(1), Some(0)])?.unwrap().to_vec2::<u32>()?;
        assert_eq!(windowed[..6], [[2, 8], [2, 9], [7, 9], [8, 10], [0, 2], [0, 2]]);
        assert_eq!(found([None, Some(0)])?.unwrap().to_vec2::<u32>()?[2..4], [[0, 9], [0, 10]]);
        assert!(found([None; 2])?.is_none());
        assert!(key_ranges(&ranges.get(0)?, queries, &seqlens_q, &kv_lens, [None; 2]).is_err());
        Ok(())
    }
}
