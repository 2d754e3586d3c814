//! The same kernel with FP8 products: Q, K, P and V are all e4m3.
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 | runs the tile scheduler | `works` | |
//! | 1 | loads K and V | `keys`, `stored` | `works` |
//! | 2, 3 | [`transpose`] V, as 8-bit operands must be K-major. The first also loads Q | `values`, `queries` | `works`, `stored` |
//! | 4 to 7, 8 to 11, ... | [`consumer`]: a warpgroup for each sub-tile of Q | the output | `works`, `queries`, `keys`, `values` |

mod consumer;
mod exact;
mod transpose;

use fmha_params::attention::Args;
use fmha_params::attention::sm90::dense::CONTROL_BYTES;
use fmha_params::kv::tma::Maps;
use fmha_params::pipeline::Work;
use fmha_params::pipeline::layout::ROW_BYTES;

use super::config::{PLAN, QueryTile, REGISTERS, Rings, SUBTILES, TILING};
use super::queries::{clear_padding, schedule};
use crate::kv::rings;
use crate::kv::tma::{BlockLoader, subtile_box};
use crate::pipeline::ring::{Producer, Ring, STAGE_BARRIER_BYTES};
use crate::ptx::tma::{Map, Reuse};
use crate::ptx::{barrier, cta, pdl, shared, warp};
use transpose::{StoredValues, Transposer};

crate::entry!(|maps: &Maps, args: Args| {
    let rings = || Rings::new(&args, TILING, [PLAN.queries, PLAN.keys, PLAN.control], false);
    if cta::thread() == 0 {
        init(rings());
    }
    cta::sync();
    pdl::launch_dependents();

    let warp = warp::index();
    if warp < 4 {
        cta::release_registers::<{ REGISTERS.0 }>();
        match warp {
            0 => schedule(&args, rings()),
            1 => load(maps, &args, rings()),
            _ => transpose_and_load_queries(maps, &args, rings(), warp - 2),
        }
    } else {
        cta::claim_registers::<{ REGISTERS.1 }>();
        consumer::run(maps, &args, rings(), warp / 4 - 1);
    }
});

/// The ring in which V arrives.
fn stored() -> Ring<StoredValues> {
    const BARRIERS: u32 = rings::control_bytes(TILING);
    const { assert!(BARRIERS + TILING.stages * STAGE_BARRIER_BYTES <= CONTROL_BYTES) };
    let base = shared::base_afresh();
    Ring::new(base + PLAN.stored_values, base + PLAN.control + BARRIERS, TILING.stages)
}

fn init(rings: Rings) {
    let consumers = 4 * SUBTILES;
    rings.works.init(1, 1 + transpose::WARPS + consumers);
    rings.queries.init(1, 4);
    rings.keys.init(1, consumers);
    stored().init(1, transpose::WARPS);
    rings.values.init(transpose::WARPS, consumers);
    if let Some(throttle) = rings.throttle {
        throttle.init();
    }
    barrier::publish_barriers();
}

fn load(maps: &Maps, args: &Args, rings: Rings) {
    let (keys, values) = (BlockLoader::keys(maps, args, false), BlockLoader::values(maps, args));
    let ends = (rings.keys.producer(), stored().producer());
    keys.throttling(rings.throttle).run_with(values, rings.works.consumer(), ends);
}

/// Q waits for the last scores of the tile before. That delays no V, which is not needed until a softmax later.
fn transpose_and_load_queries(maps: &Maps, args: &Args, rings: Rings, index: u32) {
    let (mut works, mut queries) = (rings.works.consumer(), rings.queries.producer());
    let (mut from, mut to) = (stored().consumer(), rings.values.producer());
    if index == 0 {
        clear_padding(args, rings);
        Map::new(&maps.q).warm();
    }
    loop {
        let work = works.take();
        let blocks = warp::uniform(work.blocks.len());
        if blocks == 0 {
            return;
        }
        if index == 0 {
            load_queries(maps, args, &work, &mut queries);
        }
        let transposer = Transposer::new(index);
        for _ in 0..blocks {
            let (stored, (transposed, full)) = (from.wait(), to.acquire());
            transposer.run(stored.buffer, transposed);
            shared::fence_for_async();
            warp::sync();
            stored.release();
            full.arrive_if(warp::lane() == 0);
            warp::sync();
        }
    }
}

/// One lane issues every copy. After lanes have done so side by side, the assembler no longer trusts the warp to be
/// together, and has too few registers to transpose.
fn load_queries(maps: &Maps, args: &Args, work: &Work, queries: &mut Producer<QueryTile>) {
    let (map, rows) = (Map::new(&maps.q), args.schedule.subtile_tokens * args.schedule.tile_heads);
    let boxes = |subtile| (0..QueryTile::SLABS).map(move |slab| (slab, subtile_box(args, work, subtile, slab)));
    warp::alone(|| (0..SUBTILES).flat_map(boxes).for_each(|(_, from)| map.prefetch(from)));
    for subtile in 0..SUBTILES {
        let (tile, full) = queries.acquire();
        warp::alone(|| {
            full.expect_if(true, rows * QueryTile::SLABS * ROW_BYTES);
            boxes(subtile).for_each(|(slab, from)| map.load(from, tile.slab_row(slab, 0), full, Reuse::Never));
        });
    }
}
