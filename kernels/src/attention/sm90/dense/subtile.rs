//! The 64 rows of one warpgroup: both products, the softmax between them, and the output.
//!
//! Two overlaps keep the tensor cores busy:
//!
//! - A block's scores are started together with the *previous* block's `P V`, which runs under this block's softmax.
//! - Ping-pong: the warpgroups take turns to start their products, so that one's softmax runs under another's products.

use core::hint::select_unpredictable;

use fmha_params::attention::Args;
use fmha_params::kv::tma::Maps;
use fmha_params::math::softmax::Units;

use super::block_range::BlockRange;
use super::config::{FOLDS_SOFTCAP, KEYS, KeyTile, PING_PONG, QueryTile, Rings, SUBTILES, TILING, ValueTile};
use super::output::{self, CHANNELS, Rows};
use super::staged_bias::{self, Buffer, Source};
use crate::attention::sm90::mma::{self, InFlight};
use crate::kv::tma::sharing_ctas;
use crate::math::coords::Coords;
use crate::math::fragment::{Fragment, Quad, Quads};
use crate::math::score_mod::{alibi, softcap};
use crate::math::scores;
use crate::math::softmax::{Exponents, Rescale, RowStats, Softmax};
use crate::pipeline::ring::{Consumer, Held};
use crate::pipeline::work::SharedWork;
use crate::ptx::tma::{self, Map};
use crate::ptx::{cta, math, warp};

type Scores = [f32; KEYS as usize / 2];
type Probs = [u32; KEYS as usize / 4];

/// The probabilities that a plain step makes while `P V` still runs, each in a register of its own. Three sub-tiles
/// have none to spare. The counts for score modifiers, at D 64, 128 and 256, are measured.
const EARLY: usize = match SUBTILES {
    3 => 0,
    _ if TILING.modifiers => [0, 24, 8][TILING.v_dim as usize / 128],
    _ => 16,
};

/// The warpgroup's state between two steps: `probs` belong to a block whose `P V` has not been started.
pub struct SubTile<'a> {
    args: &'a Args,
    out: Map,
    index: u32,
    rows: Rows,
    rings: Rings,
    query: Held<QueryTile>,
    keys: Consumer<KeyTile>,
    values: Consumer<ValueTile>,
    softmax: Softmax<Quad, 2>,
    is_settled: bool,
    probs: Probs,
    output: [f32; CHANNELS],
    /// Otherwise the next `P V` overwrites `output`, which saves clearing it.
    has_output: bool,
}

/// A `P V` that is running, and the stage that it gives back to so many `ctas` when it has ended.
struct Summing {
    output: InFlight<CHANNELS>,
    values: Held<ValueTile>,
    ctas: u32,
}

impl<'a> SubTile<'a> {
    pub fn new(maps: &Maps, args: &'a Args, rings: Rings, index: u32) -> Self {
        let subtile = Self {
            args,
            out: Map::new(&maps.out),
            index,
            rows: Rows::new(args, index, cta::thread()),
            rings,
            query: rings.queries.held_at(index),
            keys: rings.keys.consumer(),
            values: rings.values.consumer(),
            softmax: Softmax::default(),
            is_settled: false,
            probs: [0; _],
            output: [0.0; _],
            has_output: false,
        };
        subtile.pass_turn(index == SUBTILES - 1);
        subtile
    }

    /// Takes the turn that is left over, and waits for the stores.
    pub fn end(self) {
        self.wait_for_turn(self.index == 0);
        tma::wait_for_stores();
    }

    /// Adds the waiting probabilities' share to the output, if it `has_probs`, and computes those of any `block`.
    pub fn step(&mut self, range: &BlockRange, block: u32, has_probs: bool) -> Rescale<2> {
        let (mut scores, summing) = self.multiply(range.is_common(block), has_probs);
        self.query.release_if(block + 1 == range.end);
        range.scale.apply(&mut scores, self.args, || range.work.buffer.read().kv_head);
        scores::prepare(&mut scores, self.args, !range.unmasked.contains(block), || self.coords(range, block));
        self.softmax_step(range, scores, summing)
    }

    /// The same for a plain block, with the same bits.
    pub fn plain_step(&mut self, range: &BlockRange) -> Rescale<2> {
        let (scores, summing) = self.multiply(true, true);
        let units = &range.scale.units(&self.args.units);
        if self.try_lazily(&scores, summing, units) { Rescale::NONE } else { self.retry(scores, units) }
    }

