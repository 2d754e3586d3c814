//! The warpgroup that turns one sub-tile's scores into probabilities. A thread has one lane: a row, or half of a folded
//! one.

use fmha_params::attention::sm100::LANES;

use super::config::{
    FORM, KEYS, LANE_KEYS, PROB_COLUMNS, ProbTile, SHARED, Scores, TENSOR, TILING, lane, own_row, visits,
};
use super::fragment::Lane;
use super::pipelines::{Listener, Note, Pipelines};
use super::row_softmax::{Probs, RowSoftmax};
use super::source::{KvSource, Masks};
use crate::math::coords::Coords;
use crate::math::scores;
use crate::pipeline::tile::Shared;
use crate::ptx::tcgen05::{self, Cell};
use crate::ptx::{math, pin, shared, warp};

/// The whole role. `memory` is the first of this warp's lanes.
pub fn run(source: impl KvSource, pipelines: Pipelines, memory: Cell, subtile: u32) {
    let (mut works, mut scored) = (pipelines.rings.works.consumer(), pipelines.scored.listener());
    let (mut note_read, mut accumulated) = (pipelines.note_read.follower(), pipelines.accumulated.follower());
    let (args, mut softmax) = (source.args(), RowSoftmax::new());
    let row = || own_row(&args.schedule, subtile, Lane::row_in_subtile());
    loop {
        let held = works.wait();
        let work = held.buffer.read();
        if warp::any(work.is_end()) {
            return;
        }
        let visits = warp::uniform_span(visits(args, &work, subtile));
        let mut masks = source.masks(held.buffer, subtile);
        #[cfg(fp8_products)]
        softmax.start(args, work.kv_head);
        for block in visits.start..visits.end {
            scored.wait(subtile);
            let mut scores = take_scores(pipelines, memory.right(TENSOR.scores));

            let mut factor = [1.0];
            if TILING.softmax {
                let at = || Coords::new(Lane, held.buffer.read(), block, KEYS, [row()]);
                #[cfg(fp8_products)]
                softmax.scale.apply(&mut scores, args, || held.buffer.read().kv_head);
                scores::prepare(&mut scores, source.call(), masks.are_needed(block), at);
                masks.hide_missing(&mut scores, block);
                factor = [softmax.observe(&mut scores, &args.units)];
            }
            if block != visits.start {
                send_note(pipelines, &mut note_read, subtile, factor);
            }
            let mut probs = softmax.packed_probs(&scores, &args.units);
            pin(&mut probs);

            accumulated.wait(subtile);
            store_probs(memory, subtile, probs);
            pipelines.probs_ready.send_to_issuer(subtile);
        }
        warp::sync();
        held.release();
        if !visits.is_empty() {
            send_note(pipelines, &mut note_read, subtile, softmax.finish(&args.units));
        }
        // The assembler takes a loop that ends with one lane's instruction to be divergent.
        warp::sync();
    }
}

/// Takes this lane's scores out of tensor memory, and frees their place.
///
/// Where both halves of a row have partial sums of all its scores, each gives the other half of them. The next block's
/// do not overwrite those too early, as the halves meet again to observe the scores.
fn take_scores(pipelines: Pipelines, place: Cell) -> Scores {
    const ARE_PARTIAL: bool = FORM.partial_sums() > 1;
    let slot = |lane: u32, four: usize| shared::base() + SHARED.partial_sums + 16 * (four as u32 * LANES + lane);
    if ARE_PARTIAL {
        let given: Scores = tcgen05::load_lanes(place.right(Lane::first_key() ^ LANE_KEYS));
        for four in 0..given.len() / 4 {
            shared::store_words_if(true, slot(lane(), four), given.as_chunks::<4>().0[four].map(f32::to_bits));
        }
    }
    let mut scores: Scores = tcgen05::load_lanes(place.right(if ARE_PARTIAL { Lane::first_key() } else { 0 }));
    pipelines.scores_read.send_to_issuer(0);
    if ARE_PARTIAL {
        Lane::halves().sync();
        for four in 0..scores.len() / 4 {
            let taken = shared::load_words::<4>(slot(lane() ^ (LANES / 2), four)).map(f32::from_bits);
            for i in [4 * four, 4 * four + 2] {
                [scores[i], scores[i + 1]] =
                    math::add_two([scores[i], scores[i + 1]], [taken[i % 4], taken[i % 4 + 1]]);
            }
        }
    }
    scores
}

fn send_note<const N: usize>(pipelines: Pipelines, note_read: &mut Listener, subtile: u32, values: [f32; N]) {
    note_read.wait(subtile);
    Note::of(subtile, lane()).write(values);
    pipelines.noted.send(subtile);
}

fn store_probs(memory: Cell, subtile: u32, probs: Probs) {
    if FORM.folded {
        let tile = ProbTile::at(shared::base() + SHARED.probs);
        for chunk in 0..probs.len() / 4 {
            let address = tile.element(Lane::row_in_subtile(), Lane::first_key() + 8 * chunk as u32);
            shared::store_words_if::<4>(true, address, core::array::from_fn(|i| probs[4 * chunk + i]));
        }
        shared::fence_for_async();
    } else {
        tcgen05::store_lanes(memory.right(TENSOR.probs + subtile * PROB_COLUMNS), probs);
        tcgen05::finish_stores();
    }
}
