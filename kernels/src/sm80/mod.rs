//! Attention over dense, ragged or paged keys for Ampere and every later GPU, with `mma.sync` and `cp.async`.
//!
//! There are no roles: every warp copies its share of each block, and computes its share of the tile. Two CTAs share an
//! SM, so that one's softmax and barriers run under the other's products.
//!
//! | Module | Job |
//! |---|---|
//! | [`pipeline`] | keeps blocks of K and V on their way, and hands them out in order |
//! | [`band`] | one warp's rows: the scores, the softmax and the output |
//! | [`products`] | the two matrix products |
//!
//! A CTA stays on its SM until the schedule is exhausted. Warps and shared memory are laid out by [`Plan`].

mod band;
mod pipeline;
mod products;

use fmha_params::args::Args;
use fmha_params::schedule::Walk;
use fmha_params::sm80::Plan;
use fmha_params::variant::Tiling;

use crate::ptx::{cta, grid, shared, warp};
use crate::schedule::{SharedWork, ThisWarp, start_walk};
use crate::tile::{Shared, Tile};
use band::Band;
use pipeline::Pipeline;

const TILING: Tiling = crate::VARIANT.family.tiling().unwrap();
const PLAN: Plan = Plan::new(TILING);
const KEYS: u32 = TILING.keys;

type QueryTile = Tile<{ TILING.panel_rows }, { TILING.qk_dim }>;
type KeyTile = Tile<KEYS, { TILING.qk_dim }>;
type ValueTile = Tile<KEYS, { TILING.v_dim }>;

crate::entry!(|args: Args| run(&args));

fn run(args: &Args) {
    grid::let_next_kernel_start();
    grid::wait_for_earlier_kernels();
    let warp = warp::index();
    if warp == 0 {
        save(start_walk(args, KEYS));
    }
    let mut finished: Option<(Band, SharedWork)> = None;
    let mut turn = 0;
    loop {
        let work = SharedWork::nth(shared::base() + PLAN.works, turn);
        share_next(args, warp, work);
        let (mut pipeline, is_end) = (Pipeline::new(args, warp, work), warp::any(work.read().is_end()));
        if !is_end {
            pipeline.start();
        }
        // The tile before is stored while the first loads of this one are on their way.
        if let Some((band, work)) = finished {
            band.store(args, &work.read());
        }
        if is_end {
            return;
        }
        finished = Some((Band::compute(args, warp, work, pipeline), work));
        turn ^= 1;
    }
}

/// Puts the next tile in `work`. Once all warps are here, they have also left the last tile's buffers.
fn share_next(args: &Args, warp: u32, work: SharedWork) {
    if warp == 0 {
        let progress = shared::load_words(shared::base() + PLAN.progress).map(warp::uniform);
        let mut walk = Walk::resume(KEYS, grid::cta(), grid::ctas(), progress);
        work.write(walk.next(args, ThisWarp));
        save(walk);
    }
    cta::sync();
}

/// The products leave no register for the walk.
fn save(walk: Walk) {
    // Every lane has read the old progress.
    warp::sync();
    shared::store_words_if(true, shared::base() + PLAN.progress, walk.progress());
    warp::sync();
}