    /// [`Self::step`] in the kernels for score modifiers, which go backwards. `turn` counts as blocks otherwise do.
    pub fn modified_step(&mut self, range: &BlockRange, turn: u32, has_probs: bool) -> Rescale<2> {
        let (args, work, block) = (self.args, range.work.buffer, warp::uniform(range.block_of(turn)));
        let stage = |subtile: &Self, block| {
            if staged_bias::takes(args, &work.afresh().read(), block) {
                // SAFETY: it takes that block.
                unsafe { Source::of(args, &subtile.coords(range, block), block).start(args, Buffer::of_thread()) };
            }
        };
        if block + 1 == range.end {
            stage(self, block);
        }
        let (mut scores, summing) = self.multiply(true, has_probs);
        self.query.release_if(turn + 1 == range.end);
        let at = || self.coords(range, block);
        scores::prepare_with(&mut scores, args, !range.unmasked.contains(block), at, |scores, factor| {
            let is_staged = staged_bias::takes(args, &work.afresh().read(), block);
            if is_staged {
                Buffer::of_thread().add(args, scores, factor);
            }
            stage(self, block.wrapping_sub(1));
            is_staged
        });
        self.softmax_step(range, scores, summing)
    }

    /// The plain steps of those kernels from `turn` on, for a call with one modifier. A warp stops after one that could
    /// not be lazy, and gives the next turn. It comes back to the same products as the other warps, which `wgmma` demands.
    pub fn folded_steps(&mut self, range: &BlockRange, mut turn: u32) -> u32 {
        let (args, score_mod) = (self.args, &self.args.score_mod);
        let (scores, is_done) = if FOLDS_SOFTCAP && score_mod.softcap.is_active() {
            self.lazy_steps(range, &mut turn, |_, _| softcap::Folded::new(&score_mod.softcap))
        } else if !staged_bias::is_used(args) {
            let mut alibi = alibi::Folded::new(args, &self.coords(range, range.block_of(turn)));
            self.lazy_steps(range, &mut turn, |_, _| alibi.go_back(KEYS))
        } else {
            let (block, buffer) = (range.block_of(turn), Buffer::of_thread());
            let mut source = Source::of(args, &self.coords(range, block), block);
            self.lazy_steps(range, &mut turn, |scores, is_last| {
                buffer.add(args, scores, score_mod.scale);
                source.go_back(args);
                if !is_last {
                    // SAFETY: the tile has this block, and sees keys after it.
                    unsafe { source.start(args, buffer) };
                }
                &args.units
            })
        };
        if !is_done {
            core::hint::cold_path();
            let mut scores = scores;
            if FOLDS_SOFTCAP && score_mod.softcap.is_active() {
                softcap::apply(&mut scores, score_mod.scale, &score_mod.softcap);
            } else if !staged_bias::is_used(args) {
                scores = scores.map(|product| product * score_mod.scale);
                alibi::apply::<Quad, Args, _, _>(&mut scores, args, &self.coords(range, range.block_of(turn - 1)));
            }
            let rescale = self.retry(scores, &args.units);
            self.rescale(rescale);
        }
        turn
    }

    /// Their loop. `prepare` gets each block's products, and whether it is the tile's last. Gives the last block's, and
    /// whether that is done.
    fn lazy_steps<E: Exponents>(
        &mut self,
        range: &BlockRange,
        turn: &mut u32,
        mut prepare: impl FnMut(&mut Scores, bool) -> E,
    ) -> (Scores, bool) {
        loop {
            let (mut scores, summing) = self.multiply(true, true);
            *turn += 1;
            self.query.release_if(*turn == range.end);
            let exponents = prepare(&mut scores, *turn == range.end);
            if !self.try_lazily(&scores, summing, exponents) {
                return (scores, false);
            }
            if *turn == range.plain.end {
                return (scores, true);
            }
        }
    }

    fn coords(&self, range: &BlockRange, block: u32) -> Coords<Quad, 2> {
        let work = if TILING.modifiers { range.work.buffer.afresh() } else { range.work.buffer };
        Coords::new(Quads, work.read(), block, KEYS, self.rows.both())
    }

