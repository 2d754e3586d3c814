//! Takes a pooled entry through the row pipeline into the pool.

use core::array::from_fn;

use fmha_params::ops::compress::CompressArgs;

use crate::ops::row::{self, Angles, Lane, Place, Weight};
use crate::ptx::warp;

/// The slot of an entry that does not exist, or has no page.
pub const NO_SLOT: u32 = u32::MAX;

/// Stores the entry at `position` in `slot`, if the pool has that. `load` gives its four `f32` from a byte offset on.
pub fn store(args: &CompressArgs, lane: Lane, [position, slot]: [u32; 2], load: impl Fn(u32) -> [u32; 4]) {
    let words = lane.columns.map(|column| [0, 16].map(|offset| load(4 * column + offset)));
    let values = words.map(|words| from_fn(|i| f32::from_bits(words[i / 4][i % 4])));
    let exists = slot < args.cache.count;
    if warp::any(exists) {
        let (angles, weight) = (Angles::load(&args.transform, lane, position), || Weight::load(&args.transform, lane));
        let pairs = row::transform(&args.transform, lane, || angles, weight, values);
        let [page, row] = args.cache.page_size.divide(slot);
        // SAFETY: the slot is one of the pool's.
        unsafe { row::store(&args.destination, lane, exists, Place::of(&args.destination, [page, row, 0]), pairs) }
    }
}
