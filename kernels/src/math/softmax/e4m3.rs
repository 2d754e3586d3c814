//! The softmax of FP8 products, whose probabilities are e4m3.
//!
//! That type spans only 2^18. Under one maximum for a whole row, the keys far below a dominant one would be rounded to
//! 0, though a long row has enough of them to make up its output. So each block of each row has a *peak* of its own: a
//! score at or just above its highest, which weighs 256. The row's sum is that of the probabilities before rounding.

use core::array::from_fn;
use core::marker::PhantomData;

use fmha_params::math::softmax::Units;

use super::online::{LARGE_EXPONENT, RowStats, Softmax};
use crate::math::fragment::RowFold;
use crate::ptx::{math, warp};

/// The peak weighs 2 to this power, the largest that e4m3 holds.
const PEAK: f32 = 8.0;

/// The highest of this thread's `scores` in each row.
pub fn highest<F: RowFold<ROWS>, const ROWS: usize, const N: usize>(scores: &[f32; N]) -> [f32; ROWS] {
    Softmax::<F, ROWS>::fold_rows(scores, f32::max)
}

/// What to add to the scaled scores under `peak`.
fn offset(peak: f32, units: &Units) -> f32 {
    math::fma(-peak, units.binary, PEAK)
}

/// Whether an [`offset`] is precise enough. That of a row which has seen nothing is not.
fn is_fine(offset: f32) -> bool {
    offset.abs() <= LARGE_EXPONENT
}

/// The offsets for any `peaks`. Where one would not be fine, its peak is subtracted from the `scores` instead.
fn shift<F: RowFold<ROWS>, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    peaks: [f32; ROWS],
    units: &Units,
) -> [f32; ROWS] {
    let offsets = peaks.map(|peak| offset(peak, units));
    let is_large: [bool; ROWS] = from_fn(|row| !is_fine(offsets[row]) & (peaks[row] > f32::NEG_INFINITY));
    if warp::any(is_large.iter().fold(false, |any, large| any | large)) {
        core::hint::cold_path();
        for i in 0..N {
            scores[i] -= if is_large[F::row(i)] { peaks[F::row(i)] } else { 0.0 };
        }
    }
    offsets.map(|offset| if is_fine(offset) { offset } else { PEAK })
}

/// The probabilities, four of a row to a word, and this thread's part of each row's sum. `exp2` is given the number of
/// a pair of scores, and their exponents.
fn exponentiate<const ROWS: usize, const N: usize, const WORDS: usize>(
    scores: &[f32; N],
    offsets: [f32; ROWS],
    units: &Units,
    mut exp2: impl FnMut(usize, [f32; 2]) -> [f32; 2],
) -> ([u32; WORDS], [f32; ROWS]) {
    const { assert!(N == 4 * WORDS) };
    let mut sums = [[0.0; 2]; ROWS];
    let words = from_fn(|word| {
        let row = word % ROWS;
        let [[a, b], [c, d]] = [0, ROWS].map(|next| {
            let pair = 2 * word - row + next;
            let probs = exp2(pair, math::fma_two([scores[2 * pair], scores[2 * pair + 1]], units.binary, offsets[row]));
            sums[row] = if pair < ROWS { probs } else { math::add_two(sums[row], probs) };
            probs
        });
        math::pack_e4m3([a, b, c, d])
    });
    (words, sums.map(|[even, odd]| even + odd))
}

/// For an output that is summed outside the tensor cores: each block's `P V` joins it with a weight.
#[cfg(arch = "sm90")]
pub struct WeightedBlocks<F, const ROWS: usize> {
    /// That of the output and of the sum. It is raised as in [`Softmax`].
    max: [f32; ROWS],
    sum: [f32; ROWS],
    /// Otherwise the warp has no [delicate rows](Self::delicate_rows).
    pub may_have_delicate_rows: bool,
    fragment: PhantomData<F>,
}

/// A block whose peaks are known.
#[cfg(arch = "sm90")]
pub struct Observed<const ROWS: usize> {
    offsets: [f32; ROWS],
    /// What its `P V` must be multiplied by.
    pub weights: [f32; ROWS],
}

#[cfg(arch = "sm90")]
impl<F: RowFold<ROWS>, const ROWS: usize> WeightedBlocks<F, ROWS> {
    /// Rows that have seen nothing.
    pub const EMPTY: Self =
        Self { max: [f32::NEG_INFINITY; ROWS], sum: [0.0; ROWS], may_have_delicate_rows: true, fragment: PhantomData };

    /// The rows whose dot `products` are not precise enough: those with a large maximum, and those that start with large
    /// scores or with few keys. `sees_all` says whether a row sees the whole block.
    pub fn delicate_rows<const N: usize>(
        &self,
        products: &[f32; N],
        sees_all: [bool; ROWS],
        units: &Units,
    ) -> [bool; ROWS] {
        let highest = highest::<F, ROWS, N>(products).map(|own| F::across_row(own, f32::max));
        from_fn(|row| match self.max[row] == f32::NEG_INFINITY {
            true => !sees_all[row] | Self::is_large(highest[row], units),
            false => Self::is_large(self.max[row], units),
        })
    }

