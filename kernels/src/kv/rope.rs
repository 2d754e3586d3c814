//! MLA's rotary channels, where they lie in tensors of their own. They are the last slab of a tile.

use fmha_params::kv::Rope;
use fmha_params::pipeline::layout::SLAB_COLUMNS;
use fmha_params::tensor::Rows;

/// Their slab.
pub const SLAB: u32 = Rope::FIRST / SLAB_COLUMNS;

/// Whether the call has this tensor of [`Rope`]. In all but the dense kernels of 576 channels, that is a constant.
pub fn is_apart(rope: Rows) -> bool {
    rope.exists() && const { matches!(crate::VARIANT.family.tiling(), Some(tiling) if tiling.qk_dim > Rope::FIRST) }
}
