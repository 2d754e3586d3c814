//! The warp that runs the tile scheduler and loads Q.
//!
//! A pair has one scheduler, in its first CTA, so that both CTAs get the same tiles in any order.

use fmha_params::pipeline::Work;

use super::config::{CTAS, KEYS, QueryTile, SUBTILES, scheduled};
use super::pipelines::{Pipelines, is_issuer};
use super::source::KvSource;
use crate::kv::tma::{load_queries, prefetch_queries, schedule_and_load_queries};
use crate::pipeline::ring::Producer;
use crate::pipeline::scheduler::ThisWarp;
use crate::pipeline::tile::Shared;
use crate::pipeline::work::SharedWork;
use crate::ptx::{grid, pdl, warp};

/// The whole role.
pub fn run(source: impl KvSource, pipelines: Pipelines) {
    let rings = pipelines.rings;
    if CTAS == 1 {
        let (maps, ends) = (source.maps(), (rings.works.producer(), rings.queries.producer()));
        schedule_and_load_queries(
            maps,
            source.call(),
            KEYS,
            SUBTILES,
            ends,
            rings.throttle,
            (ThisWarp::ON_TIME, || ()),
        );
    } else if warp::any(is_issuer()) {
        lead(source, pipelines);
    } else {
        follow(source, pipelines);
    }
}

/// In the first CTA of a pair: puts each tile into both CTAs' queues.
fn lead(source: impl KvSource, Pipelines { mut rings, work_wanted, .. }: Pipelines) {
    let (mut works, mut queries, mut wanted) =
        (rings.works.producer(), rings.queries.producer(), work_wanted.listener());
    let mut scheduler = ThisWarp::ON_TIME.start_as(source.call(), KEYS, [grid::cta() / CTAS, grid::ctas() / CTAS]);
    loop {
        let work = scheduler.next(source.call(), ThisWarp::ON_TIME);
        pdl::wait();
        let (slot, published) = works.acquire();
        slot.write(work);
        published.arrive_if(warp::lane() == 0);
        wanted.wait(0);
        slot.send(work, 1, published);
        if work.is_end() {
            return;
        }
        load_own_queries(source, &work, &mut queries);
        if let Some(throttle) = &mut rings.throttle {
            throttle.wait();
        }
    }
}

/// In the second: asks for a tile whenever its queue has room.
fn follow(source: impl KvSource, Pipelines { rings, work_wanted, .. }: Pipelines) {
    let (mut slots, mut works, mut queries) =
        (rings.works.producer(), rings.works.consumer(), rings.queries.producer());
    pdl::wait();
    loop {
        slots.acquire().1.expect_if(warp::lane() == 0, SharedWork::BYTES);
        work_wanted.send_to_issuer(0);
        let work = works.wait().buffer.read();
        if warp::any(work.is_end()) {
            return;
        }
        load_own_queries(source, &work, &mut queries);
    }
}

fn load_own_queries(source: impl KvSource, work: &Work, queries: &mut Producer<QueryTile>) {
    if QueryTile::SLABS == 0 {
        return;
    }
    let (maps, args) = (source.maps(), source.args());
    let from =
        |subtile| Work { token: work.token + args.schedule.tokens_of_subtile(scheduled(subtile)).start, ..*work };
    (1..SUBTILES).for_each(|subtile| prefetch_queries(maps, args, &from(subtile), 1, QueryTile::SLABS));
    (0..SUBTILES).for_each(|subtile| load_queries(maps, args, &from(subtile), 1, queries));
}
