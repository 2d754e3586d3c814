//! One warp's part of a tile: one or two strips of 16 rows, and all or some of the output's columns.

use core::array::from_fn;

use fmha_params::Span;
use fmha_params::attention::Args;
use fmha_params::pipeline::{Row, Work};

use super::config::{KEYS, PLAN, TILING, ValueTile};
use super::pipeline::Pipeline;
use super::products;
use crate::epilogue::{OutputRow, partial, store_quad};
use crate::math::coords::Coords;
use crate::math::fragment::{Fragment, Quad, Quads};
use crate::math::scores;
use crate::math::softmax::Softmax;
use crate::pipeline::work::SharedWork;
use crate::ptx::{Register, cta, math, pin, warp};

const STRIPS: usize = PLAN.warp_rows as usize / 16;
const SOFTMAX_STRIPS: usize = if TILING.softmax { STRIPS } else { 0 };
const COLUMNS: u32 = TILING.v_dim / PLAN.column_warps;
/// With no barrier between the exponentials and `P V`, the assembler can interleave them, if it has the registers.
const INTERLEAVES: bool = STRIPS == 1 || COLUMNS < 128;

type Scores = [[f32; KEYS as usize / 2]; STRIPS];
type Probs = [[u32; KEYS as usize / 4]; STRIPS];

/// What the warp has summed so far.
pub struct WarpTile {
    warp: u32,
    softmax: [Softmax<Quad, 2>; STRIPS],
    output: [[f32; COLUMNS as usize / 2]; STRIPS],
}

impl WarpTile {
    /// Goes through all blocks of `work`. In those of which its own rows see nothing, the warp only helps to copy.
    pub fn compute(args: &Args, warp: u32, work: SharedWork, mut pipeline: Pipeline) -> Self {
        let mut tile = Self { warp, softmax: from_fn(|_| Softmax::default()), output: [[0.0; _]; _] };
        let spans = Spans::new(tile.blocks(args, &work.read(), &pipeline));
        let mut block = warp::uniform(work.read().blocks.start);
        loop {
            while let [.., true] = spans.contain(block) {
                let mut scores = products::scores(Pipeline::queries(), tile.first_row(), pipeline.plain_keys(block));
                tile.observe(args, &mut scores);
                let (values, probs) = if INTERLEAVES {
                    (pipeline.plain_values(block), tile.exponentiate(args, scores))
                } else {
                    let probs = tile.exponentiate(args, scores);
                    (pipeline.plain_values(block), probs)
                };
                tile.accumulate(probs, values);
                block += 1;
            }
            let [true, is_visible, is_unmasked, _] = spans.contain(block) else { return tile };
            let keys = pipeline.keys(block);
            let mut probs = [[0; _]; _];
            if is_visible {
                let mut scores = products::scores(Pipeline::queries(), tile.first_row(), keys);
                for strip in 0..STRIPS {
                    let at = || Coords::new(Quads, work.read(), block, KEYS, tile.rows(args, strip));
                    scores::prepare(&mut scores[strip], args, !is_unmasked, at);
                }
                tile.observe(args, &mut scores);
                probs = pinned(tile.exponentiate(args, scores));
            }
            let values = pipeline.values(block);
            // Asked afresh, or the compiler would copy the barrier before it into both arms of the first branch.
            if let [_, true, ..] = spans.contain(block) {
                tile.accumulate(probs, values);
            }
            block += 1;
        }
    }

    /// Normalises and stores the output.
    pub fn store(mut self, args: &Args, work: &Work) {
        self.warp = warp::index();
        let leader = warp::lane_afresh().is_multiple_of(4) & (self.first_column() == 0);
        for strip in 0..STRIPS {
            let (rows, stats) = (self.rows(args, strip), self.softmax[strip].finish(&args.units));
            let targets = [0, 1].map(|row| OutputRow::of_work(args, work, rows[row], stats[row], leader));
            Quad::scale(&mut self.output[strip], targets.map(|target| target.factor));
            store_quad(&self.output[strip], &targets, self.first_column());
        }
        if partial::is_later_segment(args, work) {
            core::hint::cold_path();
            cta::sync();
            let rows = TILING.subtile_rows / PLAN.warps;
            partial::add_segment::<{ TILING.v_dim }>(args, work, 0, [self.warp * rows, rows]);
        }
    }

    /// The tile's blocks; those of which the warp's rows see something; those of which they see everything; and the
    /// plain ones, which need nothing but the two products and the softmax in any warp.
    fn blocks(&self, args: &Args, work: &Work, pipeline: &Pipeline) -> [Span; 4] {
        let (first, heads) = (self.first_row(), args.schedule.tile_heads);
        let tokens = Span::new(first / heads, (first + PLAN.warp_rows).div_ceil(heads).min(work.tokens));
        let all = Span::new(0, work.tokens);
        let common = scores::common_keys(args, work, all);
        let [unmasked, for_all] = [tokens, all].map(|it| work.view.unmasked_blocks(it, common, KEYS));
        let even = pipeline.plain_blocks(work);
        let plain = Span::new(for_all.start.max(even.start), for_all.end.min(even.end));
        let visible = if tokens.is_empty() { Span::default() } else { work.view.blocks(tokens, KEYS) };
        [work.blocks, visible, unmasked, if args.units.has_score_mod { Span::default() } else { plain }]
    }

    /// Raises the rows' maxima to meet `scores`.
    fn observe(&mut self, args: &Args, scores: &mut Scores) {
        for strip in 0..SOFTMAX_STRIPS {
            let rescale = self.softmax[strip].observe(&mut scores[strip], &args.units);
            if rescale.needed {
                core::hint::cold_path();
                Quad::scale(&mut self.output[strip], rescale.factors);
            }
        }
    }

    fn exponentiate(&mut self, args: &Args, mut scores: Scores) -> Probs {
        for strip in 0..SOFTMAX_STRIPS {
            self.softmax[strip].exponentiate(&mut scores[strip], &args.units);
        }
        from_fn(|strip| math::pack_all(&scores[strip]))
    }

    fn accumulate(&mut self, probs: Probs, values: ValueTile) {
        let first_column = self.first_column();
        products::accumulate(&mut self.output, probs, values, first_column);
    }

    fn first_row(&self) -> u32 {
        self.warp / PLAN.column_warps * PLAN.warp_rows
    }

    fn first_column(&self) -> u32 {
        self.warp * COLUMNS % TILING.v_dim
    }

    /// The thread's two rows in `strip`.
    fn rows(&self, args: &Args, strip: usize) -> [Row; 2] {
        let first = self.first_row() + 16 * strip as u32 + warp::lane_afresh() / 4;
        [first, first + 8].map(|row| Row::new(&args.schedule, 0, row))
    }
}

/// Packed by this point, the probabilities leave registers for copying V.
fn pinned(mut probs: Probs) -> Probs {
    probs.iter_mut().for_each(pin);
    probs
}

/// Four spans that all lanes agree on, in one register: each of the first eight lanes holds one end.
struct Spans(u32);

impl Spans {
    fn new(spans: [Span; 4]) -> Self {
        let end = |lane: usize| [spans[lane / 2].start, spans[lane / 2].end][lane % 2];
        Self((0..8).fold(0, |own, lane| if warp::lane() == lane as u32 { end(lane) } else { own }))
    }

    fn contain(&self, index: u32) -> [bool; 4] {
        // Compared afresh, or the last answer would be kept in a register.
        let mut end = self.0;
        end.pin();
        let passed = warp::ballot(index >= end);
        from_fn(|span| passed >> (2 * span) & 0b11 == 0b01)
    }
}
