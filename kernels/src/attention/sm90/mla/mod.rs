//! Hopper attention for values of 512 channels (MLA, and DeepSeek-V4), over dense or sparse KV, in tiles of 64 rows.
//!
//! Such a tile's output takes half of the SM's registers, so the warpgroups divide the products between them, not the
//! rows:
//!
//! | Warps | Role | Keeps in registers | Does |
//! |---|---|---|---|
//! | 0 to 2 | a [`producer`] for each stage | | loads every item that passes through it |
//! | 3 | the tile scheduler | | fills the queue of work |
//! | 4 to 7 | [`qk`] | most of [Q](query) | `Q K^T` and the softmax |
//! | 8 to 11 | left [`pv`] | output channels 0 to 255 | `P V`; dequantises FP8; stores |
//! | 12 to 15 | right [`pv`] | output channels 256 to 511 | likewise |
//!
//! | | |
//! |---|---|
//! | Shared memory | one ring of [`stage`]s, the rest of Q, and two blocks of [`probs`]: [`SharedPlan`](fmha_params::attention::sm90::mla::SharedPlan) |
//! | Barriers | four mbarriers for each side of a stage; a named barrier for each warpgroup: [`config`] |
//!
//! Everything passes through that ring, as a sequence of *items*: a tile's Q, its blocks, the next tile's Q, and so on.
//! So the loads run ahead across tiles, and one tile's output is stored under the next one's scores. Only the
//! [`KvSource`] knows where the keys come from.

mod config;
#[cfg(family = "sm90_mla")]
mod converted;
#[cfg_attr(family = "sm90_mla", expect(dead_code, reason = "only sparse KV has scales in its rows"))]
mod copied;
#[cfg(family = "sm90_mla")]
mod dense;
#[cfg_attr(family = "sm90_mla", expect(dead_code, reason = "only sparse KV writes them"))]
mod mantissas;
mod probs;
mod producer;
mod pv;
mod qk;
mod query;
mod source;
#[cfg(family = "sm90_mla_sparse")]
mod sparse;
#[cfg_attr(family = "sm90_mla", expect(dead_code, reason = "only sparse KV needs all of it"))]
mod stage;
mod thread;

use crate::ptx::{barrier, cluster, cta, pdl, warp};
use config::{REGISTERS, STAGES, works};
use source::KvSource;
use stage::Side;

fn run<S: KvSource>(source: S) {
    if cta::thread() == 0 {
        stage::init(S::LOAD_ARRIVALS, source.ctas());
        works().init(1, STAGES + 12);
        barrier::publish_barriers();
    }
    if source.ctas() > 1 {
        cluster::sync()
    } else {
        cta::sync()
    }
    pdl::launch_dependents();

    let warp = warp::index();
    if warp < 4 {
        cta::release_registers::<{ REGISTERS[0] }>();
        if warp < STAGES {
            producer::run(source, warp);
        } else if warp == 3 {
            producer::scheduler(source);
        }
    } else {
        cta::claim_registers::<{ REGISTERS[1] }>();
        if warp < 8 { qk::run(source) } else { pv::run(source, Side(warp / 4 - 2)) }
    }
}
