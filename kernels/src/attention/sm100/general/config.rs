//! This compilation's tile sizes and barriers, and what all roles derive from them.

use fmha_params::Span;
use fmha_params::arch::Element;
use fmha_params::attention::sm100::{self, COPIERS, Form, Queries, SharedPlan, TensorPlan, WIDEST_PRODUCT};
use fmha_params::attention::{Args, Tiling};
use fmha_params::pipeline::{Row, Schedule, Work};

use crate::pipeline::ring::Consumer;
use crate::pipeline::tile::Tile;
use crate::pipeline::work::SharedWork;
use crate::ptx::{cluster, cta, warp};

pub const TILING: Tiling = crate::VARIANT.family.blackwell().unwrap().0;
pub const FORM: Form = crate::VARIANT.family.blackwell().unwrap().1;
pub const SHARED: SharedPlan = SharedPlan::new(TILING, FORM);
pub const TENSOR: TensorPlan = TensorPlan::new(TILING, FORM);

pub const IS_BF16: bool = matches!(crate::VARIANT.element, Element::Bf16);
pub const HAS_FP8_PRODUCTS: bool = cfg!(fp8_products);
pub const CTAS: u32 = FORM.ctas;
pub const SUBTILES: u32 = TILING.subtiles;
pub const ROWS: u32 = FORM.rows();
pub const KEYS: u32 = TILING.keys;
pub const THREADS_COPY: bool = FORM.has_copiers(TILING);
/// The warps that load K and V.
pub const LOADERS: u32 = if THREADS_COPY { COPIERS } else { 1 };
/// The FP8 formats of sparse KV go with bf16 alone, and the pair for 576 channels takes none.
#[cfg(family = "sm100_sparse")]
pub const READS_FP8: bool = IS_BF16 && !HAS_FIFTH_SLAB;
/// The columns of one sub-tile's output.
pub const OUTPUT_COLUMNS: u32 = FORM.columns(TILING.v_dim);

/// Whether Q passes through stages of K on its way to tensor memory.
pub const QUERIES_PASS: bool = SHARED.query_stages != 0;
/// The first channel of Q that `Q K^T` finds in tensor memory.
pub const FIRST_COPIED: u32 = TILING.qk_dim - FORM.copied_dim(TILING.qk_dim);
/// Whether the CTAs of a pair have half of each sub-tile's rows, which a sparse tile of one token needs. Otherwise they
/// take the schedule's sub-tiles in turn.
const HALVES_ROWS: bool = FORM.halves_rows();
/// Whether such a pair has channels of K beyond V's.
pub const HAS_FIFTH_SLAB: bool = HALVES_ROWS && TILING.qk_dim > TILING.v_dim;
/// Whether any channels of Q are copied to both halves of the lanes.
pub const REPEATS_QUERIES: bool = matches!(FORM.queries, Queries::Repeated) || HAS_FIFTH_SLAB;

pub type QueryTile = Tile<ROWS, { SHARED.query_dim }>;
pub type KeyTile = Tile<{ SHARED.key_stage[0] }, { SHARED.key_stage[1] }>;
/// The CTAs of a pair hold half of the channels each.
pub type ValueTile = Tile<KEYS, { SHARED.value_stage_dim }>;
pub type ProbTile = Tile<ROWS, KEYS>;

/// Registers for a thread that issues, corrects, does the softmax and copies. Four warpgroups have 512 between them,
/// and five 480.
pub const REGISTERS: [u32; 4] = match (THREADS_COPY, FORM.folded) {
    (false, _) => [56, 88, 184, 0],
    (true, false) => [56, 88, 192, 72],
    (true, true) if QUERIES_PASS => [56, 120, 112, 96],
    (true, true) => [48, 88, 88, 128],
};

/// The eighths of the exponentials that go by polynomial. At D 64 more would fill the issue slots instead. Wider heads
/// than 128 leave the special-function unit time to spare. FP8 products take the time of heads half as wide.
pub const POLYNOMIAL_EIGHTHS: usize = match (TILING.qk_dim, SUBTILES) {
    (64, 2) => 3,
    (128, 2) if HAS_FP8_PRODUCTS => 3,
    (256, _) if HAS_FP8_PRODUCTS => 2,
    (128, 2) => 2,
    _ => 0,
};

crate::named_barriers! {
    /// The two warps that hold the halves of the same folded rows.
    ROW_HALVES[2]: 64;
    /// The correction warps stage the output.
    EPILOGUE[1]: 128;
    /// The warps that copy sparse KV agree on whether a block has a remainder.
    #[cfg_attr(family = "sm100_dense", expect(dead_code, reason = "dense KV has none"))]
    COPIERS_VOTE[1]: 32 * COPIERS;
}

/// The channels of the output that one product makes.
pub const OUTPUT_WIDTH: u32 = if TILING.v_dim < WIDEST_PRODUCT { TILING.v_dim } else { WIDEST_PRODUCT };
/// How many of a block's keys one lane holds.
pub const LANE_KEYS: u32 = FORM.columns(KEYS);

/// The columns of one sub-tile's P.
pub const PROB_COLUMNS: u32 = sm100::prob_columns(TILING);
/// The words in the note that ends a tile.
pub const NOTE_WORDS: usize = sm100::note_words(TILING) as usize;

pub type Scores = [f32; LANE_KEYS as usize];

/// The lane of tensor memory that this thread reaches.
pub fn lane() -> u32 {
    cta::thread() % 128
}

/// The next tile, for a warp that keeps all it needs of it in registers.
pub fn next_work(works: &mut Consumer<SharedWork>) -> Option<Work> {
    let work = works.take();
    (!warp::any(work.is_end())).then_some(work)
}

/// This CTA's number among those that share the products.
pub fn rank() -> u32 {
    if CTAS == 1 { 0 } else { cluster::rank() }
}

/// The schedule's number for one of this CTA's sub-tiles.
pub fn scheduled(subtile: u32) -> u32 {
    if HALVES_ROWS { subtile } else { CTAS * subtile + rank() }
}

/// Row `row` of one of this CTA's sub-tiles.
pub fn own_row(schedule: &Schedule, subtile: u32, row: u32) -> Row {
    Row::new(schedule, scheduled(subtile), first_row() + row)
}

/// The first of this CTA's rows in the schedule's sub-tile.
pub fn first_row() -> u32 {
    if HALVES_ROWS { ROWS * rank() } else { 0 }
}

/// The blocks that a sub-tile visits: none if it has no rows, and else at least one. In a pair, that goes for the two
/// sub-tiles that share their products.
pub fn visits(args: &Args, work: &Work, subtile: u32) -> Span {
    if SUBTILES == 1 {
        return work.blocks;
    }
    let [first, last] = [0, CTAS - 1].map(|rank| args.schedule.tokens_of_subtile(CTAS * subtile + rank));
    let tokens = Span::new(first.start, last.end);
    let seen = work.view.blocks(Span::new(tokens.start, tokens.end.min(work.tokens)), KEYS);
    let start = seen.start.max(work.blocks.start).min(work.blocks.end - 1);
    let visits = Span::new(start, seen.end.min(work.blocks.end).max(start + 1));
    if tokens.start < work.tokens { visits } else { Span::default() }
}

/// The multiples of `step` below `end`, as a loop that is not unrolled.
pub fn stepped(end: u32, step: u32) -> impl Iterator<Item = u32> {
    (0..if end == step { 1 } else { warp::uniform(end / step) }).map(move |index| index * step)
}
