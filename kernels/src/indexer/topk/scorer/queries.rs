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
pub type Queries = Tile<{ SHAPE.rows() * HEADS }, { 16 * STEPS as u32 }>;

/// The 16-byte chunks of a head in global memory.
const CHUNKS: u32 = if matches!(FORMAT, KeyFormat::Bf16) { DIM / 8 } else { DIM / 16 };
/// The heads that the scorers copy at once.
const HEADS_AT_ONCE: u32 = SCORER_THREADS / CHUNKS;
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

/// All scorers replace the last tile's. Heads and rows that do not exist are zeros.
///
/// Returns a bit for each row that FP8 products are too coarse for.
pub fn load(args: &IndexArgs, work: &Work) -> u32 {
    let mut thread = cta::thread() % SCORER_THREADS;
    // Or all that follows from it would keep a register while the blocks are scored.
    thread.pin();
    let (chunk, head) = (thread % CHUNKS, |i: u32| thread / CHUNKS + i * HEADS_AT_ONCE);
    // The lanes that copy the same heads take the weight of one each.
    let (own_row, own_head) = (chunk / EACH as u32, head(chunk % EACH as u32));
    let (factors, mut first) = (load_factors(args, work, own_row, own_head), 0);
    let (weight, coarse_rows, are_interleaved) = loop {
        let start = args.q.at(work.sequence, work.token + first, head(0));
        let chunks: [[_; EACH]; ROWS_AT_ONCE] = from_fn(|row| {
            from_fn(|i| {
                let exists = (first + (row as u32) < work.rows) & (head(i as u32) < args.heads);
                let start = Rows { address: start, ..args.q }.at(0, row as u32, i as u32 * HEADS_AT_ONCE);
                // SAFETY: `q` has every head of the tile's rows.
                unsafe { load_chunk(exists, start, chunk) }
            })
        });
        // The loads are on their way while the other scorers end the last tile.
        let weight = weight(factors);
        let coarse_rows = meet(work, &chunks, weight);
        let are_interleaved = SHAPE.rows() == 4 && work.rows > 2 && coarse_rows == 0;
        for (row, i) in (0..ROWS_AT_ONCE * EACH).map(|index| (index / EACH, index % EACH)) {
            store_chunk(column(are_interleaved, first + row as u32, head(i as u32)), chunk, chunks[row][i]);
        }
        first += ROWS_AT_ONCE as u32;
        if ROWS_AT_ONCE as u32 == SHAPE.rows() || first >= work.rows {
            break (weight, coarse_rows, are_interleaved);
        }
    };
    let address = shared::base() + PLAN.weights + 4 * column(are_interleaved, own_row, own_head);
    shared::store_if(own_row < SHAPE.rows(), address, weight.to_bits());
    #[cfg(not(arch = "sm80"))]
    shared::fence_for_async();
    SCORERS.sync();
    coarse_rows
}

/// Waits for the other scorers, and on Hopper learns from them which rows are coarse.
#[cfg_attr(not(arch = "sm90"), expect(unused_variables, reason = "other products keep all the bits that matter"))]
fn meet(work: &Work, chunks: &[[[u32; 4]; EACH]; ROWS_AT_ONCE], weight: f32) -> u32 {
    #[cfg(arch = "sm90")]
    if SHAPE.has_fp8_products() {
        return super::precision::coarse_rows(work, &from_fn(|row| from_fn(|i| chunks[row % ROWS_AT_ONCE][i])), weight);
    }
    SCORERS.sync();
    0
}

/// A head's weight in bf16 and in `f32`, of which one is 0, and its scale.
fn load_factors(args: &IndexArgs, work: &Work, row: u32, head: u32) -> [u32; 3] {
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
