//! Hopper attention for values of 512 channels, in tiles of 64 rows.
//!
//! Such a tile's output takes half of the SM's registers, and its Q a quarter, so the roles divide the products between
//! them instead of the rows:
//!
//! | Warps | Role | Keeps in registers | Does |
//! |---|---|---|---|
//! | 0 to 3 | [`scorer`] | Q | `Q K^T` and the softmax |
//! | 4 to 7 | left [`half`] | output channels 0 to 255 | `P V`; loads those channels of Q, K and V |
//! | 8 to 11 | right [`half`] | output channels 256 to 511 | likewise; warp 8 also walks the schedule |
//!
//! Everything passes through one ring of [`stage`]s, as a sequence of *items*: a tile's Q, its blocks, the next
//! tile's Q, and so on. So the loads run ahead across tiles, and one tile's output is stored under the next one's scores.
//! Only the `source` knows where the items come from.

mod half;
mod scorer;
mod stage;
mod works;

#[cfg(family = "wide")]
#[path = "dense.rs"]
mod source;

use fmha_params::wide::{KEYS, SharedPlan};

use crate::ptx::{barrier, cluster, cta, grid, warp};
use source::Call;

const QK_DIM: u32 = source::QK_DIM;
const PLAN: SharedPlan = SharedPlan::new(QK_DIM);
const STAGES: u32 = PLAN.stages;

/// Whether Q and K have a ninth slab, which V lacks.
const HAS_TAIL: bool = QK_DIM > 512;

/// Registers for a thread of the scorer and for one of a half.
const REGISTERS: [u32; 2] = [184, 160];

fn run(call: Call) {
    if cta::thread() == 0 {
        stage::init(source::arrivals(call));
        works::init();
        barrier::publish_barriers();
    }
    let is_paired = call.ctas() > 1;
    if is_paired {
        cluster::sync()
    } else {
        cta::sync()
    }
    grid::let_next_kernel_start();

    let warpgroup = warp::index() / 4;
    if warpgroup == 0 {
        cta::claim_registers::<{ REGISTERS[0] }>();
        scorer::run(call);
    } else {
        cta::release_registers::<{ REGISTERS[1] }>();
        half::run(call, stage::Side(warpgroup - 1));
    }
    // A CTA must not exit while its peer may still arrive on its barriers.
    if is_paired {
        cluster::sync();
    }
}
