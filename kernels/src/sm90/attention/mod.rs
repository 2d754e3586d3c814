//! Hopper attention over dense, ragged or paged keys, for heads of up to 256 channels. It serves prefill and decode.
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 | walks the schedule and loads Q | `works`, `queries` | |
//! | 1 | loads K | `keys` | `works` |
//! | 2 | loads V | `values` | `works` |
//! | 3 | with one panel, the [scout](crate::source::scout) | L2 | |
//! | 4 to 7, 8 to 11, ... | one warpgroup for each panel: [`compute`] | the output | all four rings |
//!
//! For FP8 or a transposed V, the warps after those copy K and V in place of warps 1 and 2.
//!
//! A CTA stays on its SM until the schedule is exhausted. Shared memory is laid out by [`SharedPlan`].

mod compute;
mod panel;
mod visit;

use fmha_params::args::{Args, Maps, Storage};
use fmha_params::schedule::Order;
use fmha_params::sm90::{CONTROL_BYTES, SharedPlan, copier_warps};
use fmha_params::variant::{Source, Tiling};

use crate::ptx::{barrier, cluster, cta, grid, shared, warp};
use crate::ring::{Ring, STAGE_BARRIER_BYTES};
use crate::schedule::{SharedWork, Walker};
#[cfg(converted)]
use crate::source::converted::BlockCopier;
use crate::source::pace::Pace;
use crate::source::tma::{BlockLoader, schedule_and_load_queries};
use crate::tile::{Shared, Tile};

const TILING: Tiling = crate::VARIANT.family.tiling().unwrap();
const PLAN: SharedPlan = SharedPlan::new(TILING);
const PANELS: u32 = TILING.panels;
const KEYS: u32 = TILING.keys;
const IS_CONVERTED: bool = matches!(TILING.source, Source::Converted);
/// The warps that fill a stage of K or V.
const LOADERS: u32 = if IS_CONVERTED { copier_warps(TILING) } else { 1 };

/// The tile that is ending, the one that is starting, and two that the loads may have reached.
const WORK_STAGES: u32 = 4;

/// Registers for a thread that loads, one that computes and one that copies.
const REGISTERS: (u32, u32, u32) = match (PANELS, IS_CONVERTED) {
    (3, _) => (32, 160, KEPT),
    (_, false) => (40, 232, KEPT),
    (1, true) => (40, 216, KEPT),
    (_, true) => (40, 208, 56),
};
/// In place of a count: the thread keeps what it starts with.
const KEPT: u32 = 0;
/// Two warpgroups can each have all the registers that a thread can.
const TRADES_REGISTERS: bool = PANELS > 1 || IS_CONVERTED;

type QueryTile = Tile<64, { TILING.qk_dim }>;
type KeyTile = Tile<KEYS, { TILING.qk_dim }>;
type ValueTile = Tile<KEYS, { TILING.v_dim }>;

/// Everything that passes between the roles.
#[derive(Clone, Copy)]
struct Rings {
    works: Ring<SharedWork>,
    /// Stage `p` is panel `p`'s.
    queries: Ring<QueryTile>,
    keys: Ring<KeyTile>,
    /// When K is V this is `keys` again, and only this end gives stages back.
    values: Ring<ValueTile>,
    pace: Option<Pace>,
    keys_are_values: bool,
    /// How many CTAs share the loads of K and V.
    ctas: u32,
}

impl Rings {
    fn new(args: &Args) -> Self {
        const STAGES: u32 = WORK_STAGES + PANELS + 2 * TILING.stages;
        const { assert!((STAGES + 1) * STAGE_BARRIER_BYTES + WORK_STAGES * SharedWork::BYTES <= CONTROL_BYTES) };
        let base = shared::base();
        let barriers = |stage: u32| base + PLAN.control + stage * STAGE_BARRIER_BYTES;

        let keys_are_values = TILING.takes_keys_as_values() && args.v.storage == Storage::SameAsKeys;
        let (stages, skipped) = if keys_are_values { (2 * TILING.stages, 0) } else { (TILING.stages, TILING.stages) };
        Self {
            works: Ring::new(barriers(STAGES + 1), barriers(0), WORK_STAGES),
            queries: Ring::new(base + PLAN.queries, barriers(WORK_STAGES), PANELS),
            keys: Ring::new(base + PLAN.keys, barriers(WORK_STAGES + PANELS), stages),
            values: Ring::new(
                base + PLAN.keys + skipped * KeyTile::BYTES,
                barriers(WORK_STAGES + PANELS + skipped),
                stages,
            ),
            pace: (args.schedule.order == Order::Tickets).then_some(Pace::at(barriers(STAGES))),
            keys_are_values,
            ctas: if crate::VARIANT.family.shares_loads() && args.schedule.order == Order::Paired { 2 } else { 1 },
        }
    }

