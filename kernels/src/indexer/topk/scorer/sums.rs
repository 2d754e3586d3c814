//! From a key's dot products with each head to its score.

use fmha_params::indexer::KeyFormat;

#[cfg(arch = "sm100")]
use super::keys::Scales;
use crate::indexer::topk::pipelines::{FORMAT, PLAN, ScoreBlock, Thread};
use crate::ptx::{math, shared, warp};

/// The weights of the two heads whose products this thread gets, among the tile's eight from `first` on.
pub fn weights(thread: Thread, first: u32) -> [f32; 2] {
    shared::load_words(shared::base() + PLAN.weights + 4 * first + 8 * (thread.0 % 4)).map(f32::from_bits)
}

/// Those of all a row's heads.
#[cfg(not(arch = "sm80"))]
pub struct Weights(pub [[f32; 2]; 8]);

#[cfg(not(arch = "sm80"))]
impl Weights {
    pub fn load(thread: Thread, row: u32) -> Self {
        Self(core::array::from_fn(|eighth| weights(thread, row * fmha_params::indexer::HEADS + 8 * eighth as u32)))
    }

    /// The sums of a half's `products` with all heads.
    pub fn sums(&self, products: [f32; 32]) -> Sums {
        let mut sums = Sums::default();
        (0..8).for_each(|eighth| sums.add(products.as_chunks().0[eighth], self.0[eighth]));
        sums
    }
}

/// This thread's part of a row's scores for two keys of its quad, those of one half.
#[derive(Clone, Copy, Default)]
pub struct Sums(pub [f32; 2]);

impl Sums {
    /// Adds their products with eight heads, in the layout of an MMA.
    pub fn add(&mut self, products: [f32; 4], weights: [f32; 2]) {
        for i in 0..4 {
            self.0[i / 2] = math::fma(rectify(products[i]), weights[i % 2], self.0[i / 2]);
        }
    }

    /// Makes the assembler finish them here. It would move later products ahead of them, on more registers than there are,
    /// but it moves none past a store. A score must later overwrite the word at `address`.
    #[cfg(not(arch = "sm80"))]
    pub fn finish_here(self, address: u32) {
        shared::store_if(true, address, (self.0[0] + self.0[1]).to_bits());
    }
}

/// Ends a row. The quad adds up both `halves`, so that each lane has the score of its own key, whose `scale` it brings.
///
/// Every lane adds the same pairs, so equal keys get equal scores wherever they lie.
pub fn store(thread: Thread, scores: ScoreBlock, row: u32, halves: [Sums; 2], scale: f32) {
    let trade = |[low, high]: [f32; 2], mask: u32| {
        let (kept, sent) = if thread.0 & mask == 0 { (low, high) } else { (high, low) };
        kept + warp::exchange_f32(sent, mask)
    };
    let sum = trade(halves.map(|sums| trade(sums.0, 1)), 2);
    store_score(scores.score(row, thread.own_key()), sum, scale);
}

/// Stores a key's `sum` under its `scale`, as an integer of the same order.
pub fn store_score(address: u32, sum: f32, scale: f32) {
    // Adding 0 turns -0 into 0, with which it ties. NaN counts as minus infinity.
    let bits = math::fma(sum, scale, 0.0).max(f32::NEG_INFINITY).to_bits();
    shared::store_if(true, address, bits ^ ((bits as i32 >> 31) as u32 | 1 << 31));
}

/// Ends Blackwell's products of a block with a tile of `ROWS`, one for every 64 columns of the queries.
///
/// Four rows are [interleaved](super::queries::column), so each lane of a quad has a row of its own, and needs
/// no shuffle. It adds the same pairs as [`store`], so a row's scores do not depend on the size of its tile.
#[cfg(arch = "sm100")]
pub struct Totals<const ROWS: usize> {
    thread: Thread,
    scores: ScoreBlock,
    /// With four rows, of all the quad's keys.
    scales: Scales,
    /// For each of those keys, the sum of the first two products, and the third.
    kept: [[f32; 4]; 2],
}

#[cfg(arch = "sm100")]
impl<const ROWS: usize> Totals<ROWS> {
    pub fn new(thread: Thread, scores: ScoreBlock, scales: Scales) -> Self {
        Self { thread, scores, scales, kept: [[0.0; 4]; 2] }
    }

    /// With four rows, the address of a score that this thread stores when it adds the last product.
    fn last_score(&self) -> u32 {
        self.scores.score(self.thread.0 % 4, self.thread.quad_key(0))
    }

    /// [`Sums::finish_here`].
    pub fn finish_here(&self, sums: Sums) {
        sums.finish_here(self.last_score());
    }

    /// Takes the sums of both `halves` with product number `product`.
    pub fn add(&mut self, product: usize, halves: [Sums; 2]) {
        if ROWS < 4 {
            return store(self.thread, self.scores, product as u32, halves, self.scales.own(self.thread));
        }
        for key in 0..4 {
            let (sum, [pair, third]) = (halves[key / 2].0[key % 2], self.kept.map(|kept| kept[key]));
            match product {
                0 | 2 => self.kept[product / 2][key] = sum,
                1 => self.kept[0][key] += sum,
                _ => store_score(self.last_score() + 32 * key as u32, pair + (third + sum), self.scales.of(key)),
            }
        }
    }
}

/// `max(0, x)`, which keeps NaN. Widening FP4 fills the unit that takes maxima, so there an addition gives twice that: a
/// product of e4m3 is never infinite. Elsewhere the maximum is faster.
fn rectify(x: f32) -> f32 {
    if FORMAT == KeyFormat::Fp4 { x + x.abs() } else { math::max_or_nan(x, 0.0) }
}
