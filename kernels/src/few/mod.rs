//! Attention over gathered keys for tiles of 8, 16 or 32 query rows, on every architecture.
//!
//! Both products are transposed, so that the query rows are the narrow side of `mma.sync` and none is padding. Rows of
//! keys stay in shared memory as the pool stores them; FP8 is widened in registers, and its scales are applied in `f32`.
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 to 3 | walk the schedule and copy a quarter of the keys each: [`loader`] | `works`, `keys` | |
//! | 4 to 7 | `K Q^T` over 128 channels each: [`scorer`] | `scores` | `works`, `keys` |
//! | 8 to 11 | `V^T P^T` for 128 channels each: [`accumulator`] | the output | `weights`, and the keys that they name |
//! | 12 to 15 | the softmax of 8 rows each, if there are so many: [`weigher`] | `weights` | `works`, `keys`, `scores` |

mod accumulator;
mod buffers;
mod copier;
mod keys;
mod loader;
mod scorer;
mod weigher;

use fmha_params::few::{CONTROL_BYTES, Few, GROUP_ROWS, MOST_STAGES, TEAM, WEIGHT_STAGES};
use fmha_params::gathered::Gathered;
use fmha_params::schedule::Work;
use fmha_params::variant::Family;

use crate::ptx::cta::{self, NamedBarrier};
use crate::ptx::{grid, shared, warp};
use crate::ring::{Ring, STAGE_BARRIER_BYTES};
use crate::schedule::SharedWork;
use crate::tile::Shared;
use buffers::{PartialScores, Weights};
use keys::{Blocks, Stage};

const FEW: Few = match crate::VARIANT.family {
    Family::Few(few) => few,
    _ => unreachable!(),
};
const KEYS: u32 = FEW.keys;
/// Groups of 8 query rows in a tile.
const GROUPS: usize = (FEW.rows / GROUP_ROWS) as usize;
/// Runs of 16 keys in a block.
const RUNS: usize = KEYS as usize / 16;
/// Slabs of 64 channels for each warp that scores or accumulates.
const SLABS: usize = 2;

const WORK_STAGES: u32 = 4;

/// A thread's registers in each role, in the order of the table.
const REGISTERS: [u32; 4] = if FEW.rows == 32 { [64, 160, 216, 72] } else { [88, 160, 176, 88] };

/// Everything that passes between the roles.
#[derive(Clone, Copy)]
struct Rings {
    works: Ring<SharedWork>,
    keys: Ring<Stage>,
    scores: Ring<PartialScores>,
    weights: Ring<Weights>,
}

impl Rings {
    fn new(call: &Gathered) -> Self {
        const STAGES: u32 = MOST_STAGES + WEIGHT_STAGES + FEW.score_stages() + WORK_STAGES;
        const { assert!(STAGES * STAGE_BARRIER_BYTES + WORK_STAGES * SharedWork::BYTES <= CONTROL_BYTES) };
        let base = shared::base();
        let barriers = |stage: u32| base + stage * STAGE_BARRIER_BYTES;
        Self {
            keys: Ring::new(0, barriers(0), Stage::count(call)),
            weights: Ring::new(base + FEW.weights_offset(), barriers(MOST_STAGES), WEIGHT_STAGES),
            scores: Ring::new(base + CONTROL_BYTES, barriers(MOST_STAGES + WEIGHT_STAGES), FEW.score_stages()),
            works: Ring::new(barriers(STAGES), barriers(STAGES - WORK_STAGES), WORK_STAGES),
        }
    }

    /// Each stage is set up by a lane of its own.
    ///
    /// Keys are there once each loading thread's copies are, and each loading warp has said which rows exist.
    fn init(&self) {
        let weighers = GROUPS as u32;
        let (warp, stage) = (cta::thread() / 32, warp::lane());
        if warp == 0 && stage < WORK_STAGES {
            self.works.stage(stage).init(1, TEAM + weighers);
        } else if warp == 1 && stage < MOST_STAGES {
            self.keys.stage(stage).init(33 * TEAM, 2 * TEAM + weighers);
        } else if warp == 2 && stage < FEW.score_stages() {
            self.scores.stage(stage).init(TEAM, weighers);
        } else if warp == 3 && stage < WEIGHT_STAGES {
            self.weights.stage(stage).init(weighers, TEAM);
        }
        warp::sync();
    }
}

crate::entry!(|call: Gathered| {
    let rings = Rings::new(&call);
    rings.init();
    cta::sync();
    grid::let_next_kernel_start();

    let (team, member) = (warp::index() / TEAM, || warp::index() % TEAM);
    if team == 0 {
        cta::set_registers::<{ REGISTERS[0] }>();
        loader::run(&call, rings, member());
    } else if team == 1 {
        cta::set_registers::<{ REGISTERS[1] }>();
        scorer::run(&call, rings, member());
    } else if team == 2 {
        cta::set_registers::<{ REGISTERS[2] }>();
        accumulator::run(&call, rings, member());
    } else {
        cta::set_registers::<{ REGISTERS[3] }>();
        if member() < GROUPS as u32 {
            weigher::run(&call, rings, member());
        }
    }
});

/// Syncs a role's warps, from which the assembler learns that none has diverged and uniform registers will do.
fn converge<const THREADS: u32>(team: NamedBarrier<THREADS>) {
    team.sync();
}

/// Gives `visit` each tile in turn. `team` is a barrier for the role's warps.
fn for_each_tile<const THREADS: u32>(rings: Rings, team: NamedBarrier<THREADS>, mut visit: impl FnMut(&Work, Blocks)) {
    let mut works = rings.works.consumer();
    loop {
        converge(team);
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = Blocks::of(&work);
        warp::sync();
        held.release();
        if blocks.indices().is_empty() {
            return;
        }
        visit(&work, blocks);
    }
}

/// A lane's place in a matrix product: its row of each 8 x 8 matrix, and which pair of columns it holds.
fn lane_place() -> (u32, u32) {
    (warp::lane() / 4, warp::lane() % 4)
}
