//! Hopper attention over gathered keys of 512 channels, in tiles of 8 to 64 query rows.
//!
//! Both products are transposed, so that the query rows are the side of `wgmma` that may be narrow, and the keys are the
//! operand that may come from registers. [`plain`] keys go from shared memory straight to the tensor cores. [`quantised`]
//! ones stay FP8 there, and each product widens them on their way.
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 to 3 | copy 16 keys of each block: [`loader`]. The first is also the [`walker`] | `works`, `keys` | `works` |
//! | 4 to 7 | `K Q^T` and the softmax, for those 16 keys each: [`scorer`] | `weights` | `works`, `keys` |
//! | 8 to 15 | `V^T P^T`, for half of the channels in each warpgroup: [`accumulator`] | the output | all three |
//!
//! Launched in clusters, the CTAs of each work on one [`shared_tile`].

mod accumulator;
mod keys;
mod loader;
mod plain;
mod products;
mod quantised;
mod queries;
mod scales;
mod scorer;
mod shared_tile;
mod softmax;
mod walker;
mod weights;

use fmha_params::gathered::Gathered;
use fmha_params::transposed::{CONTROL_BYTES, SharedPlan, Transposed, WEIGHT_STAGES};
use fmha_params::variant::Family;

use crate::ptx::{cluster, cta, grid, shared, warp};
use crate::ring::{Ring, STAGE_BARRIER_BYTES};
use crate::schedule::SharedWork;
use crate::tile::Shared;
use keys::KeyBlock;
use weights::Weights;

const SHAPE: Transposed = match crate::VARIANT.family {
    Family::Sm90Transposed(shape) => shape,
    _ => unreachable!(),
};
/// Query rows in a tile.
const ROWS: u32 = SHAPE.rows;
const IS_FP8: bool = SHAPE.is_fp8;
/// The query rows of which a thread holds scores or channels.
const HELD: usize = ROWS as usize / 4;
const PLAN: SharedPlan = SHAPE.plan();
const WORK_STAGES: u32 = 4;

/// Registers for a thread that loads, one that scores and one that accumulates.
const REGISTERS: [u32; 3] = if ROWS == 64 { [40, 120, 176] } else { [56, 168, 144] };

/// The result of one product. For each 8 query rows: two of them in the thread's upper row, then in its lower one.
type Sums = [f32; 2 * HELD];

/// Slabs of 64 channels in half of the output.
const SLABS: usize = 4;
/// A warpgroup's half of the output.
type Output = [Sums; SLABS];

/// Everything that passes between the roles.
#[derive(Clone, Copy)]
struct Rings {
    works: Ring<SharedWork>,
    keys: Ring<KeyBlock>,
    weights: Ring<Weights>,
}

impl Rings {
    const STAGES: u32 = PLAN.stages + WEIGHT_STAGES + WORK_STAGES;

    fn new() -> Self {
        const BYTES: u32 = Rings::STAGES * STAGE_BARRIER_BYTES + WORK_STAGES * SharedWork::BYTES;
        const { assert!(shared_tile::BARRIER_BYTES + BYTES + walker::PROGRESS_BYTES <= CONTROL_BYTES) };
        let base = shared::base();
        let barriers = |stage: u32| base + PLAN.control + shared_tile::BARRIER_BYTES + stage * STAGE_BARRIER_BYTES;
        Self {
            keys: Ring::new(base + PLAN.keys, barriers(0), PLAN.stages),
            weights: Ring::new(base + PLAN.weights, barriers(PLAN.stages), WEIGHT_STAGES),
            works: Ring::new(barriers(Self::STAGES), barriers(Self::STAGES - WORK_STAGES), WORK_STAGES),
        }
    }

    /// Sets up one `stage`, counted through all rings, or after the last the barriers of a cluster.
    ///
    /// Keys are there once each loading thread's copies are, and each loading warp has said which rows exist.
    fn init(&self, stage: u32) {
        if stage < PLAN.stages {
            self.keys.stage(stage).init(4 * 33, 8);
        } else if stage < PLAN.stages + WEIGHT_STAGES {
            self.weights.stage(stage - PLAN.stages).init(4, 8);
        } else if stage < Self::STAGES {
            self.works.stage(stage - PLAN.stages - WEIGHT_STAGES).init(1, 16);
        } else if stage == Self::STAGES && shared_tile::is_shared() {
            shared_tile::init();
        }
    }
}

crate::entry!(|call: Gathered| {
    grid::let_next_kernel_start();
    let (rings, warp) = (Rings::new(), warp::index());
    if warp == 0 {
        walker::begin(&call, rings);
    } else {
        warp::alone(|| rings.init(warp - 1));
    }
    if shared_tile::is_shared() {
        cluster::arrive();
    }
    cta::sync();

    let team = warp / 4;
    if team == 0 {
        cta::set_registers::<{ REGISTERS[0] }>();
        return loader::run(&call, rings);
    }
    if shared_tile::is_shared() {
        cluster::wait();
    }
    if team == 1 {
        cta::set_registers::<{ REGISTERS[1] }>();
        scorer::run(&call, rings);
    } else {
        cta::set_registers::<{ REGISTERS[2] }>();
        accumulator::run(&call, rings, team - 2);
    }
});

/// This warp's number in its warpgroup.
fn member() -> u32 {
    cta::thread() / 32 % 4
}

/// The query row that is number `held` among this thread's.
fn held_row(held: usize) -> u32 {
    (held / 2 * 8 + held % 2) as u32 + warp::lane() % 4 * 2
}

/// Where [`Sums`] has that row: in the thread's upper row of the product, and in its lower one.
fn registers_of(held: usize) -> [usize; 2] {
    [0, 2].map(|side| held / 2 * 4 + held % 2 + side)
}
