//! Hopper attention for values of 512 channels, in tiles of 64 rows.
//!
//! Such a tile's output takes half of the SM's registers, so the roles divide the products between them, not the rows:
//!
//! | Warps | Role | Keeps in registers | Does |
//! |---|---|---|---|
//! | 0 to 2 | one [`loader`] for each stage | | loads every item that passes through it |
//! | 3 | the walker | | fills the queue of work |
//! | 4 to 7 | [`scorer`] | most of [Q](query) | `Q K^T` and the softmax |
//! | 8 to 11 | left [`half`] | output channels 0 to 255 | `P V`; widens FP8; stores |
//! | 12 to 15 | right [`half`] | output channels 256 to 511 | likewise |
//!
//! Everything passes through one ring of [`stage`]s, as a sequence of *items*: a tile's Q, its blocks, the next tile's Q,
//! and so on. So the loads run ahead across tiles, and one tile's output is stored under the next one's scores.
//! Only the `source` knows where the keys come from.

mod half;
mod loader;
mod query;
mod scorer;
#[cfg_attr(family = "wide", expect(dead_code, reason = "only gathered keys need all of it"))]
mod stage;
mod thread;
mod weights;

#[cfg(family = "wide")]
#[path = "dense.rs"]
mod source;
#[cfg(family = "wide_gathered")]
#[path = "gathered/mod.rs"]
mod source;

use fmha_params::Span;
use fmha_params::wide::{KEYS, SharedPlan, WORK_BYTES, WORK_STAGES};

use crate::epilogue::Row;
use crate::ptx::{barrier, cluster, cta, grid, shared, warp};
use crate::ring::{Held, Ring, STAGE_BARRIER_BYTES};
use crate::schedule::SharedWork;
use crate::tile::Shared;
use source::Call;
use stage::Side;
use thread::Thread;

const QK_DIM: u32 = source::QK_DIM;
const PLAN: SharedPlan = SharedPlan::new(QK_DIM);
const STAGES: u32 = PLAN.stages;

/// Registers for a thread that loads and for one that computes.
const REGISTERS: [u32; 2] = [32, 160];

fn run(call: Call) {
    if cta::thread() == 0 {
        stage::init(source::LOAD_ARRIVALS, call.ctas());
        works().init(1, STAGES + 12);
        barrier::publish_barriers();
    }
    if call.ctas() > 1 {
        cluster::sync()
    } else {
        cta::sync()
    }
    grid::let_next_kernel_start();

    let warp = warp::index();
    if warp < 4 {
        cta::release_registers::<{ REGISTERS[0] }>();
        if warp < STAGES {
            loader::run(call, warp);
        } else if warp == 3 {
            loader::walk(call);
        }
    } else {
        cta::claim_registers::<{ REGISTERS[1] }>();
        if warp < 8 { scorer::run(call) } else { half::run(call, Side(warp / 4 - 2)) }
    }
}

/// The queue of work.
fn works() -> Ring<SharedWork> {
    const { assert!(STAGE_BARRIER_BYTES + SharedWork::BYTES <= WORK_BYTES) };
    let barriers = shared::base() + PLAN.works;
    Ring::new(barriers + WORK_STAGES * STAGE_BARRIER_BYTES, barriers, WORK_STAGES)
}

/// Gives a tile's work back for this warp.
fn release(work: Held<SharedWork>) {
    warp::sync();
    work.release();
    // The assembler takes a loop that ends with one lane's instruction to be divergent, and uses no uniform register in it.
    warp::sync();
}

/// The blocks of a tile: none once there is no more work.
fn blocks_of(work: SharedWork) -> Span {
    warp::uniform_span(work.read().blocks)
}

/// The thread's two rows of the tile, which are the same for thread `t` of each warpgroup.
fn rows(call: Call, thread: Thread) -> [Row; 2] {
    thread.rows().map(|row| Row::new(&call.args().schedule, 0, row))
}
