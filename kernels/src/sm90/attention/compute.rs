//! The warpgroup that owns one panel: both products, the softmax between them, and the output.
//!
//! Three overlaps keep the tensor cores busy:
//!
//! - A block's scores are started together with the *previous* block's `P V`, which runs under this block's softmax.
//! - The warpgroups take turns to start their products, so that one's softmax runs under another's products.
//! - The pipeline does not drain between tiles: the last `P V` of one goes with the first scores of the next.

use fmha_params::Span;
use fmha_params::args::{Args, Maps};

use super::{KEYS, KeyTile, PANELS, PLAN, QueryTile, Rings, TILING, ValueTile};
use crate::epilogue::{Row, Target, store_quad};
use crate::fragment::{Fragment, Quad};
use crate::ptx::cta::{self, NamedBarrier};
use crate::ptx::tma::{self, Map};
use crate::ptx::{math, pin, shared, warp};
use crate::ring::{Consumer, Held};
use crate::schedule::SharedWork;
use crate::scores;
use crate::sm90::{mma, output};
use crate::softmax::{Rescale, Softmax, Totals};
use crate::source::tma::panel_box;
use crate::tile::{Shared, Tile};

type Scores = [f32; KEYS as usize / 2];
type Weights = [u32; KEYS as usize / 4];
type Output = [f32; TILING.v_dim as usize / 2];

const NO_OUTPUT: Output = [0.0; _];

/// The whole role.
pub fn run(maps: &Maps, args: &Args, rings: Rings, panel: u32) {
    let mut works = rings.works.consumer();
    let mut queries = rings.queries.stage(panel).consumer();
    let mut next_tile = || Current::wait(args, panel, &mut works, &mut queries);
    let Some(mut tile) = next_tile() else { return };

    let mut panel = Panel::new(maps, args, rings, panel);
    panel.start(&tile);
    let mut block = tile.blocks.start + 1;
    loop {
        while tile.plain.contains(block) {
            let rescale = panel.step(None);
            panel.rescale(rescale);
            block += 1;
        }
        let mut ending = None;
        if block == tile.blocks.end {
            let Some(next) = next_tile() else { break };
            ending = Some((tile.work, panel.softmax.finish(&args.units)));
            (block, tile) = (next.blocks.start, next);
        }
        let rescale = panel.step(Some((&tile, block)));
        match ending {
            Some((work, totals)) => panel.store(work, totals),
            None => panel.rescale(rescale),
        }
        block += 1;
    }
    panel.end(tile.work);
}

/// What the main loop keeps of a tile.
struct Current {
    work: Held<SharedWork>,
    query: Held<QueryTile>,
    blocks: Span,
    /// The blocks that this panel need not mask.
    unmasked: Span,
    /// The blocks that need nothing but the two products and the softmax.
    plain: Span,
}

impl Current {
    fn wait(
        args: &Args,
        panel: u32,
        works: &mut Consumer<SharedWork>,
        queries: &mut Consumer<QueryTile>,
    ) -> Option<Self> {
        let held = works.wait();
        let work = held.buffer.read();
        let uniform = warp::uniform_span;
        let (blocks, tokens) = (uniform(work.blocks), args.schedule.panel_tokens);
        if blocks.is_empty() {
            return None;
        }
        let unmasked = uniform(work.view.unmasked_blocks(Span::new(panel * tokens, (panel + 1) * tokens), KEYS));
        let plain = Span::new(unmasked.start, if args.units.explicit { 0 } else { unmasked.end.min(blocks.end - 1) });
        Some(Self { work: held, query: queries.wait(), blocks, unmasked, plain })
    }
}

/// The warpgroup's state between two steps: `weights` belong to a block whose `P V` has not been started.
struct Panel<'a> {
    args: &'a Args,
    out: Map,
    index: u32,
    rows: [Row; 2],
    rings: Rings,
    query: QueryTile,
    keys: Consumer<KeyTile>,
    values: Consumer<ValueTile>,
    softmax: Softmax<Quad, 2>,
    weights: Weights,
    output: Output,
}

impl<'a> Panel<'a> {
    fn new(maps: &Maps, args: &'a Args, rings: Rings, index: u32) -> Self {
        let rows = Quad::rows().map(|row| Row::new(&args.schedule, index, cta::thread() / 32 % 4 * 16 + row));
        let (keys, values) = (rings.keys.consumer(), rings.values.consumer());
        let query = QueryTile::nth(shared::base() + PLAN.queries, index);
        Self {
            args,
            out: Map::new(&maps.out),
            index,
            rows,
            rings,
            query,
            keys,
            values,
            softmax: Softmax::default(),
            weights: [0; _],
            output: NO_OUTPUT,
        }
    }

