//! Hopper attention over dense, ragged or paged KV, for heads of up to 256 channels: a persistent, warp-specialised
//! kernel with ping-pong between its warpgroups.
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 | [`producer`]: runs the tile scheduler and loads Q | `works`, `queries` | |
//! | 1 | loads K | `keys` | `works` |
//! | 2 | loads V | `values` | `works` |
//! | 3 | with one sub-tile, the [PDL prefetch](crate::kv::prefetch); with three, the tile scheduler | L2, or `works` | |
//! | 4 to 7, 8 to 11, ... | [`consumer`]: a warpgroup for each sub-tile of Q | the output | all four rings |
//! | after those | for FP8, small pages or a transposed V, copy K and V in place of warps 1 and 2 | `keys`, `values` | `works` |
//!
//! | | |
//! |---|---|
//! | Shared memory | Q, the stages of K and of V, the staged output, and perhaps a [`staged_bias`]: [`SharedPlan`](fmha_params::attention::sm90::dense::SharedPlan) |
//! | Barriers | a pair of mbarriers for each stage of the [`Rings`]; `PING_PONG` and `EPILOGUE` for each sub-tile: [`config`] |

mod block_range;
mod config;
mod consumer;
mod producer;
mod staged_bias;
mod subtile;

use fmha_params::attention::Args;
use fmha_params::kv::Storage;
use fmha_params::kv::tma::Maps;

use crate::kv::rings::Arrivals;
use crate::kv::tma::sharing_ctas;
use crate::ptx::{cluster, cta, pdl, warp};
use config::{
    HAS_SCHEDULER_WARP, IS_CONVERTED, KEPT, LOADERS, PLAN, REGISTERS, Rings, SUBTILES, TILING, TRADES_REGISTERS,
};

crate::entry!(|maps: &Maps, args: Args| {
    let keys_are_values = TILING.takes_keys_as_values() && args.v.storage == Storage::SameAsKeys;
    let rings = || Rings::new(&args, TILING, [PLAN.queries, PLAN.keys, PLAN.control], keys_are_values);
    let (ctas, consumers) = (sharing_ctas(&args), 4 * SUBTILES);
    if cta::thread() == 0 {
        let work_readers =
            consumers + u32::from(HAS_SCHEDULER_WARP) + if keys_are_values { LOADERS } else { 2 * LOADERS };
        rings().init(Arrivals { work_readers, queries: [1, 4], blocks: [LOADERS, consumers * ctas] });
    }
    if ctas == 1 {
        cta::sync()
    } else {
        cluster::sync()
    }
    pdl::launch_dependents();

    let warp = warp::index();
    if warp < 4 {
        if TRADES_REGISTERS {
            cta::release_registers::<{ REGISTERS.0 }>();
        }
        producer::load(maps, &args, rings(), warp);
    } else if IS_CONVERTED && warp >= 4 * (1 + SUBTILES) {
        if REGISTERS.2 != KEPT {
            cta::release_registers::<{ REGISTERS.2 }>();
        }
        #[cfg(converted)]
        producer::copy(&args, rings(), warp - 4 * (1 + SUBTILES));
    } else {
        if TRADES_REGISTERS {
            cta::claim_registers::<{ REGISTERS.1 }>();
        }
        consumer::run(maps, &args, rings(), warp / 4 - 1);
    }
});