    /// Turns `scores` into the waiting probabilities, as soon as the product that is `summing` has left those.
    fn softmax_step(&mut self, range: &BlockRange, mut scores: Scores, summing: Summing) -> Rescale<2> {
        let units = &range.scale.units(&self.args.units);
        let rescale = if TILING.softmax { self.softmax.observe(&mut scores, units) } else { Rescale::NONE };
        self.is_settled = self.softmax.is_settled(units);
        self.wait_for(summing);
        if TILING.softmax {
            self.softmax.exponentiate(&mut scores, units);
        }
        self.probs = math::pack_all(&scores);
        rescale
    }

    /// The same without a look at the maxima, if the rows are settled. Says whether that went well.
    fn try_lazily(&mut self, scores: &Scores, summing: Summing, mut exponents: impl Exponents) -> bool {
        // Without a branch here, the assembler moves the wait ahead of the exponentials.
        let early = if self.is_settled { self.softmax.start_lazily(scores, &mut exponents) } else { [0.0; EARLY] };
        self.wait_for(summing);
        let (probs, is_done) = self.softmax.finish_lazily(self.is_settled, scores, early, &mut exponents);
        self.probs = probs;
        is_done
    }

    /// What follows if it did not.
    fn retry(&mut self, mut scores: Scores, units: &Units) -> Rescale<2> {
        core::hint::cold_path();
        let rescale = self.softmax.step(&mut scores, units);
        (self.probs, self.is_settled) = (math::pack_all(&scores), self.softmax.is_settled(units));
        rescale
    }

    /// Adds the waiting probabilities' share with no next block to overlap, and gives back the blocks that are
    /// `left_out`.
    pub fn drain(&mut self, left_out: u32) {
        let (values, ctas) = (self.values.wait(), sharing_ctas(self.args));
        let output = mma::accumulate(self.output, self.has_output, self.probs, values.buffer);
        self.wait_for(Summing { output, values, ctas });
        for _ in 0..left_out {
            let (keys, values) = (self.keys.wait(), self.values.wait());
            warp::sync();
            keys.release_to(self.key_ctas());
            values.release_to(ctas);
        }
    }

    /// Starts both products, and waits for the scores.
    ///
    /// The assembler serialises a product that is left out on some paths. So with no probabilities, `P V` runs all the
    /// same, on the keys, and the next one overwrites its result.
    fn multiply(&mut self, takes_turn: bool, has_probs: bool) -> (Scores, Summing) {
        let keys = self.keys.wait();
        self.wait_for_turn(takes_turn);
        let scores = mma::scores(self.query.buffer, keys.buffer);
        let stand_in = Held { buffer: keys.buffer.slabs(0), empty: keys.empty };
        let values = if has_probs { self.values.wait() } else { stand_in };
        let output = mma::accumulate(self.output, self.has_output, self.probs, values.buffer);
        self.has_output = has_probs;
        self.pass_turn(takes_turn);

        let [now, later] =
            select_unpredictable(has_probs, [self.key_ctas(), sharing_ctas(self.args)], [0, self.key_ctas()]);
        let scores = scores.wait::<1>();
        keys.release_to(now);
        (scores, Summing { output, values, ctas: later })
    }

    fn wait_for(&mut self, Summing { output, values, ctas }: Summing) {
        self.output = output.wait::<0>();
        values.release_to(ctas);
    }

    pub fn rescale(&mut self, rescale: Rescale<2>) {
        if rescale.needed {
            core::hint::cold_path();
            Quad::scale(&mut self.output, rescale.factors);
        }
    }

    /// Ends the softmax of a tile.
    pub fn finish_rows(&mut self, range: &BlockRange) -> RowStats {
        output::own_row(self.softmax.finish(&range.scale.units(&self.args.units)))
    }

    /// Normalises and stores the output.
    pub fn store(&mut self, ending: Held<SharedWork>, stats: RowStats) {
        output::store(self.args, self.out, (self.index, self.rows), ending.buffer, stats, &mut self.output);
        ending.release();
        self.has_output = false;
    }

    /// The CTAs to which the `keys` end gives a stage back.
    fn key_ctas(&self) -> u32 {
        if self.rings.keys_are_values { 0 } else { sharing_ctas(self.args) }
    }

    fn wait_for_turn(&self, condition: bool) {
        if SUBTILES > 1 && condition {
            PING_PONG.nth(self.index).sync();
        }
    }

    fn pass_turn(&self, condition: bool) {
        if SUBTILES > 1 && condition {
            (if self.index + 1 == SUBTILES { PING_PONG } else { PING_PONG.nth(self.index + 1) }).arrive();
        }
    }
}
