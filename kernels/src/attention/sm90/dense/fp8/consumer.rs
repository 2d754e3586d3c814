//! The warpgroup that owns one sub-tile.
//!
//! Hopper sums FP8 products in 14 bits and rounds toward zero, so an accumulator stops growing after some thousands of
//! keys. Each block's `P V` therefore starts afresh, and the threads add it to an output of their own, in `f32`. It takes
//! the registers that the scores have left, so a warpgroup does one thing at a time, and the others fill its gaps.

use fmha_params::Span;
use fmha_params::attention::Args;
use fmha_params::kv::tma::Maps;

use crate::attention::sm90::dense::config::{KEYS, PING_PONG, Rings, SUBTILES, TILING, ValueTile};
use crate::attention::sm90::dense::output::{self, CHANNELS, Rows};
use crate::attention::sm90::mma;
use crate::math::coords::Coords;
use crate::math::fragment::{Fragment, Quad, Quads};
use crate::math::head_scale::TileScale;
use crate::math::scores;
use crate::math::softmax::e4m3::WeightedBlocks;
use crate::pipeline::ring::Held;
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::tma::{self, Map};
use crate::ptx::{math, pin, warp};

const TURNS: u32 = 0 % 4;

/// The whole role.
pub fn run(maps: &Maps, args: &Args, rings: Rings, index: u32) {
    let (mut works, mut queries) = (rings.works.consumer(), rings.queries.stage(index).consumer());
    let (mut keys, mut values, rows) = (rings.keys.consumer(), rings.values.consumer(), Rows::new(args, index));
    let take = |at: u32| if TURNS == at { PING_PONG.nth(index).sync() };
    let pass = |at: u32| if TURNS == at { (if index + 1 == SUBTILES { PING_PONG } else { PING_PONG.nth(index + 1) }).arrive() };
    if TURNS != 0 && index == SUBTILES - 1 { pass(TURNS) }
    loop {
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = warp::uniform_span(work.blocks);
        if blocks.is_empty() {
            if TURNS != 0 && index == 0 { take(TURNS) }
            return tma::wait_for_stores();
        }
        let tokens = args.schedule.tokens_of_subtile(index);
        let has_rows = warp::any(tokens.start < work.tokens);
        let tokens = Span::new(tokens.start, tokens.end.min(work.tokens).max(tokens.start + 1));
        let visits = warp::uniform_span(if has_rows { work.view.blocks(tokens, KEYS) } else { Span::default() });
        let unmasked = warp::uniform_span(work.view.unmasked_blocks(tokens, KEYS));
        let scale = TileScale::new(args, work.kv_head);
        let (units, query) = (scale.units(&args.units), queries.wait());

        let (mut softmax, mut output) = (WeightedBlocks::<Quad, 2>::EMPTY, [0.0; CHANNELS]);
        for block in blocks.start..blocks.end {
            let block_keys = keys.wait();
            if !visits.contains(block) {
                if TURNS != 0 { take(TURNS); pass(TURNS) }
                let block_values = values.wait();
                warp::sync();
                query.release_if(block + 1 == blocks.end);
                block_keys.release();
                block_values.release();
                warp::sync();
                continue;
            }
            take(2);
            let scores = mma::e4m3_scores::<{ TILING.qk_dim }, _>(query.buffer, block_keys.buffer);
            pass(2);
            let mut scores = scores.wait::<0>();
            block_keys.release();
            query.release_if(block + 1 == blocks.end);

            let at = || Coords::new(Quads, held.buffer.read(), block, KEYS, [0, 1].map(|row| rows.get(row)));
            scale.apply(&mut scores, args, || held.buffer.read().kv_head);
            scores::prepare(&mut scores, args, !unmasked.contains(block), at);
            let observed = softmax.observe(&mut scores, &mut output, &units);
            take(1);
            if TURNS == 1 { pin(&mut scores); }
            let mut probs = softmax.exponentiate(&scores, &observed, &units);
            pin(&mut probs);
            pass(1);
            add_values(&mut output, &probs, observed.weights, values.wait());
            warp::sync();
        }
        if has_rows {
            let stats = output::own_row(softmax.finish(&units));
            output::store(args, Map::new(&maps.out), (index, rows), held.buffer, stats, &mut output);
        }
        warp::sync();
        held.release();
        warp::sync();
    }
}

/// Adds `P V` times each row's weight to `output`, 64 channels at a time: one part while the next is computed.
fn add_values(output: &mut [f32; CHANNELS], probs: &[u32; 16], weights: [f32; 2], values: Held<ValueTile>) {
    const PARTS: usize = CHANNELS / 32;
    let start = |part: usize, used| mma::e4m3_values(probs, Tile::at(values.buffer.slab_row(0, 64 * part as u32)), used);
    let mut add = |part: usize, sums: [f32; 32]| {
        let output = &mut output.as_chunks_mut::<32>().0[part];
        for i in 0..32 {
            output[i] = math::fma(sums[i], weights[Quad::row(i)], output[i]);
        }
        pin(output);
    };
    let (mut running, mut used) = (start(0, None), None);
    for part in 1..PARTS {
        let next = start(part, used);
        let sums = core::mem::replace(&mut running, next).wait::<1>();
        add(part - 1, sums);
        used = Some(sums);
    }
    let last = running.wait::<0>();
    values.release();
    add(PARTS - 1, last);
}
