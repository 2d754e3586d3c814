//! The first warp's walk through the schedule, between its copies. It keeps its place in shared memory meanwhile.

use fmha_params::divide;
use fmha_params::gathered::Gathered;
use fmha_params::schedule::{Call, Walk, Work};
use fmha_params::transposed::{CONTROL_BYTES, KEYS};

use super::{PLAN, Rings, shared_tile};
use crate::ptx::{cluster, grid, shared, warp};
use crate::ring::Producer;
use crate::schedule::{SharedWork, ThisWarp};

/// The room that its place takes.
pub const PROGRESS_BYTES: u32 = 16;

/// Finds the first tile of a plain decode while the barriers are set up. Every instruction before the first copy
/// counts, and this way has a fraction of the others'.
pub fn begin(call: &Gathered, rings: Rings) {
    if let Some(call) = call.as_plain_decode() {
        rings.works.held_at(0).buffer.write(step(&call, start(&call)));
    }
}

/// Publishes the next tile, which may be the first.
pub fn publish(call: &Gathered, works: &mut Producer<SharedWork>, is_first: bool) {
    let (slot, published) = works.acquire();
    if !(is_first && call.as_plain_decode().is_some()) {
        let [cluster, clusters] = place();
        let walk =
            if is_first { start(call) } else { Walk::resume(KEYS, cluster, clusters, shared::load_words(progress())) };
        slot.write(step(call, walk));
    }
    published.arrive_if(warp::lane() == 0);
}

fn start(call: &Gathered) -> Walk {
    if call.has_device_lengths() {
        grid::wait_for_earlier_kernels();
    }
    let [cluster, clusters] = place();
    Walk::new(call, KEYS, cluster, clusters, ThisWarp)
}

fn step(call: &Gathered, mut walk: Walk) -> Work {
    let mut work = walk.next(call, ThisWarp);
    warp::sync();
    shared::store_words_if(warp::lane() == 0, progress(), walk.progress());
    warp::sync();
    if shared_tile::is_shared() && !work.is_end() {
        work.blocks = shared_tile::own_blocks(work.blocks);
    }
    work
}

/// The cluster's number, and how many there are.
fn place() -> [u32; 2] {
    [grid::cta(), grid::ctas()].map(|ctas| divide(ctas, cluster::ctas()).0)
}

fn progress() -> u32 {
    shared::base() + PLAN.control + CONTROL_BYTES - PROGRESS_BYTES
}