    /// The CTAs to which the `keys` end gives a stage back.
    fn key_ctas(&self) -> u32 {
        if self.keys_are_values { 0 } else { self.ctas }
    }

    /// Every warp that reads a stage gives it back for itself.
    fn init(&self) {
        let loaders = if self.keys_are_values { LOADERS } else { 2 * LOADERS };
        self.works.init(1, 4 * PANELS + loaders);
        self.queries.init(1, 4);
        self.keys.init(LOADERS, 4 * PANELS * self.ctas);
        if !self.keys_are_values {
            self.values.init(LOADERS, 4 * PANELS * self.ctas);
        }
        if let Some(pace) = self.pace {
            pace.init();
        }
        barrier::publish_barriers();
    }
}

crate::entry!(|maps: &Maps, args: Args| {
    let args = if crate::VARIANT.family.can_split() { args } else { Args { schedule: args.schedule.whole(), ..args } };
    let rings = Rings::new(&args);
    if cta::thread() == 0 {
        rings.init();
    }
    if rings.ctas == 1 {
        cta::sync()
    } else {
        cluster::sync()
    }
    grid::let_next_kernel_start();

    let warp = warp::index();
    if warp < 4 {
        if TRADES_REGISTERS {
            cta::release_registers::<{ REGISTERS.0 }>();
        }
        load(maps, &args, rings, warp);
    } else if IS_CONVERTED && warp >= 4 * (1 + PANELS) {
        if REGISTERS.2 != KEPT {
            cta::release_registers::<{ REGISTERS.2 }>();
        }
        #[cfg(converted)]
        copy(&args, rings, warp - 4 * (1 + PANELS));
    } else {
        if TRADES_REGISTERS {
            cta::claim_registers::<{ REGISTERS.1 }>();
        }
        compute::run(maps, &args, rings, warp / 4 - 1);
    }
});

fn load(maps: &Maps, args: &Args, rings: Rings, warp: u32) {
    let is_scout = PANELS == 1 && !IS_CONVERTED && warp == 3;
    if warp == 0 {
        clear_padding(args, rings);
    }
    match warp {
        _ if warp == 0 || is_scout => {
            let ends = (rings.works.producer(), rings.queries.producer());
            schedule_and_load_queries(maps, args, KEYS, PANELS, ends, rings.pace, Walker { is_scout })
        }
        1 | 2 if IS_CONVERTED => {}
        1 => BlockLoader::keys(maps, args, rings.keys_are_values)
            .pacing(rings.pace)
            .run(rings.works.consumer(), rings.keys.producer()),
        2 if !rings.keys_are_values => {
            BlockLoader::values(maps, args).run(rings.works.consumer(), rings.values.producer())
        }
        _ => {}
    }
}

/// Zeroes the rows of Q that no token fills. A NaN or a huge value there would keep the softmax from settling.
fn clear_padding(args: &Args, rings: Rings) {
    let (mut row, column) = (args.schedule.panel_tokens * args.schedule.tile_heads, 8 * warp::lane());
    while row < 64 {
        for panel in 0..PANELS {
            let tile = rings.queries.held_at(panel).buffer;
            shared::store_words_if(column < TILING.qk_dim, tile.element(row, column), [0; 4]);
        }
        shared::fence_for_async();
        warp::sync();
        row = warp::uniform(row + 1);
    }
}

#[cfg(converted)]
fn copy(args: &Args, rings: Rings, warp: u32) {
    /// One stage is being read and one finished; the others are on their way.
    const AHEAD: u32 = TILING.stages - 2;
    if warp < LOADERS {
        BlockCopier::<LOADERS>::keys(args, warp).run::<AHEAD, _, _>(rings.works.consumer(), rings.keys, rings.pace);
    } else if !rings.keys_are_values {
        BlockCopier::<LOADERS>::values(args, warp - LOADERS).run::<AHEAD, _, _>(
            rings.works.consumer(),
            rings.values,
            None,
        );
    }
}
