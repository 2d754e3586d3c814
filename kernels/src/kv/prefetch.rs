//! Under PDL, starts a CTA's first loads on their way to L2 while the kernel before is still running, so that DRAM does
//! not rest between the two. Nothing may be read for use that early, but a prefetch can only be useless, not wrong.

use fmha_params::attention::Args;
use fmha_params::kv::Storage;
use fmha_params::kv::tma::{Maps, TensorMap};
use fmha_params::pipeline::Work;
use fmha_params::pipeline::layout::{ROW_BYTES, SLAB_COLUMNS};

use super::dense::KeyPlace;
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::tma::Map;
use crate::ptx::warp;

/// Of K, and as many of V. A byte costs DRAM a tenth more time when it is prefetched, so more do not pay.
const MOST_BYTES: u32 = 64 * 1024;

/// Prefetches at most the first half of the keys and values of `work`.
pub fn prefetch_keys(maps: &Maps, args: &Args, work: &Work) {
    let Some(tiling) = crate::VARIANT.family.tiling() else { return };
    let (keys, slabs) = (tiling.keys, tiling.stored_columns().div_ceil(SLAB_COLUMNS));
    let (first, run_rows) = (work.blocks.start * keys, args.schedule.run_rows);
    let most = (MOST_BYTES / (slabs * ROW_BYTES)).min(work.blocks.len() * keys / 2).min(32 * run_rows);
    let count = warp::uniform(work.seen.end.saturating_sub(first).min(most));
    if count == 0 {
        return;
    }
    // Each lane finds one run, so the page table takes one latency. They are asked for in the order of their use.
    let key = first + (warp::lane() * run_rows).min(count - 1);
    let places = KeyPlace::read(args, work, key, ThisWarp { is_early: true });
    let mut run = 0;
    while run * run_rows < count {
        let [token, outer] = [places.token, places.outer].map(|index| warp::from_lane(index, run));
        let prefetch = |map: &TensorMap| {
            for slab in 0..slabs {
                Map::new(map).prefetch_for_one_use([slab * SLAB_COLUMNS, token, work.kv_head, outer]);
            }
        };
        warp::alone(|| {
            prefetch(&maps.k.run);
            if args.v.storage != Storage::SameAsKeys {
                prefetch(&maps.v.run);
            }
        });
        run += 1;
    }
}
