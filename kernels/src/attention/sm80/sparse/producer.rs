//! A warp that finds and copies a quarter of each block's rows.
//!
//! Its lanes look up the rows of several blocks at once, a *round*, and a round ahead, so that no copy waits for an
//! index.

use core::ops::Range;

use fmha_params::attention::SparseArgs;
use fmha_params::pipeline::{Row, Work};

use super::config::{KEYS, SHAPE};
use super::copier::{Copier, ROWS};
use super::keys::Blocks;
use super::rings::Rings;
use crate::kv::sparse::{Entry, Lookahead};
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{global, pdl, warp};

/// Blocks in a round.
const ROUND: u32 = 32 / ROWS;

/// The whole role. All four warps run the tile scheduler, and the first tells the other roles.
pub fn run(call: &SparseArgs, rings: Rings, member: u32) {
    let (mut works, mut keys) = (rings.works.producer(), rings.keys.producer());
    let mut scheduler = ThisWarp::ON_TIME.start(call, KEYS);
    let mut copier = Copier::new(call, member);
    let row = copier.own_key();
    loop {
        // Every instruction before the first copy counts, and a plain decode needs a fraction of the others'.
        let work = match call.as_plain_decode(true) {
            Some(call) => scheduler.next(&call, ThisWarp::ON_TIME),
            None => scheduler.next(call, ThisWarp::ON_TIME),
        };
        // Every other role waits for this one, so one wait covers them all.
        pdl::wait();
        // This lane's row of the round that starts with block `first`.
        let entry = |first: u32| Entry::new(call, &work, first + warp::lane() / ROWS, KEYS, row);
        let mut own = entry(work.blocks.start);
        let mut ahead = Lookahead::direct(own.read(call, &work));
        if member == 0 {
            works.publish(work);
        }
        let blocks = Blocks::of(&work);
        let Range { start: mut first, end } = blocks.indices();
        if first == end {
            return;
        }
        prefetch_queries(call, &work, member);

        if call.tables.are_logical() {
            core::hint::cold_path();
            ahead = Lookahead::logical(call, &work, ahead.lookup, |round| entry(first + round * ROUND));
        }
        while first < end {
            let next_entry = entry(first + ROUND);
            let next = ahead.advance(call, &work, |round| entry(first + round * ROUND));
            let place = own.place(call, ahead.lookup);
            for index in first..end.min(first + ROUND) {
                let (stage, full) = keys.acquire();
                copier.start(blocks.at(call, index, stage), place, index - first, full);
            }
            (own, ahead, first) = (next_entry, next, first + ROUND);
        }
    }
}

/// The QK warps load Q only when they reach the tile, so its way from DRAM starts here.
fn prefetch_queries(call: &SparseArgs, work: &Work, member: u32) {
    let (args, Row { token, head }) = (&call.args, Row::new(&call.args.schedule, 0, warp::lane() % SHAPE.rows));
    let row = args.q.at(work.q_outer, work.token + token.min(work.tokens - 1), work.head + head);
    for slab in [2 * member, 2 * member + 1] {
        global::prefetch(row + 2 * u64::from((64 * slab).min(args.k.dim - 1)));
    }
}
