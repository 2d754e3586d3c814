//! The warpgroup that owns one sub-tile.
//!
//! Hopper sums FP8 products in 14 bits and rounds toward zero, so an accumulator stops growing after some thousands of
//! keys. Each block's `P V` therefore starts afresh, and the threads add it to an output of their own, in `f32`. It takes
//! the registers that the scores have left, so a warpgroup does one thing at a time, and the others fill its gaps.

use core::array::from_fn;

use fmha_params::Span;
use fmha_params::attention::Args;
use fmha_params::kv::tma::Maps;
use fmha_params::math::softmax::Units;

use super::exact;
use crate::attention::sm90::dense::config::{KEYS, KeyTile, PING_PONG, QueryTile, Rings, SUBTILES, TILING, ValueTile};
use crate::attention::sm90::dense::output::{self, CHANNELS, Rows};
use crate::attention::sm90::mma::{self, InFlight};
use crate::math::coords::Coords;
use crate::math::fragment::{Fragment, Quad, Quads};
use crate::math::head_scale::TileScale;
use crate::math::scores;
use crate::math::softmax::e4m3::{WeightedBlocks, highest};
use crate::pipeline::ring::Held;
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::tma::{self, Map};
use crate::ptx::{Register, cta, math, pin, warp};

const BY_ROW: bool = 0 & 1 == 0;
const TURNS: bool = 0 & 2 != 0;
const NO_PLAIN: bool = 0 & 4 != 0;

/// `P V` is computed in parts of 64 channels.
const PARTS: usize = CHANNELS / 32;

type Scores = [f32; KEYS as usize / 2];

fn take(index: u32) { if TURNS { PING_PONG.nth(index).sync() } }
fn pass(index: u32) { if TURNS { (if index + 1 == SUBTILES { PING_PONG } else { PING_PONG.nth(index + 1) }).arrive() } }

/// The whole role.
pub fn run(maps: &Maps, args: &Args, rings: Rings, index: u32) {
    let (mut works, mut queries) = (rings.works.consumer(), rings.queries.stage(index).consumer());
    let (mut keys, mut values) = (rings.keys.consumer(), rings.values.consumer());
    // There is no register to keep them in.
    let rows = || Rows::new(args, index, warp::from_lane(cta::thread(), warp::lane()));
    if index == SUBTILES - 1 { pass(index) }
    loop {
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = warp::uniform_span(work.blocks);
        if blocks.is_empty() {
            if index == 0 { take(index) }
            return tma::wait_for_stores();
        }
        let tokens = args.schedule.tokens_of_subtile(index);
        let has_rows = warp::any(tokens.start < work.tokens);
        let tokens = Span::new(tokens.start, tokens.end.min(work.tokens).max(tokens.start + 1));
        let visits = warp::uniform_span(if has_rows { work.view.blocks(tokens, KEYS) } else { Span::default() });
        let unmasked = warp::uniform_span(scores::unmasked_blocks(args, &work, tokens, KEYS));
        let scale = TileScale::new(args, work.kv_head);
        // Plain blocks need no mask and no score modifier, and are not the last to read Q.
        let may_be_plain = !NO_PLAIN && !args.units.has_score_mod & !scale.is_odd;
        let plain = Span::new(unmasked.start, if may_be_plain { unmasked.end.min(blocks.end - 1) } else { 0 });

        let query = queries.wait();
        let mut subtile = SubTile::new(query.buffer, Units { rescale_threshold: args.units.rescale_threshold, ..scale.units(&args.units) }, index);
        let mut block = blocks.start;
        while block < blocks.end {
            let block_keys = keys.wait();
            if visits.contains(block) {
                let mut scores = subtile.scores(block_keys);
                query.release_if(block + 1 == blocks.end);
                let at = || Coords::new(Quads, held.buffer.read(), block, KEYS, { let rows = rows(); [0, 1].map(|row| rows.get(row)) });
                scale.apply(&mut scores, args, || held.buffer.read().kv_head);
                scores::prepare(&mut scores, args, !unmasked.contains(block), at);
                let mut probs = subtile.probs(scores, highest::<Quad, 2, _>(&scores));
                while plain.contains(block + 1) {
                    probs = subtile.plain_step(probs, values.wait(), keys.wait());
                    warp::sync();
                    block += 1;
                }
                subtile.add_values(probs, values.wait());
            } else {
                take(index); pass(index);
                let block_values = values.wait();
                warp::sync();
                query.release_if(block + 1 == blocks.end);
                block_keys.release();
                block_values.release();
            }
            warp::sync();
            block += 1;
        }
        if has_rows {
            let stats = output::own_row(subtile.softmax.finish(&scale.units(&args.units)));
            output::store(args, Map::new(&maps.out), (index, rows()), held.buffer, stats, &mut subtile.output);
        }
        warp::sync();
        held.release();
        warp::sync();
    }
}

