//! Hopper attention for values of 512 channels, in tiles of 64 rows.
//!
//! Such a tile's output takes half of the SM's registers, and its Q a quarter, so the roles divide the products between
//! them instead of the rows:
//!
//! | Warps | Role | Keeps in registers | Does |
//! |---|---|---|---|
//! | 0 to 3 | [`scorer`] | Q | `Q K^T` and the softmax |
//! | 4 to 7 | left [`half`] | output channels 0 to 255 | `P V`; loads those channels of Q, K and V |
//! | 8 to 11 | right [`half`] | output channels 256 to 511 | likewise; warp 8 also keeps the [`works`] coming |
//!
//! Everything passes through one ring of [`stage`]s, as a sequence of *items*: a tile's Q, its blocks, the next
//! tile's Q, and so on. So the loads run ahead across tiles, and one tile's output is stored under the next one's scores.
//! Only the `source` knows where the items come from.

mod half;
mod scorer;
#[cfg_attr(family = "wide", expect(dead_code, reason = "only gathered keys need all of it"))]
mod stage;
#[cfg_attr(family = "wide", expect(dead_code, reason = "likewise"))]
mod works;

#[cfg(family = "wide")]
#[path = "dense.rs"]
mod source;
#[cfg(family = "wide_gathered")]
#[path = "gathered/mod.rs"]
mod source;

use fmha_params::layout::ROW_BYTES;
use fmha_params::schedule::Work;
use fmha_params::wide::{KEYS, SharedPlan};

use crate::epilogue::Row;
use crate::fragment::Quad;
use crate::ptx::tma::{Map, Reuse};
use crate::ptx::{barrier, cluster, cta, grid, warp};
use crate::source::tma::panel_box;
use source::Call;
use stage::{Side, Stage};

const QK_DIM: u32 = source::QK_DIM;
const PLAN: SharedPlan = SharedPlan::new(QK_DIM);
const STAGES: u32 = PLAN.stages;

/// Whether Q and K have a ninth slab, which V lacks.
const HAS_TAIL: bool = QK_DIM > 512;

/// Registers for a thread of the scorer and for one of a half.
const REGISTERS: [u32; 2] = [184, 160];

fn run(call: Call) {
    if cta::thread() == 0 {
        stage::init(|side| call.arrivals(side));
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
        half::run(call, Side(warpgroup - 1));
    }
    // A CTA must not exit while its peer may still arrive on its barriers.
    if is_paired {
        cluster::sync();
    }
}

/// The thread's two rows of the tile, which are the same for thread `t` of each role.
fn rows(call: Call) -> [Row; 2] {
    Quad::rows().map(|row| Row::new(&call.args().schedule, 0, cta::thread() / 32 % 4 * 16 + row))
}

/// Loads one side of a tile's Q, from one warp. It arrives once, and once more for a ninth slab.
fn load_query(call: Call, work: &Work, stage: Stage, side: Side) {
    let (args, full, lane) = (call.args(), stage.full(side), warp::lane());
    let slab_bytes = args.schedule.panel_tokens * args.schedule.tile_heads * ROW_BYTES;
    full.expect_if(lane == 0, 4 * slab_bytes);
    full.expect_if(side.has_tail() & (lane == 0), slab_bytes);
    if lane < 4 + u32::from(side.has_tail()) {
        let slab = side.first_slab() + lane;
        Map::new(&call.maps.q).load(panel_box(args, work, 0, slab), stage.tile().slab_row(slab, 0), full, Reuse::Never);
    }
}

/// The number, in its warpgroup, of the four threads that share those rows.
fn quad() -> u32 {
    cta::thread() % 128 / 4
}

/// Whether this thread speaks for its four.
fn is_quad_leader() -> bool {
    cta::thread().is_multiple_of(4)
}
