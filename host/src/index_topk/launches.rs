//! The indexer's grid and workspace, and at each run its arguments.

use fmha_params::Divisor;
use fmha_params::arch::Arch;
use fmha_params::indexer::{BLOCK, IndexArgs, KeyFormat, Keys, Lists, Shape, Sizes, Splitting, Tiles};
use fmha_params::kv::tma::{TensorMap, run_rows};
use fmha_params::pipeline::Batch;
use fmha_params::pipeline::layout::SLAB_COLUMNS;
use fmha_params::table::{Family, Variant};
use fmha_params::tensor::Rows;

use super::description::IndexTopk;
use crate::Operand::{CuSeqlensQ, K, KvLens, Out, PageTable, Q, QScale, Weights, Workspace};
use crate::driver::{Kernel, Launch, Queue, Swizzle, TensorMapSpec, parameter};
use crate::lowering::{Lowering, Target};
use crate::problem::saturate;
use crate::tensors::Operands;
use crate::{DType, Format, Result};

const WORKSPACE_LIMIT: u64 = 64_000_000;

pub(super) struct Launches {
    index: IndexTopk,
    shape: Shape,
    /// The kernel that scores and selects, and the one that merges.
    variants: [Variant; 2],
    sizes: Sizes,
    /// With no addresses yet, like the lists.
    tiles: Tiles,
    lists: Lists,
    splitting: Splitting,
}

impl Launches {
    pub fn new(index: &IndexTopk, target: Target) -> Self {
        let format = match index.format {
            Format::Fp8Index => KeyFormat::Fp8,
            Format::Fp4Index => KeyFormat::Fp4,
            _ => KeyFormat::Bf16,
        };
        let ([_, page_size, max_pages], queries) = (index.pages(), index.queries);
        // The limits keep these within 32 bits.
        let [size, max_len, topk, ratio, kv_tokens] =
            [queries.batch(), queries.max_len(), index.topk, index.compress_ratio, page_size * max_pages].map(saturate);
        let arch = target.arch.into();
        let is_decode = arch == Arch::Sm90 && format != KeyFormat::Bf16 && max_len <= 1;
        let shape = Shape { arch, format, is_decode };
        let sizes = shape.sizes(max_len, topk);
        let batch = Batch { size, q_tokens: queries.extents()[1], kv_tokens, ..Batch::default() };
        let rows = sizes.rows.value();
        let tiles = Tiles::new(batch, queries.are_ragged(), rows, ratio, topk, rows == 1 && format != KeyFormat::Fp4);

        let of_one = Lists::new(1, rows, topk);
        let (splitting, ctas) = match index.splits.map(saturate).filter(|_| tiles.count > 0) {
            Some(splits @ 2..) if tiles.can_be_split() => (Splitting::Always, tiles.count.saturating_mul(splits)),
            None if tiles.can_be_split()
                && tiles.may_gain_from_splitting(Divisor::new(target.sm_count), of_one.short) =>
            {
                (Splitting::IfFaster, target.sm_count)
            }
            _ => (Splitting::Never, tiles.count.clamp(1, target.sm_count)),
        };
        let most_ctas = (WORKSPACE_LIMIT / of_one.bytes()) as u32;
        let variants = [Family::IndexTopk(shape), Family::IndexMerge(shape.arch)]
            .map(|family| target.variant(family, DType::Bf16));
        let lists = Lists::new(ctas.min(most_ctas), rows, topk);
        Self { index: *index, shape, variants, sizes, tiles, lists, splitting }
    }

    fn may_split(&self) -> bool {
        self.splitting != Splitting::Never
    }

    fn arguments(&self, tensors: &Operands) -> IndexArgs {
        let Self { index, sizes, mut tiles, lists, splitting, .. } = *self;
        (tiles.batch.kv_lens, tiles.batch.cu_seqlens_q) = (tensors[KvLens].address, tensors[CuSeqlensQ].address);
        let [q, weights, q_scale, out] = [Q, Weights, QScale, Out].map(|operand| {
            if index.queries.are_ragged() { tensors[operand].flat_rows() } else { tensors[operand].rows() }
        });
        let (keys, lists) = (self.keys(tensors), Lists { address: tensors[Workspace].address, ..lists });
        let ctas = Divisor::new(lists.ctas);
        let (heads, has_bf16_weights) = (index.heads as u32, index.weights_dtype == DType::Bf16);
        IndexArgs { q, weights, q_scale, out, keys, tiles, lists, sizes, splitting, ctas, heads, has_bf16_weights }
    }

