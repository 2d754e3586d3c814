//! The compressor's two launches.

use fmha_params::Divisor;
use fmha_params::ops::compress::{CHANNELS, COPIES, CompressArgs};
use fmha_params::ops::row::{THREADS, Width};
use fmha_params::pipeline::Batch;
use fmha_params::table::{Family, Variant};

use super::description::Compress;
use crate::Operand::{Bias, CuSeqlensQ, EntryPool, Gate, Kv, KvLens, PageTable, State, StateSlots, Workspace};
use crate::driver::{Kernel, Launch, Queue, parameter};
use crate::lowering::{Lowering, Target};
use crate::tensors::Operands;
use crate::{DType, Result, rows};

/// An entry's position and slot.
const PLACE_BYTES: usize = 8;

/// Of an operation that is valid and not empty, whose limits keep every size within 32 bits.
pub(super) struct Launches {
    compress: Compress,
    variants: [Variant; 2],
    ring_ctas: u32,
}

impl Launches {
    pub fn new(compress: Compress, target: Target) -> Self {
        let channels = (compress.tokens.max_len().min(compress.ring_rows) * 2 * compress.columns()) as u32;
        // Most sequences of a large batch bring few tokens, and CTAs that find no work would come in waves.
        let most = target.slots(Family::CompressStore).div_ceil(compress.tokens.batch() as u32);
        Self {
            compress,
            variants: [Family::CompressPool, Family::CompressStore].map(|family| target.variant(family, DType::Bf16)),
            ring_ctas: channels.div_ceil(COPIES * THREADS * CHANNELS).min(most),
        }
    }

    /// The entries that pass from one kernel to the other.
    fn handed_entries(&self) -> usize {
        if self.compress.ratio == 4 { 0 } else { self.compress.rooms().0 }
    }

    fn pooled_bytes(&self) -> usize {
        self.handed_entries() * self.compress.head_dim * DType::F32.size()
    }

    fn arguments(&self, tensors: &Operands) -> CompressArgs {
        let Compress { dtype, tokens, head_dim, ratio, transform, pages, page_size, format, pow2_scale, .. } =
            self.compress;
        let ((entries, each), size) = (self.compress.rooms(), tokens.batch() as u32);
        let [cu_seqlens_q, kv_lens, workspace] =
            [CuSeqlensQ, KvLens, Workspace].map(|operand| tensors[operand].address);
        CompressArgs {
            batch: Batch { cu_seqlens_q, kv_lens, size, q_tokens: tokens.extents()[1], ..Batch::default() },
            inputs: [Kv, Gate]
                .map(|input| if tokens.are_ragged() { tensors[input].flat_rows() } else { tensors[input].rows() }),
            bias: tensors[Bias].address,
            state: tensors[State].rows(),
            state_slots: tensors[StateSlots].address,
            page_table: tensors[PageTable].rows(),
            pooled: workspace,
            places: workspace + self.pooled_bytes() as u64,
            transform: transform.on_device(tensors),
            destination: rows::in_pool(format, page_size as u32, pow2_scale, &tensors[EntryPool]),
            cache: rows::slots(pages, page_size),
            pages: pages as u32,
            max_pages: self.compress.max_pages as u32,
            rings: self.compress.rings as u32,
            ring_rows: Divisor::new(self.compress.ring_rows as u32),
            ring_ctas: Divisor::new(self.ring_ctas),
            entries: entries as u32,
            entries_each: Divisor::new(each.unwrap_or(1) as u32),
            search_step: if each.is_some() { 0 } else { 32_u32.pow((size - 1).max(1).ilog(32)) },
            width: Width::new(head_dim as u32),
            overlaps: ratio == 4,
            is_bf16: dtype == DType::Bf16,
        }
    }
}

impl Lowering for Launches {
    fn kernel_names(&self) -> Vec<String> {
        self.variants.iter().map(Variant::to_string).collect()
    }

    fn workspace_bytes(&self) -> usize {
        self.pooled_bytes() + self.handed_entries() * PLACE_BYTES
    }

    unsafe fn launch(&self, queue: &Queue, kernels: &[Kernel], tensors: &Operands) -> Result<()> {
        let mut args = self.arguments(tensors);
        let ctas = [args.pooling_ctas(), args.storing_ctas() + args.batch.size * self.ring_ctas];
        (0..2).try_for_each(|n| {
            // SAFETY: this is the parameter of both kernels, and describes the caller's tensors.
            unsafe { queue.launch(&kernels[n], &Launch::of(self.variants[n], ctas[n]), &[parameter(&mut args)]) }
        })
    }
}
