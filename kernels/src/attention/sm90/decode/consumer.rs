//! A warp that attends to its keys of every block by itself. The warps meet only at the end of a tile.

use core::array::from_fn;

use fmha_params::Span;
use fmha_params::attention::Args;
use fmha_params::attention::sm90::decode::WARP_KEYS;
use fmha_params::pipeline::Row;

use super::config::{Block, GROUPS, KEYS, Rings, TILING};
use super::epilogue;
use super::products::{Output, Products, output_rows};
use super::queries::Queries;
use crate::math::coords::Coords;
use crate::math::fragment::Quads;
use crate::math::scores;
use crate::math::softmax::Softmax;
use crate::ptx::{shared, warp};

/// The whole role, for warp number `member`.
pub fn run(args: &Args, rings: Rings, member: u32) {
    let (mut works, mut query_tiles) = (rings.works.consumer(), rings.queries.consumer());
    let (mut keys, mut values) = (rings.keys.consumer(), rings.values.consumer());
    let rows = || {
        let first = warp::lane_afresh() / 4;
        from_fn(|group| Row::new(&args.schedule, 0, first + 8 * group as u32))
    };
    let first_key = member * WARP_KEYS;
    let products = Products::new(first_key);
    loop {
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = warp::uniform_span(work.blocks);
        if blocks.is_empty() {
            return;
        }
        let unmasked = warp::uniform_span(scores::unmasked_blocks(args, &work, Span::new(0, work.tokens), KEYS));
        let exists = rows().map(|row| row.token < work.tokens);
        let tile = query_tiles.wait();
        let queries = Queries::load(tile.buffer, member, exists);
        warp::sync();
        tile.release();

        let (mut softmax, mut outputs) = (Softmax::<Quads<GROUPS>, GROUPS>::default(), [[[0.0; 4]; _]; GROUPS]);
        for block in blocks.start..blocks.end {
            let stage = keys.wait();
            let mut scores = products.scores(&queries, stage.buffer);
            warp::sync();
            stage.release();
            let at = || Coords::new(Quads, held.buffer.read(), block, KEYS, rows()).starting_at(first_key);
            scores::prepare(&mut scores, args, !unmasked.contains(block), at);
            let rescale = softmax.step(&mut scores, &args.units);
            if rescale.needed {
                core::hint::cold_path();
                outputs = from_fn(|group| scaled(outputs[group], rescale.factors[group]));
            }
            let stage = values.wait();
            if !unmasked.contains(block) {
                core::hint::cold_path();
                clear_unseen(stage.buffer, held.buffer.read().seen, block, first_key);
            }
            products.accumulate(&mut outputs, &scores, stage.buffer);
            warp::sync();
            stage.release();
        }
        epilogue::store(args, held.buffer, member, &outputs, softmax.finish(&args.units));
        held.release();
        // The assembler takes a loop that ends with one lane's instruction to be divergent.
        warp::sync();
    }
}

/// Zeroes those of the warp's rows of V, from `first` on, that are not `seen`: a probability of zero does not hide a NaN.
fn clear_unseen(values: Block, seen: Span, block: u32, first: u32) {
    let lane = warp::lane_afresh();
    let row = first + lane % WARP_KEYS;
    let place = values.place(row, lane / WARP_KEYS * 8);
    for step in 0..TILING.stored_columns() / 16 {
        shared::store_words_if(!seen.contains(block * KEYS + row), place.at(0, 16 * step), [0; 4]);
    }
    // TMA writes here next.
    shared::fence_for_async();
    warp::sync();
}

/// `factor` is that of the lane's row of scores.
fn scaled(output: Output, factor: f32) -> Output {
    let factors = output_rows().map(|row| f32::from_bits(warp::from_lane(factor.to_bits(), 4 * row)));
    output.map(|step| from_fn(|i| step[i] * factors[i % 2]))
}
