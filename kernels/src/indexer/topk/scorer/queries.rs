//! A tile's queries and weights, from global to shared memory.

use core::array::from_fn;

use fmha_params::arch::Arch;
use fmha_params::indexer::{DIM, HEADS, IndexArgs, KeyFormat, Work};
use fmha_params::tensor::Rows;

use super::fp4;
use crate::indexer::topk::pipelines::{FORMAT, PLAN, SCORER_THREADS, SCORERS, SHAPE};
use crate::math::fp8;
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::{Register, cta, global, shared};

/// The steps of a product, which contract 32 bytes each.
pub const STEPS: usize = if SHAPE.has_fp8_products() { 4 } else { 8 };

/// A [`column`] of the products in each row. Two e4m3 codes pass for one element.
pub type Queries = Tile<{ PLAN.scores / (32 * STEPS as u32) }, { 16 * STEPS as u32 }>;

/// The 16-byte chunks of a head in global memory.
const CHUNKS: u32 = if matches!(FORMAT, KeyFormat::Bf16) { DIM / 8 } else { DIM / 16 };
/// The scorers that copy. The heads do not divide among three warpgroups.
pub const COPIERS: u32 = if SHAPE.scorers() == 3 { 256 } else { SCORER_THREADS };
/// The heads that they copy at once.
const HEADS_AT_ONCE: u32 = COPIERS / CHUNKS;
/// The chunks of a row that a thread copies.
const EACH: usize = (HEADS / HEADS_AT_ONCE) as usize;
/// The rows whose loads overlap. Ampere converts each, which takes too much code for more than one.
const ROWS_AT_ONCE: usize = if cfg!(arch = "sm80") { 1 } else { SHAPE.rows() as usize };

/// Where they lie.
pub fn tile() -> Queries {
    Tile::at(shared::base() + PLAN.queries)
}

/// The column of the products that a `head` of a `row` gets. The lanes of a quad have two of every eight columns, and
/// where four rows `are_interleaved` those are one row's.
pub fn column(are_interleaved: bool, row: u32, head: u32) -> u32 {
    match are_interleaved {
        true => head / 2 % 4 * HEADS + (head & !6) + 2 * row,
        false => row * HEADS + head,
    }
}

/// All scorers replace the last tile's.
pub fn replace(args: &IndexArgs, work: &Work, are_interleaved: bool) {
    let mut first = 0;
    loop {
        let part = Part::load(args, work, first);
        // The loads are on their way while the other scorers end the last tile.
        SCORERS.sync();
        part.store(are_interleaved);
        first += ROWS_AT_ONCE as u32;
        if ROWS_AT_ONCE as u32 == SHAPE.rows() || first >= work.rows {
            return publish();
        }
    }
}

/// All scorers wait until what they have stored can be multiplied.
pub fn publish() {
    #[cfg(not(arch = "sm80"))]
    shared::fence_for_async();
    SCORERS.sync();
}

/// A scorer's part of some rows. Heads and rows that do not exist are zeros.
pub struct Part {
    /// Its number among the scorers.
    pub thread: u32,
    first_row: u32,
    /// The same chunk of some heads of each row.
    pub chunks: [[[u32; 4]; EACH]; ROWS_AT_ONCE],
    /// The lanes that copy the same heads have the weight of one each, in their order.
    pub weight: f32,
}

impl Part {
    pub fn load(args: &IndexArgs, work: &Work, first_row: u32) -> Self {
        let mut thread = (cta::thread() - 256) % SCORER_THREADS;
        // Or all that follows from it would keep a register while the blocks are scored.
        thread.pin();
        let (factors, first_head) = (load_factors(args, work, weighed(thread)), thread / CHUNKS);
        let heads = Rows { address: args.q.at(work.sequence, work.token + first_row, first_head), ..args.q };
        let chunk = |row: u32, head: u32| {
            let exists = (first_row + row < work.rows) & (first_head + head < args.heads);
            // SAFETY: `q` has every head of the tile's rows.
            unsafe { load_chunk(exists, heads.at(0, row, head), thread % CHUNKS) }
        };
        let chunks = from_fn(|row| from_fn(|i| chunk(row as u32, i as u32 * HEADS_AT_ONCE)));
        Self { thread, first_row, chunks, weight: weight(factors) }
    }

