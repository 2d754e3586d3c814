//! Steps that do not look for the maxima, once every row has one.
//!
//! Such a step exponentiates its scores at once. Only a sum of probabilities large enough to hide a score that has
//! outgrown its maximum makes it look, and start again. So it raises the maxima just where [`Softmax::step`] does.
//!
//! The caller keeps what [`Softmax::is_settled`] last said. As a field it would make Ampere's kernels spill.

use core::array::from_fn;

use fmha_params::math::softmax::Units;

use super::Softmax;
use crate::math::fragment::RowFold;
use crate::ptx::{math, pin};

/// A little under the probability of a score that passes its maximum by the rescale threshold.
const SUSPECT_SUM: f32 = 0.98 * (1 << Units::HEADROOM) as f32;

/// How a lazy step gets from a block's numbers to powers of two. A score modifier that is folded in here runs between the
/// exponentials, while they keep the special-function unit busy.
pub trait Exponents {
    /// Those of the two `scores` in the registers from `first` on, whose row has this `offset`.
    fn of_pair(&mut self, first: usize, scores: [f32; 2], offset: f32) -> [f32; 2];

    /// Whether any so far was wrong, so that the step must be taken in the ordinary way.
    fn have_failed(&self) -> bool {
        false
    }
}

/// Scores that need no modifier, or have had it.
impl Exponents for &Units {
    fn of_pair(&mut self, _: usize, scores: [f32; 2], offset: f32) -> [f32; 2] {
        math::fma_two(scores, self.binary, offset)
    }
}

impl<F: RowFold<ROWS>, const ROWS: usize> Softmax<F, ROWS> {
    /// Whether the next step may be lazy.
    pub fn is_settled(&self, units: &Units) -> bool {
        let has_empty_row = self.max.iter().fold(false, |any, max| any | (*max == f32::NEG_INFINITY));
        !F::any(has_empty_row | self.has_large_row | (units.rescale_threshold == 0.0))
    }

    /// The first few probabilities of a step whose probabilities stay in registers.
    pub fn start_lazily<const N: usize, const FEW: usize>(
        &self,
        scores: &[f32; N],
        exponents: &mut impl Exponents,
    ) -> [f32; FEW] {
        let mut probs = [0.0; FEW];
        for i in 0..FEW / 2 {
            [probs[2 * i], probs[2 * i + 1]] = self.lazy_pair(scores, i, exponents);
        }
        pin(&mut probs);
        probs
    }

    /// All its probabilities, packed, and summed in the order of [`Self::step`]. Also whether they are right:
    /// if not, that must be taken instead.
    pub fn finish_lazily<const N: usize, const FEW: usize, const PAIRS: usize>(
        &mut self,
        is_settled: bool,
        scores: &[f32; N],
        first: [f32; FEW],
        exponents: &mut impl Exponents,
    ) -> ([u32; PAIRS], bool) {
        let mut chains = [0.0; 4];
        let mut packed = from_fn(|i| {
            let pair =
                if 2 * i < FEW { [first[2 * i], first[2 * i + 1]] } else { self.lazy_pair(scores, i, exponents) };
            let chain = i % 2 * 2;
            [chains[chain], chains[chain + 1]] =
                if i < 2 { pair } else { math::add_two([chains[chain], chains[chain + 1]], pair) };
            if i % 4 == 3 {
                // Left for later, the additions would keep every probability in a register.
                pin(&mut chains);
            }
            math::pack(pair[0], pair[1])
        });
        pin(&mut packed);
        let sums = Self::fold_rows(&chains, |a, b| a + b);
        let are_right = !F::any(!is_settled | are_suspect(sums) | exponents.have_failed());
        if are_right {
            self.add(sums);
        }
        (packed, are_right)
    }

    fn lazy_pair<const N: usize>(&self, scores: &[f32; N], pair: usize, exponents: &mut impl Exponents) -> [f32; 2] {
        exponents
            .of_pair(2 * pair, [scores[2 * pair], scores[2 * pair + 1]], self.offset[F::row(2 * pair)])
            .map(math::exp2)
    }

    /// A whole step, lazy or not, that gives the probabilities to `write`, eight at a time and perhaps twice.
    /// Returns the factors for the output so far.
    pub fn step_lazily<const N: usize>(
        &mut self,
        is_settled: &mut bool,
        scores: &mut [f32; N],
        units: &Units,
        write: impl Fn(u32, [f32; 8]),
    ) -> [f32; ROWS] {
        let (mut factors, mut is_lazy) = ([1.0; ROWS], *is_settled);
        loop {
            if F::any(!is_lazy) {
                factors = self.observe(scores, units).factors;
                *is_settled = self.is_settled(units);
            }
            let mut sums = [0.0; ROWS];
            for group in 0..N / 8 {
                let probs =
                    from_fn(|i| math::exp2(math::fma(scores[8 * group + i], units.binary, self.offset[F::row(i)])));
                write(group as u32, probs);
                (0..8).for_each(|i| sums[F::row(i)] += probs[i]);
                // As in `finish_lazily`.
                pin(&mut sums);
            }
            if !F::any(is_lazy & are_suspect(sums)) {
                self.add(sums);
                return factors;
            }
            // A plain `false` would make the compiler copy the loop's body.
            is_lazy = F::any(false);
        }
    }
}

fn are_suspect<const ROWS: usize>(sums: [f32; ROWS]) -> bool {
    sums.iter().fold(false, |any, sum| any | (*sum > SUSPECT_SUM))
}
