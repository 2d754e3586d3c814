//! Starts a CTA's first loads on their way to L2 while the kernel before is still running, so that DRAM does not rest
//! between the two. Nothing may be read for use that early, but a prefetch can only be useless, not wrong.

use fmha_params::args::{Args, Maps, Storage};
use fmha_params::layout::{ROW_BYTES, SLAB_COLUMNS};
use fmha_params::schedule::Work;

use super::KeyPlace;
use crate::ptx::tma::Map;
use crate::ptx::warp;
use crate::schedule::Walker;

/// Of K, and as many of V.
const BYTES: u32 = 48 * 1024;

/// Prefetches the first keys and values of `work`, whose blocks have `keys` rows of `slabs`. A lane takes one run.
pub fn prefetch_keys(maps: &Maps, args: &Args, work: &Work, keys: u32, slabs: u32) {
    let distance = warp::lane() * args.schedule.run_rows;
    let key = work.blocks.start * keys + distance;
    if distance < BYTES / (slabs * ROW_BYTES) && key < work.seen.end.min(work.blocks.end * keys) {
        let place = KeyPlace::read(args, work, key, Walker { is_scout: true });
        for slab in 0..slabs {
            let corner = [slab * SLAB_COLUMNS, place.token, work.kv_head, place.outer];
            Map::new(&maps.k.run).prefetch_for_one_use(corner);
            if args.v.storage != Storage::SameAsKeys {
                Map::new(&maps.v.run).prefetch_for_one_use(corner);
            }
        }
    }
}