    /// The first block of the first tile.
    fn start(&mut self, tile: &Current) {
        if self.index == PANELS - 1 {
            self.pass_turn();
        }
        let keys = self.keys.wait();
        let scores = mma::scores(self.query, keys.buffer).wait::<0>();
        let (scores, _) = self.weigh(scores, keys, Some((tile, tile.blocks.start)));
        self.weights = math::pack_all(&scores);
    }

    /// Completes the last tile.
    fn end(mut self, ending: Held<SharedWork>) {
        let values = self.values.wait();
        let output = mma::accumulate(self.output, self.weights, values.buffer);
        let totals = self.softmax.finish(&self.args.units);
        self.output = output.wait::<0>();
        values.release_to(self.rings.ctas);
        self.store(ending, totals);
        if self.index == 0 {
            self.wait_for_turn();
        }
        tma::wait_for_stores();
    }

    /// Adds the waiting weights' share to the output, and computes the next block's weights.
    /// `special` names that block unless it is a plain one.
    fn step(&mut self, special: Option<(&Current, u32)>) -> Rescale<2> {
        let keys = self.keys.wait();
        self.wait_for_turn();
        let scores = mma::scores(self.query, keys.buffer);
        let values = self.values.wait();
        let output = mma::accumulate(self.output, self.weights, values.buffer);
        self.pass_turn();

        let (scores, rescale) = self.weigh(scores.wait::<1>(), keys, special);
        self.output = output.wait::<0>();
        values.release_to(self.rings.ctas);
        self.weights = math::pack_all(&scores);
        rescale
    }

    /// Gives back what the dot products were made from, and turns them into weights.
    fn weigh(
        &mut self,
        mut scores: Scores,
        keys: Held<KeyTile>,
        special: Option<(&Current, u32)>,
    ) -> (Scores, Rescale<2>) {
        keys.release_to(if self.rings.keys_are_values { 0 } else { self.rings.ctas });
        if let Some((tile, block)) = special {
            tile.query.release_if(block + 1 == tile.blocks.end);
            self.adjust(&mut scores, tile, block);
        }
        if !TILING.softmax {
            return (scores, Rescale { needed: false, factors: [1.0; 2] });
        }
        let rescale = self.softmax.step(&mut scores, &self.args.units);
        pin(&mut scores);
        (scores, rescale)
    }

    fn adjust(&self, scores: &mut Scores, tile: &Current, block: u32) {
        if self.args.units.explicit {
            let work = tile.work.buffer.read();
            let heads = self.rows.map(|row| work.head + row.head);
            scores::score::<Quad, _, _>(scores, self.args, block * KEYS, work.kv_head, heads);
        }
        if !tile.unmasked.contains(block) {
            let view = tile.work.buffer.read().view;
            scores::mask::<Quad, _, _>(scores, block * KEYS, self.rows.map(|row| view.keys(row.token)));
        }
    }

    fn rescale(&mut self, rescale: Rescale<2>) {
        if rescale.needed {
            core::hint::cold_path();
            Quad::scale(&mut self.output, rescale.factors);
        }
    }

    /// Normalises, stores and clears the output. TMA stores only whole panels, as the next rows may be another sequence's.
    fn store(&mut self, ending: Held<SharedWork>, totals: [Totals; 2]) {
        let (args, work) = (self.args, ending.buffer.read());
        warp::sync();
        ending.release();
        let leader = warp::lane().is_multiple_of(4);
        let targets = [0, 1].map(|row| Target::of_work(args, &work, self.rows[row], totals[row], leader));
        Quad::scale(&mut self.output, targets.map(|target| target.factor));
        let is_whole = !targets[0].is_f32 && (self.index + 1) * args.schedule.panel_tokens <= work.tokens;
        match PLAN.output {
            Some(offset) if is_whole => {
                let tile = Tile::<64, { TILING.v_dim }>::nth(shared::base() + offset, self.index);
                let warpgroup = NamedBarrier(1 + PANELS + self.index);
                output::store(&self.output, tile, warpgroup, self.out, |slab| panel_box(args, &work, self.index, slab));
            }
            _ => store_quad(&self.output, &targets, 0),
        }
        self.output = NO_OUTPUT;
    }

    fn wait_for_turn(&self) {
        if PANELS > 1 {
            NamedBarrier::<256>(1 + self.index).sync();
        }
    }

    fn pass_turn(&self) {
        if PANELS > 1 {
            NamedBarrier::<256>(if self.index + 1 == PANELS { 1 } else { 2 + self.index }).arrive();
        }
    }
}