/// A block's P, and what each row of its `P V` must be multiplied by.
struct Probs {
    words: [u32; KEYS as usize / 8],
    weights: [f32; 2],
}

/// The warpgroup's rows of one tile.
struct SubTile {
    query: QueryTile,
    units: Units,
    softmax: WeightedBlocks<Quad, 2>,
    output: [f32; CHANNELS],
    index: u32,
}

impl SubTile {
    fn new(query: QueryTile, units: Units, index: u32) -> Self {
        Self { query, units, softmax: WeightedBlocks::EMPTY, output: [0.0; _], index }
    }

    fn scores(&self, keys: Held<KeyTile>) -> Scores {
        let mut scores = mma::e4m3_scores::<{ TILING.qk_dim }, _>(self.query, keys.buffer).wait::<0>();
        if self.softmax.has_delicate_row {
            core::hint::cold_path();
            exact::rescore(&mut scores, self.softmax.delicate_rows(&self.units), self.query, keys.buffer);
        }
        keys.release();
        scores
    }

    fn probs(&mut self, mut scores: Scores, highest: [f32; 2]) -> Probs {
        let observed = self.softmax.observe(&mut scores, highest, &mut self.output, &self.units);
        take(self.index);
        let mut words = [0; _];
        if !TURNS || warp::any(self.units.binary != 0.0) {
            words = self.softmax.exponentiate(&scores, &observed, &self.units);
            pin(&mut words);
        }
        pass(self.index);
        Probs { words, weights: observed.weights }
    }

    /// Adds the share of one block to the output, and gives the probabilities of the next.
    fn plain_step(&mut self, probs: Probs, values: Held<ValueTile>, keys: Held<KeyTile>) -> Probs {
        let query = self.query;
        let start = |half, used| mma::e4m3_half_scores::<{ TILING.qk_dim }, _>(query, keys.buffer, half, used);
        let (running, used) = self.add_all_but_last(&probs, values.buffer);
        let left = start(0, used.unwrap_or([0.0; _]));
        let last = running.wait::<1>();
        values.release();
        self.add(PARTS - 1, last, probs.weights);
        let right = start(1, last);
        let left = left.wait::<1>();
        let mut of_left = highest::<Quad, 2, _>(&left);
        pin(&mut of_left);
        let right = right.wait::<0>();
        let mut scores: Scores = from_fn(|i| if i < 32 { left[i] } else { right[i - 32] });
        if self.softmax.has_delicate_row {
            core::hint::cold_path();
            exact::rescore(&mut scores, self.softmax.delicate_rows(&self.units), self.query, keys.buffer);
            of_left = highest::<Quad, 2, 32>(&scores.as_chunks().0[0]);
        }
        keys.release();
        let of_right = highest::<Quad, 2, 32>(&scores.as_chunks().0[1]);
        self.probs(scores, [0, 1].map(|row| of_left[row].max(of_right[row])))
    }

    /// Adds `P V` to the output.
    fn add_values(&mut self, probs: Probs, values: Held<ValueTile>) {
        let last = self.add_all_but_last(&probs, values.buffer).0.wait::<0>();
        values.release();
        self.add(PARTS - 1, last, probs.weights);
    }

    /// Adds each part while the next is computed. Gives the last, and the registers of the one before.
    fn add_all_but_last(&mut self, probs: &Probs, values: ValueTile) -> (InFlight<32>, Option<[f32; 32]>) {
        let start = |part: usize, used| mma::e4m3_values(&probs.words, Tile::at(values.slab_row(0, 64 * part as u32)), used);
        let (mut running, mut used) = (start(0, None), None);
        for part in 1..PARTS {
            let next = start(part, used);
            let sums = core::mem::replace(&mut running, next).wait::<1>();
            self.add(part - 1, sums, probs.weights);
            used = Some(sums);
        }
        (running, used)
    }

    /// Row by row, so that a weight is read from its register only once.
    fn add(&mut self, part: usize, sums: [f32; 32], weights: [f32; 2]) {
        for n in 0..32 {
            let i = if BY_ROW { n % 16 / 2 * 4 + n / 16 * 2 + n % 2 } else { n };
            let output = &mut self.output[32 * part + i];
            *output = math::fma(sums[i], weights[Quad::row(i)], *output);
            output.pin();
        }
    }
}
