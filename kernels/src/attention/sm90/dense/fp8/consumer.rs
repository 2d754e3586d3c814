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
use crate::ptx::global::Global;
use crate::ptx::tma::{self, Map};
use crate::ptx::{cta, math, pin, warp};

/// `P V` is computed in parts of 64 channels.
const PARTS: usize = CHANNELS / 32;

type Scores = [f32; KEYS as usize / 2];

/// The whole role.
pub fn run(maps: &Maps, args: &Args, rings: Rings, index: u32) {
    let (mut works, mut queries) = (rings.works.consumer(), rings.queries.stage(index).consumer());
    let (mut keys, mut values) = (rings.keys.consumer(), rings.values.consumer());
    // There is no register to keep them in.
    let rows = || Rows::new(args, index, warp::from_lane(cta::thread(), warp::lane()));
    let turn = Turn(index);
    turn.pass_if(index == 1);
    loop {
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = warp::uniform_span(work.blocks);
        if blocks.is_empty() {
            turn.take_if(index == 0);
            return tma::wait_for_stores();
        }
        let tokens = args.schedule.tokens_of_subtile(index);
        let has_rows = warp::any(tokens.start < work.tokens);
        let tokens = Span::new(tokens.start, tokens.end.min(work.tokens).max(tokens.start + 1));
        let visits = warp::uniform_span(if has_rows { work.view.blocks(tokens, KEYS) } else { Span::default() });
        let unmasked = warp::uniform_span(scores::unmasked_blocks(args, &work, tokens, KEYS));
        let scale = TileScale::new(args, work.kv_head);
        // Plain blocks need no mask and no score modifier, and are not the last to read Q.
        let may_be_plain = !args.units.has_score_mod & !scale.is_odd();
        let plain = Span::new(unmasked.start, if may_be_plain { unmasked.end.min(blocks.end - 1) } else { 0 });

        let query = queries.wait();
        // The softmax asks only whether the threshold is 0, and the call's takes no register.
        let units = Units { rescale_threshold: args.units.rescale_threshold, ..scale.units(&args.units) };
        let mut subtile = SubTile::new(query.buffer, units, turn);
        let mut block = blocks.start;
        while block < blocks.end {
            let block_keys = keys.wait();
            if visits.contains(block) {
                let at = || Coords::new(Quads, held.buffer.read(), block, KEYS, rows().both());
                let mut scores = mma::e4m3_scores::<{ TILING.qk_dim }, _>(query.buffer, block_keys.buffer).wait::<0>();
                subtile.refine(&mut scores, block_keys.buffer, || sees_all(args, &at()));
                block_keys.release();
                query.release_if(block + 1 == blocks.end);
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
                turn.take_if(true);
                turn.pass_if(true);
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

/// Whether each row sees every key of the block.
fn sees_all(args: &Args, at: &Coords<Quad, 2>) -> [bool; 2] {
    at.rows.map(|row| args.keys_of(&at.work, row.token, Global).overlap(at.block * KEYS, KEYS) == KEYS)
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
    turn: Turn,
}

impl SubTile {
    fn new(query: QueryTile, units: Units, turn: Turn) -> Self {
        Self { query, units, softmax: WeightedBlocks::EMPTY, output: [0.0; _], turn }
    }

    /// Makes the `scores` exact in the rows that need it. Returns false if it is sure that none does.
    fn refine(&self, scores: &mut Scores, keys: KeyTile, sees_all: impl FnOnce() -> [bool; 2]) -> bool {
        if self.softmax.may_have_delicate_rows {
            core::hint::cold_path();
            exact::rescore(scores, self.softmax.delicate_rows(scores, sees_all(), &self.units), self.query, keys);
        }
        self.softmax.may_have_delicate_rows
    }

    fn probs(&mut self, mut scores: Scores, highest: [f32; 2]) -> Probs {
        let observed = self.softmax.observe(&mut scores, highest, &mut self.output, &self.units);
        self.turn.take_if(true);
        let mut words = [0; _];
        // Without a branch here, the assembler moves the exponentials out of their turn.
        if !Turn::IS_TAKEN || warp::any(self.units.binary != 0.0) {
            words = self.softmax.exponentiate(&scores, &observed, &self.units);
            pin(&mut words);
        }
        self.turn.pass_if(true);
        Probs { words, weights: observed.weights }
    }

    /// Adds the share of one block to the output, and gives the probabilities of the next. Its scores come in two halves,
    /// each into the registers that a part of `P V` has just left.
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
        if self.refine(&mut scores, keys.buffer, || [true; 2]) {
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
        let start =
            |part: usize, used| mma::e4m3_values(&probs.words, Tile::at(values.slab_row(0, 64 * part as u32)), used);
        let (mut running, mut used) = (start(0, None), None);
        for part in 1..PARTS {
            let next = start(part, used);
            let sums = core::mem::replace(&mut running, next).wait::<1>();
            self.add(part - 1, sums, probs.weights);
            used = Some(sums);
        }
        (running, used)
    }

    fn add(&mut self, part: usize, sums: [f32; 32], weights: [f32; 2]) {
        let output = &mut self.output.as_chunks_mut::<32>().0[part];
        *output = from_fn(|i| math::fma(sums[i], weights[Quad::row(i)], output[i]));
        pin(output);
    }
}

/// Ping-pong: two warpgroups take turns at the exponentials, which keeps the products of each under the other's. Three
/// are faster without. It holds this warpgroup's number.
#[derive(Clone, Copy)]
struct Turn(u32);

impl Turn {
    const IS_TAKEN: bool = SUBTILES == 2;

    fn take_if(self, condition: bool) {
        if Self::IS_TAKEN && condition {
            PING_PONG.nth(self.0).sync();
        }
    }

    fn pass_if(self, condition: bool) {
        if Self::IS_TAKEN && condition {
            PING_PONG.nth(1 - self.0).arrive();
        }
    }
}