    fn is_large(score: f32, units: &Units) -> bool {
        score.abs() * units.binary > units.exact_beyond
    }

    /// The first half of a step, given the [`highest`] of its scores. If a maximum is raised, it rescales the `output`.
    pub fn observe<const N: usize, const CHANNELS: usize>(
        &mut self,
        scores: &mut [f32; N],
        highest: [f32; ROWS],
        output: &mut [f32; CHANNELS],
        units: &Units,
    ) -> Observed<ROWS> {
        let peaks = highest.map(|own| F::across_row(own, f32::max));
        let mut offsets = peaks.map(|peak| offset(peak, units));
        let mut rises: [f32; ROWS] = from_fn(|row| (peaks[row] - self.max[row]) * units.binary);
        let threshold = if units.rescale_threshold == 0.0 { 0.0 } else { Units::HEADROOM as f32 };
        let outgrown = rises.map(|rise| rise > threshold);
        if F::any((0..ROWS).fold(false, |any, row| any | outgrown[row] | !is_fine(offsets[row]))) {
            core::hint::cold_path();
            let factors = from_fn(|row| if outgrown[row] { math::exp2(-rises[row]) } else { 1.0 });
            F::scale(output, factors);
            self.sum = from_fn(|row| self.sum[row] * factors[row]);
            self.max = from_fn(|row| if outgrown[row] { peaks[row] } else { self.max[row] });
            self.may_have_delicate_rows =
                F::any(self.max.iter().fold(false, |any, &max| any | Self::is_large(max, units)));
            rises = from_fn(|row| (peaks[row] - self.max[row].max(f32::MIN)) * units.binary);
            offsets = shift::<F, ROWS, N>(scores, peaks, units);
        }
        Observed { offsets, weights: rises.map(|rise| math::exp2(rise - PEAK)) }
    }

    /// The second half.
    pub fn exponentiate<const N: usize, const WORDS: usize>(
        &mut self,
        scores: &[f32; N],
        block: &Observed<ROWS>,
        units: &Units,
    ) -> [u32; WORDS] {
        let (probs, sums) = exponentiate(scores, block.offsets, units, |_, pair| pair.map(math::exp2));
        self.sum = from_fn(|row| math::fma(sums[row], block.weights[row], self.sum[row]));
        probs
    }

    /// Ends the rows.
    pub fn finish(self, units: &Units) -> [RowStats; ROWS] {
        from_fn(|row| RowStats { max: self.max[row] * units.natural, sum: F::across_row(self.sum[row], |a, b| a + b) })
    }
}

/// For an output that the tensor cores sum, in full precision: it is rescaled whenever its row's peak moves, up or down.
#[cfg(arch = "sm100")]
pub struct MovingPeak<F> {
    /// The row's true maximum.
    max: f32,
    peak: f32,
    offset: f32,
    sum: f32,
    fragment: PhantomData<F>,
}

#[cfg(arch = "sm100")]
impl<F: RowFold<1>> MovingPeak<F> {
    /// A row that has seen nothing.
    pub const EMPTY: Self =
        Self { max: f32::NEG_INFINITY, peak: f32::NEG_INFINITY, offset: 0.0, sum: 0.0, fragment: PhantomData };
    /// The peak stays while a block's highest score is within this power of two below it.
    const SLACK: f32 = 4.0;
    /// It goes no further below the maximum than this, so that the output cannot overflow.
    const DEPTH: f32 = 48.0;

    /// The first half of a step. Gives the factor for the output so far.
    pub fn observe<const N: usize>(&mut self, scores: &mut [f32; N], units: &Units) -> f32 {
        let [highest] = highest::<F, 1, N>(scores).map(|own| F::across_row(own, f32::max));
        self.max = self.max.max(highest);
        let rise = (highest - self.peak) * units.binary;
        let moves = (rise > 0.0) | (rise < -Self::SLACK) & ((self.max - highest) * units.binary < Self::DEPTH);
        let factor = if moves { math::exp2(-rise) } else { 1.0 };
        self.peak = if moves { highest } else { self.peak };
        self.sum *= factor;
        [self.offset] = shift::<F, 1, N>(scores, [self.peak], units);
        factor
    }

    /// The second half, with so many `EIGHTHS` of the exponentials by [polynomial](super::polynomial).
    pub fn packed_probs<const EIGHTHS: usize, const N: usize, const WORDS: usize>(
        &mut self,
        scores: &[f32; N],
        units: &Units,
    ) -> [u32; WORDS] {
        let mut polynomials = super::polynomial::Polynomials::default();
        let (probs, [sum]) = exponentiate(scores, [self.offset], units, |pair, exponents| {
            if pair % 8 == 0 {
                polynomials.start_group();
            }
            if pair * EIGHTHS % 8 < EIGHTHS { polynomials.exp2_two(exponents) } else { exponents.map(math::exp2) }
        });
        self.sum += sum;
        probs
    }

    /// Ends the row under its true maximum, and gives the last factor for the output.
    pub fn finish(&self, units: &Units) -> (RowStats, f32) {
        let factor = math::exp2(math::fma(self.peak - self.max.max(f32::MIN), units.binary, -PEAK));
        (RowStats { max: self.max * units.natural, sum: self.sum * factor }, factor)
    }
}
