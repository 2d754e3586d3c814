//! What a kernel is specialised on. Everything else (lengths, masks, group sizes) is a run-time value.

use crate::arch::{Arch, Element, Footprint};
use crate::attention::sm100::{self, Form};
use crate::attention::{Source, SparseTiling, Tiling, sm80, sm90};
use crate::indexer::{self, MergePlan};
use crate::ops::combine::CombineGrid;
use crate::ops::{compress, norm_rope, plan, repack, repair, row, row_grid};

/// A kernel's source module, with the constants that it is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Attention with `mma.sync`, which takes every format and every V.
    Sm80Dense(Tiling),
    /// Hopper attention for heads of up to 256 channels.
    Sm90Dense(Tiling),
    /// Hopper attention for values of 512 channels.
    Sm90Mla(Tiling),
    /// The same over sparse KV of exactly this many channels, and whether that is in V4.1's records.
    Sm90MlaSparse(u32, bool),
    /// Hopper attention over sparse KV of 512 channels, with the keys as the tall side of the products.
    Sm90SparseDecode(sm90::sparse_decode::Shape),
    /// Blackwell attention.
    Sm100Dense(Tiling, Form),
    /// The same over sparse KV of this many channels.
    Sm100Sparse(u32, Form),
    /// Blackwell attention over FP8 sparse KV of 512 channels, with the keys as the tall side and this many rows.
    Sm100SparseDecode(u32),
    /// Attention for sequences with few rows to a KV head, from Hopper on.
    Sm90Decode(Tiling),
    /// Attention over sparse KV for tiles of few rows, on any architecture.
    Sm80Sparse(sm80::sparse::Shape),
    /// Orders and splits the sequences of a batch, from their lengths on the device.
    Plan,
    /// Combines the partials of tiles whose keys were split.
    Combine,
    /// Copies queries, or keys and values, into the workspace in a form that a faster kernel takes.
    Repack,
    /// Computes again the rows that have met a NaN in a key which `bias` or `key_ranges` hides.
    Repair,
    /// Combines normalised results over disjoint keys.
    Merge,
    /// Writes new rows into a 16-bit or FP8 cache.
    Append,
    /// Normalises, rotates and quantises rows, into a tensor or into the slots of a pool.
    NormRope,
    /// Pools tokens into compressed entries.
    CompressPool,
    /// Takes those through the steps of [`Self::NormRope`], and keeps the last tokens for the next call.
    CompressStore,
    /// The indexer's scores and top-k.
    IndexTopk(indexer::Shape),
    /// Chooses among the best keys of each part of the indexer's split rows.
    IndexMerge(Arch),
}

