//! Attention for tiles of at most 8 query rows over dense, ragged or paged keys, with TMA and `mma.sync`.
//!
//! Such a call runs at the speed of DRAM, so all that can be saved is the time before its first byte and after its last.
//! The kernel is therefore short, and asks for its first keys while the kernel before is still running.
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 | the [scout](crate::source::scout) | L2 | |
//! | 1 | walks the schedule and loads Q | `works`, `queries` | |
//! | 2 | loads K | `keys` | `works` |
//! | 3 | loads V | `values` | `works` |
//! | 4 on | 16 keys of every block each: [`compute`] | the output | all four rings |

mod compute;
mod products;

use fmha_params::args::{Args, Maps};
use fmha_params::decode::{CONTROL_BYTES, ROWS, SharedPlan, team};
use fmha_params::schedule::Order;
use fmha_params::variant::Tiling;

use crate::ptx::{barrier, cta, grid, shared, warp};
use crate::ring::{Ring, STAGE_BARRIER_BYTES};
use crate::schedule::{SharedWork, Walker};
use crate::source::pace::Pace;
use crate::source::tma::{BlockLoader, schedule_and_load_queries};
use crate::tile::{Shared, Tile};

const TILING: Tiling = crate::VARIANT.family.tiling().unwrap();
const PLAN: SharedPlan = SharedPlan::new(TILING);
const KEYS: u32 = TILING.keys;
const DIM: u32 = TILING.qk_dim;
const TEAM: u32 = team(TILING);

/// The tile that is ending, the one that is starting, and two that the loads may have reached.
const WORK_STAGES: u32 = 4;

/// Registers for a thread that loads and for one that computes.
const REGISTERS: [u32; 2] = if TEAM == 4 { [64, 192] } else { [48, 96] };

type QueryTile = Tile<ROWS, DIM>;
/// A block of K or of V, as it is stored.
type Block = Tile<KEYS, { TILING.stored_columns() }>;

/// Everything that passes between the roles.
#[derive(Clone, Copy)]
struct Rings {
    works: Ring<SharedWork>,
    queries: Ring<QueryTile>,
    keys: Ring<Block>,
    values: Ring<Block>,
    pace: Option<Pace>,
}

impl Rings {
    fn new(args: &Args) -> Self {
        const STAGES: u32 = WORK_STAGES + 1 + 2 * TILING.stages;
        const { assert!((STAGES + 1) * STAGE_BARRIER_BYTES + WORK_STAGES * SharedWork::BYTES <= CONTROL_BYTES) };
        let base = shared::base();
        let barriers = |stage: u32| base + PLAN.control + stage * STAGE_BARRIER_BYTES;
        Self {
            works: Ring::new(barriers(STAGES + 1), barriers(0), WORK_STAGES),
            queries: Ring::new(base + PLAN.queries, barriers(WORK_STAGES), 1),
            keys: Ring::new(base + PLAN.keys, barriers(WORK_STAGES + 1), TILING.stages),
            values: Ring::new(base + PLAN.values, barriers(WORK_STAGES + 1 + TILING.stages), TILING.stages),
            pace: (args.schedule.order == Order::Tickets).then_some(Pace::at(barriers(STAGES))),
        }
    }

    /// Every warp that reads a stage gives it back for itself.
    fn init(&self) {
        self.works.init(1, TEAM + 2);
        self.queries.init(1, TEAM);
        self.keys.init(1, TEAM);
        self.values.init(1, TEAM);
        if let Some(pace) = self.pace {
            pace.init();
        }
        barrier::publish_barriers();
    }
}

crate::entry!(|maps: &Maps, args: Args| {
    grid::let_next_kernel_start();
    let (rings, warp) = (Rings::new(&args), warp::index());
    if cta::thread() == 0 {
        rings.init();
    }
    cta::sync();

    if warp < 4 {
        cta::release_registers::<{ REGISTERS[0] }>();
        load(maps, &args, rings, warp);
    } else {
        cta::claim_registers::<{ REGISTERS[1] }>();
        compute::run(&args, rings, warp - 4);
    }
});

/// Two roles share each copy of the code, so that it is fetched once.
fn load(maps: &Maps, args: &Args, rings: Rings, warp: u32) {
    if warp < 2 {
        let ends = (rings.works.producer(), rings.queries.producer());
        return schedule_and_load_queries(maps, args, KEYS, 1, ends, rings.pace, Walker { is_scout: warp == 0 });
    }
    let (loader, ring) = if warp == 2 {
        (BlockLoader::keys(maps, args, false).pacing(rings.pace), rings.keys)
    } else {
        (BlockLoader::values(maps, args), rings.values)
    };
    loader.run(rings.works.consumer(), ring.producer());
}
