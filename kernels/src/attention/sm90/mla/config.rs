//! This compilation's tile sizes and barriers, and its queue of work.

use fmha_params::Span;
use fmha_params::arch::Element;
pub use fmha_params::attention::sm90::mla::STAGES;
use fmha_params::attention::sm90::mla::{KEYS, SharedPlan, WORK_BYTES, WORK_STAGES};

use crate::pipeline::ring::{Held, Ring, STAGE_BARRIER_BYTES};
use crate::pipeline::tile::Shared;
use crate::pipeline::work::SharedWork;
use crate::ptx::{shared, warp};

pub const QK_DIM: u32 = cfg_select! {
    family = "sm90_mla" => crate::VARIANT.family.tiling().unwrap().qk_dim,
    _ => crate::VARIANT.family.sparse_tiling().unwrap().qk_dim,
};
/// The FP8 formats go with bf16 alone.
pub const READS_FP8: bool = matches!(crate::VARIANT.element, Element::Bf16);
pub const PLAN: SharedPlan = SharedPlan::new(QK_DIM);

/// Registers for a thread that loads and for one that computes.
pub const REGISTERS: [u32; 2] = [32, 160];

crate::named_barriers! {
    QK_WARPS[1]: 128;
    PV_WARPS[2]: 128;
    BOTH_PV_WARPS[1]: 256;
}

pub type Scores = [f32; KEYS as usize / 2];
pub type Output = [f32; 128];

/// The queue of work.
pub fn works() -> Ring<SharedWork> {
    const { assert!(STAGE_BARRIER_BYTES + SharedWork::BYTES <= WORK_BYTES) };
    let barriers = shared::base() + PLAN.works;
    Ring::new(barriers + WORK_STAGES * STAGE_BARRIER_BYTES, barriers, WORK_STAGES)
}

/// Gives a tile's work back for this warp.
pub fn release(work: Held<SharedWork>) {
    warp::sync();
    work.release();
    // The assembler takes a loop that ends with one lane's instruction to be divergent, and uses no uniform register in
    // it.
    warp::sync();
}

/// The blocks of a tile: none once there is no more work.
pub fn blocks_of(work: SharedWork) -> Span {
    warp::uniform_span(work.read().blocks)
}
