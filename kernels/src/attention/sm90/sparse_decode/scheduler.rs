//! The tile scheduler, which the first warp runs between its copies. Its state waits in shared memory meanwhile.

use fmha_params::attention::SparseArgs;
use fmha_params::attention::sm90::sparse_decode::{CONTROL_BYTES, KEYS};
use fmha_params::pipeline::{TileScheduler, Work};

use super::cluster_split;
use super::config::{PLAN, PROGRESS_BYTES};
use super::rings::Rings;
use crate::pipeline::ring::Producer;
use crate::pipeline::scheduler::{SavedProgress, ThisWarp};
use crate::pipeline::work::SharedWork;
use crate::ptx::{cluster, shared, warp};

/// Finds the first tile of a plain decode while the barriers are set up. Every instruction before the first copy
/// counts, and this way has a fraction of the others'.
pub fn begin(call: &SparseArgs, rings: Rings) {
    if let Some(call) = call.as_plain_decode(false) {
        rings.works.held_at(0).buffer.write(step(&call, start(&call)));
    }
}

/// Publishes the next tile, which may be the first.
pub fn publish(call: &SparseArgs, works: &mut Producer<SharedWork>, is_first: bool) {
    let (slot, published) = works.acquire();
    if !(is_first && call.as_plain_decode(false).is_some()) {
        slot.write(step(call, if is_first { start(call) } else { progress().resume(KEYS, place()) }));
    }
    published.arrive_if(warp::lane() == 0);
}

fn start(call: &SparseArgs) -> TileScheduler {
    ThisWarp::ON_TIME.start_as(call, KEYS, place())
}

fn step(call: &SparseArgs, mut scheduler: TileScheduler) -> Work {
    let mut work = scheduler.next(call, ThisWarp::ON_TIME);
    progress().save(scheduler);
    if cluster_split::is_shared() && !work.is_end() {
        work.blocks = cluster_split::own_blocks(work.blocks);
    }
    work
}

/// The cluster's number, and how many there are.
fn place() -> [u32; 2] {
    [cluster::number(), cluster::count()]
}

fn progress() -> SavedProgress {
    SavedProgress(shared::base() + PLAN.control + CONTROL_BYTES - PROGRESS_BYTES)
}