    pub fn store(&self, are_interleaved: bool) {
        if COPIERS < SCORER_THREADS && self.thread >= COPIERS {
            return;
        }
        for (row, i) in (0..ROWS_AT_ONCE * EACH).map(|index| (index / EACH, index % EACH)) {
            let head = self.thread / CHUNKS + i as u32 * HEADS_AT_ONCE;
            let column = column(are_interleaved, self.first_row + row as u32, head);
            let skipped = if SHAPE.has_linear_half() && are_interleaved { skipped(column) } else { 0 };
            store_chunk(column + skipped, self.thread % CHUNKS, self.chunks[row][i]);
        }
        let [row, head] = weighed(self.thread);
        let address = shared::base() + PLAN.weights + 4 * column(are_interleaved, row, head);
        shared::store_if(row < SHAPE.rows(), address, self.weight.to_bits());
    }
}

/// The columns of Hopper's linear half that lie before an interleaved `column`: eight after the first product's heads, and
/// eight after the third's.
pub fn skipped(column: u32) -> u32 {
    (column / HEADS).div_ceil(2) * 8
}

/// The row and the head whose weight a scorer has.
fn weighed(thread: u32) -> [u32; 2] {
    [thread % CHUNKS / EACH as u32, thread / CHUNKS + thread % EACH as u32 * HEADS_AT_ONCE]
}

/// A head's weight in bf16 and in `f32`, of which one is 0, and its scale.
fn load_factors(args: &IndexArgs, work: &Work, [row, head]: [u32; 2]) -> [u32; 3] {
    let exists = (row < work.rows) & (head < args.heads);
    let [weight, scale] = [args.weights, args.q_scale].map(|rows| rows.at(work.sequence, work.token + row, head));
    // SAFETY: both tensors have every head of the tile's rows.
    unsafe {
        [
            global::load_half_or_zero(exists & args.has_bf16_weights, weight),
            global::load_or(exists & !args.has_bf16_weights, weight, 0),
            global::load_or(exists & args.q_scale.exists(), scale, 1f32.to_bits()),
        ]
    }
}

/// Their product, over the factor by which the head's rectified products are too large.
fn weight([narrow, wide, scale]: [u32; 3]) -> f32 {
    let excess = if FORMAT == KeyFormat::Fp4 { 2.0 * fp4::GAIN } else { 1.0 };
    f32::from_bits(narrow << 16 | wide) * f32::from_bits(scale) / excess
}

/// # Safety
/// Where it `exists`, a head lies at `start`.
unsafe fn load_chunk(exists: bool, start: u64, chunk: u32) -> [u32; 4] {
    if FORMAT != KeyFormat::Fp4 {
        // SAFETY: the caller's promise.
        return unsafe { global::load_or_zeros(exists, start + u64::from(16 * chunk)) };
    }
    // Lane `t` of a quad widens a key's channels from `32 t` on, and the queries follow it. In a product from registers it
    // brings a word to each chunk, and in tensor memory two words to each step.
    let (first, words) = match SHAPE.arch {
        Arch::Sm100 => (chunk % 2 * 16 + chunk / 2 * 2, [0, 1, 8, 9]),
        _ => (chunk, [0, 8, 16, 24]),
    };
    // SAFETY: the caller's promise.
    words.map(|word| unsafe { global::load_or(exists, start + u64::from(4 * first) + 4 * word, 0) })
}

fn store_chunk(row: u32, chunk: u32, words: [u32; 4]) {
    if FORMAT == KeyFormat::Bf16 || SHAPE.has_fp8_products() {
        return shared::store_words_if(true, tile().element(row, 8 * chunk), words);
    }
    // A lane's word of a key becomes its two pairs of one step of the product, which are 8 columns apart.
    let pairs = words.map(fp8::dequantise);
    for side in 0..2 {
        shared::store_words_if(true, tile().element(row, 16 * chunk + 8 * side as u32), pairs.map(|pair| pair[side]));
    }
}
