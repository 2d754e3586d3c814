//! The tile scheduler as a role of its own, and Q's padding.

use fmha_params::attention::Args;

use super::config::{KEYS, Rings, SUBTILES, TILING};
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{pdl, shared, warp};

/// The whole role of a warp that only runs the tile scheduler.
pub fn schedule(args: &Args, rings: Rings) {
    let (mut scheduler, mut works, mut throttle) =
        (ThisWarp::ON_TIME.start(args, KEYS), rings.works.producer(), rings.throttle);
    loop {
        let work = scheduler.next(args, ThisWarp::ON_TIME);
        pdl::wait();
        let slot = works.publish(work);
        warp::sync();
        if warp::any(slot.read().is_end()) {
            return;
        }
        if let Some(throttle) = &mut throttle {
            throttle.wait();
        }
    }
}

/// Zeroes the rows of Q that no token fills. A NaN or a huge value there would keep the softmax from settling.
pub fn clear_padding(args: &Args, rings: Rings) {
    let (mut row, column) = (args.schedule.subtile_tokens * args.schedule.tile_heads, 8 * warp::lane());
    while row < 64 {
        for subtile in 0..SUBTILES {
            let tile = rings.queries.held_at(subtile).buffer;
            shared::store_words_if(column < TILING.stored_columns(), tile.element(row, column), [0; 4]);
        }
        shared::fence_for_async();
        warp::sync();
        row = warp::uniform(row + 1);
    }
}
