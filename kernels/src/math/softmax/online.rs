//! The running state of a softmax, and its ordinary step.

use core::array::from_fn;
use core::marker::PhantomData;

use fmha_params::math::softmax::Units;

use super::range;
use crate::math::fragment::RowFold;
use crate::ptx::{math, warp};

/// Past this exponent, `max * binary` is rounded too coarsely to be subtracted inside the multiplication.
pub(super) const LARGE_EXPONENT: f32 = 1024.0;

/// The running state of a thread's `ROWS` rows.
pub struct Softmax<F, const ROWS: usize> {
    pub(super) max: [f32; ROWS],
    /// Added to each scaled score: `-max * binary`, or 0 while the maximum is large or there is none.
    pub(super) offset: [f32; ROWS],
    /// This thread's part of the sum of the probabilities.
    sum: [f32; ROWS],
    pub(super) has_large_row: bool,
    fragment: PhantomData<F>,
}

/// What the output so far must be multiplied by.
#[derive(Clone, Copy)]
pub struct Rescale<const ROWS: usize> {
    /// The same in all lanes. If it is false, every factor in the warp is 1.
    pub needed: bool,
    /// One for each of the thread's rows.
    pub factors: [f32; ROWS],
}

impl<const ROWS: usize> Rescale<ROWS> {
    /// Leaves the output as it is.
    pub const NONE: Self = Self { needed: false, factors: [1.0; ROWS] };
}

/// A finished row: `sum` is that of `exp(score - max)`. A row that saw nothing has minus infinity and 0.
#[derive(Clone, Copy)]
pub struct RowStats {
    /// In the units of a score.
    pub max: f32,
    /// Over the whole row.
    pub sum: f32,
}

impl RowStats {
    /// Those of a row that saw nothing.
    pub const EMPTY: Self = Self { max: f32::NEG_INFINITY, sum: 0.0 };
}

impl<F, const ROWS: usize> Default for Softmax<F, ROWS> {
    fn default() -> Self {
        let (max, zeros) = ([f32::NEG_INFINITY; ROWS], [0.0; ROWS]);
        Self { max, offset: zeros, sum: zeros, has_large_row: false, fragment: PhantomData }
    }
}

impl<F: RowFold<ROWS>, const ROWS: usize> Softmax<F, ROWS> {
    /// Replaces a block of scores by their probabilities.
    pub fn step<const N: usize>(&mut self, scores: &mut [f32; N], units: &Units) -> Rescale<ROWS> {
        let rescale = self.observe(scores, units);
        self.exponentiate(scores, units);
        rescale
    }

    /// The first half of a step: raises the maxima that `scores` leave too far behind.
    pub fn observe<const N: usize>(&mut self, scores: &mut [f32; N], units: &Units) -> Rescale<ROWS> {
        let highest = Self::fold_rows(scores, f32::max);
        let outgrown = (0..ROWS).fold(false, |any, row| any | (highest[row] - self.max[row] > units.rescale_threshold));
        let needed = F::any(outgrown | self.has_large_row);
        if !needed {
            return Rescale::NONE;
        }
        core::hint::cold_path();
        let factors = from_fn(|row| self.raise(row, F::across_row(highest[row], f32::max), scores, units));
        self.shift_large_rows(scores, units);
        Rescale { needed, factors }
    }

    /// The second half of a step: one multiply-add and one exponential for each score.
    pub fn exponentiate<const N: usize>(&mut self, scores: &mut [f32; N], units: &Units) {
        for i in 0..N / 2 {
            [scores[2 * i], scores[2 * i + 1]] = self.exp_pair(scores, i, units);
        }
        self.add(Self::fold_rows_by_twos(scores, math::add_two, |a, b| a + b));
    }

    /// Ends the rows, and starts afresh.
    pub fn finish(&mut self, units: &Units) -> [RowStats; ROWS] {
        let Self { max, sum, .. } = core::mem::take(self);
        from_fn(|row| RowStats {
            max: max[row] * units.natural,
            sum: range::unboosted(F::across_row(sum[row], |a, b| a + b), units),
        })
    }

    /// The probabilities of two neighbouring scores, under the maximum as it stands.
    fn exp_pair<const N: usize>(&self, scores: &[f32; N], pair: usize, units: &Units) -> [f32; 2] {
        let offset = self.offset[F::row(2 * pair)];
        math::fma_two([scores[2 * pair], scores[2 * pair + 1]], units.binary, offset).map(math::exp2)
    }

    pub(super) fn add(&mut self, sums: [f32; ROWS]) {
        self.sum = from_fn(|row| self.sum[row] + sums[row]);
    }

