//! The warpgroups that turn a block of keys into scores.
//!
//! The keys are the tall side of the products, and a row's 64 heads the wide side. So a thread finds 16 heads of a key
//! in its own registers, beside their weights, and only a quad has to add up. A warp has 32 of the block's keys, in two
//! *halves* of 16. Only the [`products`] differ between the architectures.

mod blocks;
#[cfg(not(arch = "sm100"))]
mod by_warp;
mod fp4;
mod keys;
mod queries;
#[cfg(arch = "sm100")]
mod sm100;
#[cfg(arch = "sm80")]
mod sm80;
#[cfg(arch = "sm90")]
mod sm90;
mod sums;

use fmha_params::indexer::{IndexArgs, KeyFormat};

use super::pipelines::{FORMAT, Pipelines, SHAPE, take};
use crate::ptx::{pdl, warp};
use blocks::Blocks;
#[cfg(arch = "sm80")]
use sm80 as products;
#[cfg(arch = "sm90")]
use sm90 as products;
#[cfg(arch = "sm100")]
use sm100 as products;

/// What the scorers and the selectors do before their roles part. It ends with their `meeting`.
pub fn set_up(meeting: impl FnOnce()) {
    if FORMAT == KeyFormat::Fp4 {
        fp4::write_tables();
    }
    cfg_select! {
        arch = "sm100" => products::Products::set_up(meeting),
        _ => meeting(),
    }
}

/// The whole role.
pub fn run(args: &IndexArgs) {
    let (pipelines, warpgroup) = (Pipelines::new(args), (warp::index() / 4 - 2) % SHAPE.scorers());
    let (mut works, mut blocks) = (pipelines.works.consumer(), Blocks::new(pipelines, warpgroup));
    // Only Blackwell's products have a state: their tensor memory.
    #[cfg(arch = "sm100")]
    let mut products = products::Products::new(warpgroup);
    pdl::wait();
    loop {
        let work = take(&mut works);
        if work.rows == 0 {
            #[cfg(arch = "sm100")]
            products.finish();
            return;
        }
        if !work.blocks.is_empty() {
            blocks.add(work.blocks.len());
            cfg_select! {
                arch = "sm100" => products.score(args, &work, &mut blocks),
                _ => products::score(args, &work, &mut blocks),
            }
        }
    }
}
