//! Attention for tiles of 8 to 32 query rows over dense, ragged or paged KV, with TMA and `mma.sync`.
//!
//! Such a call runs at the speed of DRAM, so all that can be saved is the time before its first byte and after its
//! last. The kernel is therefore short, and asks for its first keys while the kernel before is still running.
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 | the [PDL prefetch](crate::kv::prefetch) | L2 | |
//! | 1 | runs the tile scheduler and loads Q | `works`, `queries` | |
//! | 2 | loads K | `keys` | `works` |
//! | 3 | loads V | `values` | `works` |
//! | 4 on | [`consumer`]: each takes 16 keys of every block | the output | all four rings |
//!
//! | | |
//! |---|---|
//! | Shared memory | Q, the stages of K and of V, and each warp's sums: [`SharedPlan`](fmha_params::attention::sm90::decode::SharedPlan) |
//! | Barriers | a pair of mbarriers for each stage of the [`Rings`]; `CONSUMERS` at the end of a tile: [`config`] |

mod config;
mod consumer;
mod epilogue;
mod products;
mod queries;

use fmha_params::attention::Args;
use fmha_params::kv::tma::Maps;

use crate::kv::rings::Arrivals;
use crate::kv::tma::{BlockLoader, schedule_and_load_queries};
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{cta, pdl, warp};
use config::{KEYS, PLAN, REGISTERS, Rings, STARTED, TEAM, TILING};

crate::entry!(|maps: &Maps, args: Args| {
    pdl::launch_dependents();
    let rings = || Rings::new(&args, TILING, [PLAN.queries, PLAN.keys, PLAN.control], false);
    if cta::thread() == 128 {
        rings().init(Arrivals { work_readers: TEAM + 2, queries: [1, TEAM], blocks: [1, TEAM] });
    }
    warp::sync();

    if warp::index() < 4 {
        cta::release_registers::<{ REGISTERS[0] }>();
        load(maps, &args, rings(), warp::index());
    } else {
        STARTED.meet();
        cta::claim_registers::<{ REGISTERS[1] }>();
        consumer::run(&args, rings(), warp::index() - 4);
    }
});

/// Two roles share each copy of the code, so that it is fetched once.
fn load(maps: &Maps, args: &Args, rings: Rings, warp: u32) {
    if warp < 2 {
        let ends = (rings.works.producer(), rings.queries.producer());
        return schedule_and_load_queries(
            maps,
            args,
            KEYS,
            1,
            ends,
            rings.throttle,
            (ThisWarp { is_early: warp == 0 }, || STARTED.meet()),
        );
    }
    STARTED.meet();
    let (loader, ring) = if warp == 2 {
        (BlockLoader::keys(maps, args, false).throttling(rings.throttle), rings.keys)
    } else {
        (BlockLoader::values(maps, args).keeping_unseen(), rings.values)
    };
    loader.run(rings.works.consumer(), ring.producer());
}