    /// Each row decides for itself, so its bits do not depend on the rows that share its warp.
    fn raise<const N: usize>(&mut self, row: usize, highest: f32, scores: &[f32; N], units: &Units) -> f32 {
        let outgrown = highest - self.max[row] > units.rescale_threshold;
        let max = range::new_max(highest, || Self::typical(row, scores), units);
        let factor = if outgrown { math::exp2((self.max[row] - max) * units.binary) } else { 1.0 };
        self.max[row] = if outgrown { max } else { self.max[row] };
        self.sum[row] *= factor;
        factor
    }

    /// The lowest among the maxima of a row's parts: each thread's registers, in up to four runs.
    fn typical<const N: usize>(row: usize, scores: &[f32; N]) -> f32 {
        let (held, mut maxima) = (N / ROWS, [f32::NEG_INFINITY; 4]);
        let runs = held.min(4);
        for i in 0..N {
            if F::row(i) == row {
                let run = F::position(i) as usize * runs / held;
                maxima[run] = maxima[run].max(scores[i]);
            }
        }
        F::across_row((1..runs).fold(maxima[0], |lowest, run| lowest.min(maxima[run])), f32::min)
    }

    /// Sets the offsets, and subtracts a large maximum from its scores before they are scaled.
    fn shift_large_rows<const N: usize>(&mut self, scores: &mut [f32; N], units: &Units) {
        let exponents = self.max.map(|max| max * units.binary);
        self.offset = exponents
            .map(|exponent| range::boosted(if exponent.abs() <= LARGE_EXPONENT { -exponent } else { 0.0 }, units));
        let large: [bool; ROWS] =
            from_fn(|row| (exponents[row].abs() > LARGE_EXPONENT) & (self.max[row] > f32::NEG_INFINITY));
        self.has_large_row = warp::any(large.iter().fold(false, |any, large| any | large));
        if self.has_large_row {
            for i in 0..N {
                scores[i] -= if large[F::row(i)] { self.max[F::row(i)] } else { 0.0 };
            }
        }
    }

    /// Folds each of the thread's rows, in at least four chains altogether, which hides the latency of `fold`.
    pub(super) fn fold_rows<const N: usize>(values: &[f32; N], fold: impl Fn(f32, f32) -> f32) -> [f32; ROWS] {
        Self::fold_rows_by_twos(values, |a, b| [fold(a[0], b[0]), fold(a[1], b[1])], &fold)
    }

    /// The same, where `fold_two` steps two chains at once.
    fn fold_rows_by_twos<const N: usize>(
        values: &[f32; N],
        fold_two: impl Fn([f32; 2], [f32; 2]) -> [f32; 2],
        fold: impl Fn(f32, f32) -> f32,
    ) -> [f32; ROWS] {
        const { assert!(ROWS <= 4) };
        let count = 4.max(2 * ROWS);
        let mut chains: [f32; 8] = from_fn(|i| values[i % count]);
        for i in count / 2..N / 2 {
            let chain = 2 * i % count;
            [chains[chain], chains[chain + 1]] =
                fold_two([chains[chain], chains[chain + 1]], [values[2 * i], values[2 * i + 1]]);
        }
        let width = count / ROWS;
        from_fn(|row| (1..width).fold(chains[row * width], |all, i| fold(all, chains[row * width + i])))
    }
}

#[cfg(arch = "sm100")]
impl<F: RowFold<1>> Softmax<F, 1> {
    /// Like [`Self::exponentiate`], with so many `EIGHTHS` of the exponentials by [polynomial](super::polynomial). Which
    /// those are depends on a key's place in its block alone. Each pair is summed and packed at once, to free a register.
    pub fn packed_probs<const EIGHTHS: usize, const N: usize, const HALF: usize>(
        &mut self,
        scores: &[f32; N],
        units: &Units,
    ) -> [u32; HALF] {
        let (mut sums, mut polynomials) = ([[0.0; 2]; 2], super::polynomial::Polynomials::default());
        let packed = from_fn(|i| {
            if i % 8 == 0 {
                polynomials.start_group();
            }
            let exponents = math::fma_two([scores[2 * i], scores[2 * i + 1]], units.binary, self.offset[0]);
            let is_polynomial = i * EIGHTHS % 8 < EIGHTHS;
            let pair = if is_polynomial { polynomials.exp2_two(exponents) } else { exponents.map(math::exp2) };
            sums[i % 2] = if i < 2 { pair } else { math::add_two(sums[i % 2], pair) };
            math::pack(pair[0], pair[1])
        });
        self.add([sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]]);
        packed
    }
}
