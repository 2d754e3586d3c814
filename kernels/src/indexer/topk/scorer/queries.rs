//! A tile's queries and weights, from global to shared memory.

use core::array::from_fn;

use fmha_params::arch::Arch;
use fmha_params::indexer::{DIM, HEADS, IndexArgs, KeyFormat, Work};

use super::fp4;
use crate::indexer::topk::pipelines::{FORMAT, PLAN, SCORER_THREADS, SCORERS, SHAPE};
use crate::math::fp8;
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::{cta, global, shared};

/// The steps of a product, which contract 32 bytes each.
pub const STEPS: usize = if SHAPE.has_fp8_products() { 4 } else { 8 };

/// A [`column`] of the products in each row. Two e4m3 codes pass for one element.
pub type Queries = Tile<{ SHAPE.rows() * HEADS }, { 16 * STEPS as u32 }>;

/// The 16-byte chunks of a head in global memory.
const CHUNKS: u32 = if matches!(FORMAT, KeyFormat::Bf16) { DIM / 8 } else { DIM / 16 };
/// The chunks of a row that a thread copies.
const EACH: usize = (HEADS * CHUNKS / SCORER_THREADS) as usize;
/// The rows whose loads overlap. Ampere converts each, which takes too much code for more than one.
const ROWS_AT_ONCE: usize = if cfg!(arch = "sm80") { 1 } else { SHAPE.rows() as usize };

/// Where they lie.
pub fn tile() -> Queries {
    Tile::at(shared::base() + PLAN.queries)
}

/// The column of the products that a `head` of a `row` gets. The lanes of a quad have two of every eight columns, and in
/// a tile of more than two rows those are one row's.
pub fn column(work: &Work, row: u32, head: u32) -> u32 {
    match SHAPE.rows() == 4 && work.rows > 2 {
        true => head / 2 % 4 * HEADS + (head & !6) + 2 * row,
        false => row * HEADS + head,
    }
}

/// All scorers replace the last tile's. Heads and rows that do not exist are zeros.
pub fn load(args: &IndexArgs, work: &Work) {
    let thread = cta::thread() % SCORER_THREADS;
    let (weight, chunk) = (weight(args, work, thread / HEADS, thread % HEADS), thread % CHUNKS);
    let head = |i: usize| thread / CHUNKS + i as u32 * (SCORER_THREADS / CHUNKS);
    let mut first = 0;
    while first < work.rows {
        let chunks: [[_; EACH]; ROWS_AT_ONCE] =
            from_fn(|row| from_fn(|i| load_chunk(args, work, first + row as u32, head(i), chunk)));
        // The loads are on their way while the other scorers end the last tile.
        SCORERS.sync();
        for (row, i) in (0..ROWS_AT_ONCE * EACH).map(|index| (index / EACH, index % EACH)) {
            store_chunk(column(work, first + row as u32, head(i)), chunk, chunks[row][i]);
        }
        first += ROWS_AT_ONCE as u32;
    }
    let address = shared::base() + PLAN.weights + 4 * column(work, thread / HEADS, thread % HEADS);
    shared::store_if(thread < SHAPE.rows() * HEADS, address, weight.to_bits());
    #[cfg(not(arch = "sm80"))]
    shared::fence_for_async();
    SCORERS.sync();
}

/// A head's weight, over the factor by which its rectified products are too large.
fn weight(args: &IndexArgs, work: &Work, row: u32, head: u32) -> f32 {
    let exists = (row < work.rows) & (head < args.heads);
    let [weight, scale] = [args.weights, args.q_scale].map(|rows| rows.at(work.sequence, work.token + row, head));
    // SAFETY: both tensors have every head of the tile's rows.
    let [weight, scale] = unsafe {
        let narrow = global::load_half_or_zero(exists & args.has_bf16_weights, weight) << 16;
        let weight = global::load_or(exists & !args.has_bf16_weights, weight, 0) | narrow;
        [weight, global::load_or(exists & args.q_scale.exists(), scale, 1f32.to_bits())].map(f32::from_bits)
    };
    weight * scale * if FORMAT == KeyFormat::Fp4 { 0.5 / fp4::GAIN } else { 1.0 }
}

fn load_chunk(args: &IndexArgs, work: &Work, row: u32, head: u32, chunk: u32) -> [u32; 4] {
    let (exists, start) = ((row < work.rows) & (head < args.heads), args.q.at(work.sequence, work.token + row, head));
    // SAFETY: `q` has every head of the tile's rows, and the words lie within one.
    unsafe {
        if FORMAT == KeyFormat::Fp4 {
            // Lane `t` of a quad widens a key's channels from `32 t` on, and the queries follow it. In a product from
            // registers it brings a word to each chunk, and in tensor memory two words to each step.
            let word = |i: u32| match SHAPE.arch {
                Arch::Sm100 => 8 * (chunk % 2 * 2 + i / 2) + chunk / 2 * 2 + i % 2,
                _ => 8 * i + chunk,
            };
            from_fn(|i| global::load_or(exists, start + u64::from(4 * word(i as u32)), 0))
        } else {
            global::load_or_zeros(exists, start + u64::from(16 * chunk))
        }
    }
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