impl Family {
    /// The value of `cfg(family)` that selects its source.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sm80Dense(_) => "sm80_dense",
            Self::Sm80Sparse(_) => "sm80_sparse",
            Self::Sm90Dense(_) => "sm90_dense",
            Self::Sm90Decode(_) => "sm90_decode",
            Self::Sm90Mla(_) => "sm90_mla",
            Self::Sm90MlaSparse(..) => "sm90_mla_sparse",
            Self::Sm90SparseDecode(_) => "sm90_sparse_decode",
            Self::Sm100Dense(..) => "sm100_dense",
            Self::Sm100Sparse(..) => "sm100_sparse",
            Self::Sm100SparseDecode(_) => "sm100_sparse_decode",
            Self::Plan => "plan",
            Self::Combine => "combine",
            Self::Repack => "repack",
            Self::Repair => "repair",
            Self::Merge => "merge",
            Self::Append => "append",
            Self::NormRope => "norm_rope",
            Self::CompressPool => "compress_pool",
            Self::CompressStore => "compress_store",
            Self::IndexTopk(_) => "index_topk",
            Self::IndexMerge(_) => "index_merge",
        }
    }

    /// Its tile sizes, if it is attention over dense, ragged or paged keys.
    pub const fn tiling(self) -> Option<Tiling> {
        match self {
            Self::Sm80Dense(tiling) | Self::Sm90Dense(tiling) | Self::Sm90Mla(tiling) => Some(tiling),
            Self::Sm100Dense(tiling, _) | Self::Sm90Decode(tiling) => Some(tiling),
            _ => None,
        }
    }

    /// Its tile sizes and the form of its products, if those are `tcgen05`'s with the queries as the tall side.
    pub const fn blackwell(self) -> Option<(Tiling, Form)> {
        match self {
            Self::Sm100Dense(tiling, form) => Some((tiling, form)),
            Self::Sm100Sparse(qk_dim, form) => Some((sm100::sparse(qk_dim, form), form)),
            _ => None,
        }
    }

    /// Whether Q, K, P and V are all e4m3 in its products.
    pub const fn has_fp8_products(self) -> bool {
        matches!(self, Self::Sm90Dense(tiling) | Self::Sm100Dense(tiling, _) if matches!(tiling.source, Source::Fp8))
    }

    /// Whether the scales of an FP8 Q and K join the softmax's own factor, tile by tile, and so cost no pass.
    pub const fn folds_scales(self) -> bool {
        match self {
            // These meet scales in a prefill over repacked keys. Wider heads have no register for it, and time for a pass.
            Self::Sm90Dense(Tiling { source: Source::Direct, subtiles, v_dim, softmax, modifiers, .. }) => {
                subtiles > 1 && v_dim <= 128 && softmax && !modifiers
            }
            Self::Sm90Dense(_) => true,
            _ => self.has_fp8_products(),
        }
    }

    /// The CTAs that share each tile and its products. They have one tile scheduler, to which they count as one CTA.
    pub const fn ctas_per_tile(self) -> u32 {
        if let Some((_, form)) = self.blackwell() { form.ctas } else { 1 }
    }

    /// Whether those are two.
    pub const fn shares_products(self) -> bool {
        self.ctas_per_tile() > 1
    }

    /// Whether those have half of each sub-tile's rows, and not a sub-tile each. They take only 16-bit K as V.
    pub const fn halves_rows(self) -> bool {
        matches!(self.blackwell(), Some((_, form)) if form.halves_rows())
    }

    /// What it can do, if it is attention over sparse KV.
    pub const fn sparse_tiling(self) -> Option<SparseTiling> {
        match self {
            Self::Sm80Sparse(shape) => Some(shape.sparse_tiling()),
            Self::Sm90SparseDecode(shape) => Some(shape.sparse_tiling()),
            Self::Sm90MlaSparse(qk_dim, _) => Some(sm90::mla::sparse_tiling(qk_dim)),
            Self::Sm100Sparse(qk_dim, form) => Some(sm100::sparse_tiling(qk_dim, form)),
            Self::Sm100SparseDecode(rows) => Some(sm100::sparse_decode::sparse_tiling(rows)),
            _ => None,
        }
    }

    /// Whether it reads V4.1's records. It is used only where a pool has them.
    pub const fn reads_v41(self) -> bool {
        matches!(self, Self::Sm80Sparse(sm80::sparse::Shape { reads_v41: true, .. }) | Self::Sm90MlaSparse(_, true))
    }

    /// Whether it takes sparse keys that are narrower than its tile.
    pub const fn pads_sparse_keys(self) -> bool {
        matches!(self, Self::Sm80Sparse(_) | Self::Sm100Sparse(576, Form::REPEATED))
    }

    /// Whether two CTAs can [share their loads](crate::pipeline::Schedule::shares_loads).
    pub const fn shares_loads(self) -> bool {
        matches!(self, Self::Sm90Dense(tiling) if tiling.subtiles > 1 && !tiling.modifiers && tiling.qk_dim.div_ceil(64) % 2 == 0 && matches!(tiling.source, Source::Direct))
            || matches!(self, Self::Sm90Mla(Tiling { source: Source::Direct, .. }))
    }

    /// Whether it can run in [`Order::StreamK`](crate::pipeline::Order::StreamK). Three sub-tiles are never the choice
    /// for a batch of decodes, and leave the scheduler's warp too few registers.
    pub const fn has_stream_k(self) -> bool {
        !matches!(self, Self::Sm90Dense(Tiling { subtiles: 3, .. }))
    }

    /// Whether it has no score modifier but the scale, and leaves the others to a variant that is made for them.
    pub const fn only_scales(self) -> bool {
        match self {
            Self::Sm90Dense(Tiling {
                source: Source::Direct, subtiles: 2.., modifiers: false, qk_dim, v_dim, ..
            }) => qk_dim == v_dim,
            _ => false,
        }
    }

    /// Whether it has the code for `chunk` and `key_ranges`. Three sub-tiles of 64 channels have no registers for it.
    pub const fn has_ranges(self) -> bool {
        !matches!(self, Self::Sm90Dense(Tiling { source: Source::Direct, subtiles: 3, qk_dim: 64, .. }))
    }

    /// Whether it has the code for ALiBi and `bias`.
    pub const fn adds_bias(self) -> bool {
        match self.tiling() {
            Some(tiling) => tiling.softmax && !self.only_scales() && !self.has_fp8_products(),
            None => matches!(self, Self::Repair),
        }
    }

    /// The element types that it is compiled for. The two-products diagnostic and FP8 pools have only one, and the plan
    /// kernel reads none.
    pub const fn elements(self, arch: Arch) -> &'static [Element] {
        match (self, self.tiling()) {
            (Self::Sm90SparseDecode(sm90::sparse_decode::Shape { is_fp8: true, .. }), _)
            | (Self::Sm80Sparse(sm80::sparse::Shape { reads_v41: true, .. }) | Self::Sm90MlaSparse(_, true), _)
            | (Self::Sm100SparseDecode(_) | Self::Plan, _)
            | (
                Self::NormRope | Self::CompressPool | Self::CompressStore | Self::IndexTopk(_) | Self::IndexMerge(_),
                _,
            )
            | (_, Some(Tiling { softmax: false, .. })) => &[Element::Bf16],
            // Ampere repacks only an FP8 Q.
            (Self::Repack, _) if matches!(arch, Arch::Sm80) => &[Element::Bf16],
            _ if self.has_fp8_products() => &[Element::Bf16],
            _ => &[Element::Bf16, Element::F16],
        }
    }

    /// Its threads and shared memory.
    pub const fn footprint(self) -> Footprint {
        match self {
            Self::Sm80Dense(tiling) => sm80::dense::footprint(tiling),
            Self::Sm90Dense(tiling) => sm90::dense::footprint(tiling),
            Self::Sm90Mla(tiling) => sm90::mla::footprint(tiling.qk_dim),
            Self::Sm90MlaSparse(qk_dim, _) => sm90::mla::footprint(qk_dim),
            Self::Sm100Dense(tiling, form) => sm100::footprint(tiling, form),
            Self::Sm100Sparse(qk_dim, form) => sm100::footprint(sm100::sparse(qk_dim, form), form),
            Self::Sm100SparseDecode(_) => sm100::sparse_decode::FOOTPRINT,
            Self::Sm90Decode(tiling) => sm90::decode::footprint(tiling),
            Self::Sm90SparseDecode(_) => sm90::sparse_decode::FOOTPRINT,
            Self::Sm80Sparse(shape) => shape.footprint(),
            Self::Plan => Footprint { threads: plan::THREADS, shared_bytes: plan::SHARED_BYTES, ctas_per_sm: 1 },
            Self::Combine => {
                Footprint { threads: CombineGrid::THREADS, shared_bytes: 0, ctas_per_sm: CombineGrid::CTAS_PER_SM }
            }
            Self::Repack => repack::FOOTPRINT,
            Self::Repair => Footprint { threads: repair::THREADS, shared_bytes: 0, ctas_per_sm: repair::CTAS_PER_SM },
            Self::IndexTopk(shape) => shape.footprint(),
            Self::IndexMerge(arch) => MergePlan::footprint(arch),
            Self::Merge | Self::Append => Footprint { threads: row_grid::THREADS, shared_bytes: 0, ctas_per_sm: 1 },
            Self::NormRope => Footprint {
                threads: row::THREADS,
                shared_bytes: row::WARPS * norm_rope::STAGES * norm_rope::STAGE_BYTES,
                ctas_per_sm: row::CTAS_PER_SM,
            },
            Self::CompressStore => Footprint { threads: row::THREADS, shared_bytes: 0, ctas_per_sm: row::CTAS_PER_SM },
            Self::CompressPool => Footprint {
                threads: row::THREADS,
                shared_bytes: compress::SHARED_BYTES,
                ctas_per_sm: compress::CTAS_PER_SM,
            },
        }
    }
}