    fn keys(&self, tensors: &Operands) -> Keys {
        let ([pages, page_size, _], pool) = (self.index.pages().map(saturate), tensors[K].rows());
        // Only the stride between pages is free in a pool of records, and that of a single page means nothing.
        let page_stride = if pages == 1 { 0 } else { pool.strides[0] };
        let rows = |offset, stride| Rows { address: pool.address + offset, strides: [page_stride, stride, 0] };
        let (data, scales) = match self.index.format.quantised().map(|record| record.page(page_size, false)) {
            Some(page) => (rows(0, page.data_stride.into()), rows(page.first_scales, page.scale_stride.into())),
            None => (rows(0, pool.strides[1]), pool),
        };
        let is_aligned = (pool.address | page_stride).is_multiple_of(16);
        let run = |most| run_rows(most, if self.index.is_paged() { page_size } else { 0 });
        // A warp looks up all runs of a block at once, and the scales of four keys are the least that TMA copies.
        let suits_tma = run(BLOCK) >= 4 && (self.shape.format == KeyFormat::Bf16 || page_size.is_multiple_of(4));
        let in_bulk = self.shape.arch != Arch::Sm80 && is_aligned && data.exists() && suits_tma;
        Keys {
            data,
            scales,
            table: tensors[PageTable].rows(),
            pages,
            page_size: Divisor::new(page_size.max(1)),
            run_log2: run(if in_bulk { BLOCK } else { 32 }).ilog2(),
            is_aligned,
            in_bulk,
            are_read_once: self.index.queries.max_len() <= self.sizes.rows.value() as usize,
        }
    }

    /// The keys as `[channel, row, 1, page]`, where the kernel will use TMA's boxes.
    fn map(&self, queue: &Queue, keys: &Keys) -> Result<TensorMap> {
        let format = self.shape.format;
        if format == KeyFormat::Fp4 || !keys.in_bulk {
            return Ok(TensorMap([0; 128]));
        }
        let [page_stride, row_stride, _] = keys.data.strides;
        let map = queue.encode_tensor_map(&TensorMapSpec {
            // Two FP8 codes pass for one element.
            dtype: DType::Bf16,
            address: keys.data.address,
            dims: &[format.data_bytes() / 2, keys.page_size.value(), 1, keys.pages].map(u64::from),
            strides: &[row_stride, 16, if keys.pages == 1 { 16 } else { page_stride }],
            box_dims: &[SLAB_COLUMNS, 1 << keys.run_log2, 1, 1],
            swizzle: Swizzle::Bytes128,
        })?;
        Ok(TensorMap(map.0))
    }
}

impl Lowering for Launches {
    fn kernel_names(&self) -> Vec<String> {
        self.variants[..1 + usize::from(self.may_split())].iter().map(Variant::to_string).collect()
    }

    fn workspace_bytes(&self) -> usize {
        if self.may_split() { self.lists.bytes() as usize } else { 0 }
    }

    unsafe fn launch(&self, queue: &Queue, kernels: &[Kernel], tensors: &Operands) -> Result<()> {
        let (mut args, Lists { ctas, rows, .. }) = (self.arguments(tensors), self.lists);
        let mut map = self.map(queue, &args.keys)?;
        // SAFETY: these are the kernels' parameters, and describe the caller's tensors.
        unsafe {
            queue.launch(
                &kernels[0],
                &Launch::of(self.variants[0], ctas),
                &[parameter(&mut map), parameter(&mut args)],
            )?;
            if self.may_split() {
                queue.launch(&kernels[1], &Launch::of(self.variants[1], ctas * rows), &[parameter(&mut args)])?;
            }
        }
        Ok(())
    }
}
