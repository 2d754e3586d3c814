//! Threads and shared memory of the Hopper attention kernel.

use crate::arch::{Footprint, SHARED_LIMIT};
use crate::attention::{Source, Tiling};
use crate::pipeline::layout::tile_bytes;

/// The room for barriers and for the queue of work.
pub const CONTROL_BYTES: u32 = 1024;

/// Offsets into shared memory.
#[derive(Clone, Copy, Debug)]
pub struct SharedPlan {
    /// One tile of Q for each sub-tile.
    pub queries: u32,
    /// The stages of K, and then those of V. K takes over the latter when it is V.
    pub keys: u32,
    /// With FP8 products, the stages in which V arrives. Those above then hold its transpose.
    pub stored_values: u32,
    /// One tile for each sub-tile, through which TMA stores its output. Without room for it, threads store the rows.
    pub output: Option<u32>,
    /// In the kernels for score modifiers, if there is room: a block of 16-bit bias for each warp's rows. One of `f32` starts
    /// as many bytes earlier, and so takes the output's room too.
    pub bias: Option<u32>,
    /// Barriers and the queue of work.
    pub control: u32,
}

impl SharedPlan {
    /// The plan for `tiling`.
    pub const fn new(tiling: Tiling) -> Self {
        let rows = tiling.subtiles * tiling.subtile_rows;
        let keys = tile_bytes(rows, tiling.stored_columns());
        let values = keys + tiling.stages * tile_bytes(tiling.keys, tiling.stored_columns());
        let transposed_bytes = if matches!(tiling.source, Source::Fp8) { tiling.keys * tiling.v_dim } else { 0 };
        let stored_values = values + tiling.stages * transposed_bytes;
        let end = stored_values + tiling.stages * tile_bytes(tiling.keys, tiling.columns_of(tiling.v_dim));
        let end_with_output = end + tile_bytes(rows, tiling.v_dim);
        let (output, control) =
            if end_with_output + CONTROL_BYTES <= SHARED_LIMIT { (Some(end), end_with_output) } else { (None, end) };
        let bias_bytes = tile_bytes(rows, tiling.keys.next_multiple_of(64));
        let start = if control < end + bias_bytes { end + bias_bytes } else { control };
        let end_with_bias = start + bias_bytes;
        let has_bias = tiling.modifiers && end_with_bias + CONTROL_BYTES <= SHARED_LIMIT;
        let (bias, control) = if has_bias { (Some(start), end_with_bias) } else { (None, control) };
        assert!(control + CONTROL_BYTES <= SHARED_LIMIT);
        Self { queries: 0, keys, stored_values, output, bias, control }
    }
}

/// The warps that copy K, and as many for V, where TMA does not. A product 256 wide does not assemble for more threads,
/// and two sub-tiles leave no registers for more.
pub const fn copier_warps(tiling: Tiling) -> u32 {
    match tiling.source {
        Source::Direct | Source::Fp8 => 0,
        Source::Converted if tiling.v_dim > 128 || tiling.subtiles > 1 => 2,
        Source::Converted => 4,
    }
}

/// A warpgroup that loads, one for each sub-tile, and the warps that copy.
pub const fn footprint(tiling: Tiling) -> Footprint {
    let shared_bytes = SharedPlan::new(tiling).control + CONTROL_BYTES;
    Footprint { threads: 128 * (1 + tiling.subtiles) + 64 * copier_warps(tiling), shared_bytes, ctas_per_sm: 1 }
}
