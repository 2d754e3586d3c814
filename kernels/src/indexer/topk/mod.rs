//! Scores and selection in one persistent kernel. Scores pass from role to role in shared memory, a block at a time.
//!
//! | Warps | Role | Waits for | Signals |
//! |---|---|---|---|
//! | 0 to 3 | [`loader`]: find the CTA's [work](schedule), and copy its keys | | `works`, `keys` |
//! | 4 to 7 | [`selector`]: a warp for each of four rows, or several for each of fewer | `works`, `scores` | |
//! | from 8 | [`scorer`]: two warpgroups take the blocks in turn. Ampere has one, and FP4 decode on Hopper three | `works`, `keys` | `scores` |
//!
//! | | |
//! |---|---|
//! | Shared memory | [`SharedPlan`](fmha_params::indexer::SharedPlan), and then the candidates of each row |
//! | Barriers | the mbarriers of the table, and the named ones: [`pipelines`] |

mod loader;
mod pipelines;
mod schedule;
mod scorer;
mod selection;
mod selector;

use fmha_params::indexer::IndexArgs;
use fmha_params::kv::tma::TensorMap;

use crate::ptx::{cta, pdl, warp};
use pipelines::{Pipelines, READY, SET_UP, SHAPE};

const LOADER_REGISTERS: u32 = 48;
const SELECTOR_REGISTERS: u32 = if SHAPE.scorers() == 3 { 72 } else { 80 };
const SCORER_REGISTERS: u32 = if SHAPE.scorers() == 3 { 120 } else { 192 };

crate::entry!(|map: &TensorMap, args: IndexArgs| {
    pdl::launch_dependents();
    let warpgroup = warp::index() / 4;
    if warpgroup == 0 {
        // They find their first work while the others set up.
        cta::set_registers::<LOADER_REGISTERS>();
        return loader::run(map, &args);
    }
    Pipelines::new(&args).init(&args);
    READY.arrive();
    scorer::set_up(|| SET_UP.sync());
    if warpgroup == 1 {
        cta::set_registers::<SELECTOR_REGISTERS>();
        selector::run(&args);
    } else {
        cta::set_registers::<SCORER_REGISTERS>();
        scorer::run(&args);
    }
});
