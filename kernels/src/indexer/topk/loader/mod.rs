//! The warps that find the work and copy the keys: [in bulk](bulk) where TMA can, and else [by threads](threads).

#[cfg(not(arch = "sm80"))]
mod bulk;
mod run;
mod threads;

use fmha_params::indexer::{HEADS, IndexArgs, Work};
use fmha_params::kv::tma::TensorMap;

use super::pipelines::{LOADERS, PLAN, Pipelines, READY, TEAMS};
use super::schedule;
use crate::indexer::team::Team;
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{cta, global, grid, pdl, shared, warp};

/// The whole role.
#[cfg_attr(arch = "sm80", expect(unused_variables, reason = "Ampere has no TMA"))]
pub fn run(map: &TensorMap, args: &IndexArgs) {
    let (pipelines, warp) = (Pipelines::new(args), warp::index());
    let (mut works, mut keys) = (pipelines.works.producer(), pipelines.keys.producer());
    #[cfg(not(arch = "sm80"))]
    let mut turns = bulk::Turns::new(map, &args.keys, warp, &mut keys);
    let team = Team::new(TEAMS, shared::base() + PLAN.exchanges, warp, LOADERS);
    pdl::wait();
    let (mut walk, mut scorers_are_busy) = (schedule::start(args, team), false);
    READY.sync();
    loop {
        let work = walk.next(&args.tiles, grid::ctas(), ThisWarp::ON_TIME);
        warp::sync();
        // The first warp has the first block to copy.
        if warp == LOADERS - 1 {
            let (place, published) = works.acquire();
            place.write(work);
            published.arrive_if(warp::lane() == 0);
        }
        if work.rows == 0 {
            return;
        }
        if !work.blocks.is_empty() {
            if scorers_are_busy {
                prefetch_queries(args, &work);
            }
            scorers_are_busy = true;
            cfg_select! {
                arch = "sm80" => threads::load(args, &work, &mut keys),
                _ => match args.keys.in_bulk {
                    true => turns.load(map, args, &work, &mut keys),
                    false => threads::load(args, &work, &mut keys),
                },
            }
        }
    }
}

/// The scorers are still some blocks behind, and will wait for these.
fn prefetch_queries(args: &IndexArgs, work: &Work) {
    let head = (cta::thread() % HEADS).min(args.heads - 1);
    for first in [0, 2] {
        let row = first + cta::thread() / HEADS;
        let [q, weights] = [args.q, args.weights].map(|rows| rows.at(work.sequence, work.token + row, head));
        global::prefetch_if(row < work.rows, q);
        global::prefetch_if((row < work.rows) & (warp::lane() == 0), weights);
    }
}
