//! A half of each warp's keys, in registers, times one row's heads.
//!
//! With only the queries read from shared memory, a product takes half of its bandwidth.

use fmha_params::indexer::HEADS;
use fmha_params::pipeline::layout::ROW_BYTES;

use crate::indexer::topk::pipelines::SHAPE;
use crate::indexer::topk::scorer::queries::{self, STEPS};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::wgmma_e4m3;

/// Starts the product of `keys` with the heads of `row`.
///
/// # Safety
/// As for an [`Accumulator`].
pub unsafe fn start(keys: [[u32; 4]; STEPS], row: usize) -> [f32; 32] {
    let heads = |step: usize| queries::tile().column_step(step as u32).advance(row as u32 * HEADS * ROW_BYTES);
    wgmma::fence();
    let mut products;
    // SAFETY: the caller's promise.
    unsafe {
        if SHAPE.has_fp8_products() {
            products = wgmma_e4m3::product(keys[0], heads(0));
            (1..STEPS).for_each(|step| wgmma_e4m3::add_product(&mut products, keys[step], heads(step)));
        } else {
            products = Accumulator::register_product::<0>(keys[0], heads(0));
            (1..STEPS).for_each(|step| products.add_register_product::<0>(keys[step], heads(step), true));
        }
    }
    wgmma::commit();
    products
}
