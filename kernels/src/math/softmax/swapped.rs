//! The online softmax for scores in the layout [`Swapped`]: a row's keys are spread over four warps, and a thread has a
//! few of them in each of many rows. So the warps vote on each block, and meet only to raise a maximum.
//!
//! It stays a copy. With no registers for each row's offset it subtracts before it scales, which rounds otherwise.

use core::array::from_fn;
use core::marker::PhantomData;

use fmha_params::math::softmax::Units;

use super::online::RowStats;
use super::range;
use crate::math::fragment::Swapped;
use crate::ptx::cta::{self, NamedBarrier};
use crate::ptx::{math, shared, warp};

/// The warpgroup that shares the rows.
pub trait Team {
    /// Where it meets.
    const BARRIER: NamedBarrier<128>;
    /// The offset into shared memory of eight words for each row.
    const EXCHANGE: u32;
}

/// The state of a thread that holds `HELD` of the rows, which is a quarter.
pub struct Softmax<T, const HELD: usize> {
    /// Of the lane's own pair of rows. Finite even before a row's first key, so that a hidden score stays minus
    /// infinity when this is taken off.
    max: [f32; 2],
    /// This thread's part of the sum of the probabilities, in the rows that it holds.
    sum: [f32; HELD],
    team: PhantomData<T>,
}

impl<T, const HELD: usize> Default for Softmax<T, HELD> {
    fn default() -> Self {
        Self { max: [f32::MIN; 2], sum: [0.0; HELD], team: PhantomData }
    }
}

impl<T: Team, const HELD: usize> Softmax<T, HELD> {
    const MAXIMA: Exchange<HELD> = Exchange(T::EXCHANGE, T::BARRIER);
    const SUMS: Exchange<HELD> = Exchange(T::EXCHANGE + 64 * HELD as u32, T::BARRIER);

    /// Replaces a block of scores by their probabilities. If that raises a maximum, `rescale` gets the factors of the
    /// lane's own rows. In a tile's first block there is no need to vote, nor anything to rescale.
    pub fn step<const N: usize>(
        &mut self,
        scores: &mut [f32; N],
        units: &Units,
        is_first: bool,
        rescale: impl FnOnce([f32; 2]),
    ) {
        let mut max = Self::spread(self.max);
        let (strips, registers_of) = (N / (2 * HELD), Swapped::<HELD>::registers_of);
        let of_strip = |strip: usize| -> [f32; HELD] {
            from_fn(|held| registers_of(held).map(|i| scores[2 * HELD * strip + i])).map(|[a, b]| a.max(b))
        };
        let highest =
            (1..strips).map(of_strip).fold(of_strip(0), |all, next| from_fn(|held| all[held].max(next[held])));
        let outgrown = (0..HELD).fold(false, |any, held| any | (highest[held] - max[held] > units.rescale_threshold));
        // From the second vote the assembler learns that the warp stays together.
        if is_first || warp::any(T::BARRIER.any(outgrown)) {
            let factors = self.raise(highest, units);
            if !is_first {
                rescale(factors);
            }
            max = Self::spread(self.max);
        }
        for (strip, held) in (0..strips * HELD).map(|index| (index / HELD, index % HELD)) {
            for i in registers_of(held).map(|i| 2 * HELD * strip + i) {
                scores[i] = math::exp2(range::boosted((scores[i] - max[held]) * units.binary, units));
                self.sum[held] += scores[i];
            }
        }
    }

    /// Each row decides for itself, so its bits do not depend on the others.
    fn raise(&mut self, highest: [f32; HELD], units: &Units) -> [f32; 2] {
        Self::MAXIMA.share(highest, f32::max);
        let factors = from_fn(|i| {
            let (old, highest) = (self.max[i], Self::MAXIMA.total(own_rows::<HELD>()[i], f32::max));
            let max = range::new_max(highest, || Self::MAXIMA.total(own_rows::<HELD>()[i], f32::min), units);
            self.max[i] = if highest - old > units.rescale_threshold { max } else { old };
            math::exp2((old - self.max[i]) * units.binary)
        });
        let spread = Self::spread(factors);
        self.sum = from_fn(|held| self.sum[held] * spread[held]);
        factors
    }

    /// From the rows' owners to the threads that hold them.
    fn spread(own: [f32; 2]) -> [f32; HELD] {
        from_fn(|held| f32::from_bits(from_owner(own.map(f32::to_bits), held)))
    }

    /// Ends the rows.
    pub fn share_sums(&self) {
        Self::SUMS.share(self.sum, |a, b| a + b);
    }

    /// After that, the statistics of the first or the second of the lane's own rows.
    pub fn stats(&self, units: &Units, second: bool) -> RowStats {
        let sum = Self::SUMS.total(own_rows::<HELD>()[0] + u32::from(second), |a, b| a + b);
        let max = if second { self.max[1] } else { self.max[0] };
        RowStats {
            max: if sum == 0.0 { f32::NEG_INFINITY } else { max * units.natural },
            sum: range::unboosted(sum, units),
        }
    }
}

/// What is done once for a row is done by a lane that owns it. Every warp's lanes own all rows, in pairs.
pub fn own_rows<const HELD: usize>() -> [u32; 2] {
    [0, 1].map(|i| 2 * warp::lane() % (4 * HELD as u32) + i)
}

/// What the owner of a row that this thread holds has among its `values`.
pub fn from_owner(values: [u32; 2], held: usize) -> u32 {
    warp::from_quad(values[held % 2], held as u32 / 2)
}

/// A word for each row and warp.
#[derive(Clone, Copy)]
struct Exchange<const HELD: usize>(u32, NamedBarrier<128>);

impl<const HELD: usize> Exchange<HELD> {
    /// Folds each row's `values` over this warp, and waits until every warp has. At each step a lane gives half of its
    /// rows away, while it has several. Of the lanes that end with the same row, the first stores it.
    fn share(self, mut values: [f32; HELD], fold: impl Fn(f32, f32) -> f32) {
        let held_row = Swapped::<HELD>::held_row;
        let (mut count, mut row, mut is_first) = (HELD, held_row(0), true);
        for mask in [4, 8, 16] {
            let (is_upper, half) = (warp::lane() & mask != 0, count / 2);
            count = half.max(1);
            for i in 0..count {
                let [lower, upper] = [values[i], values[i + half]];
                let [kept, given] = if is_upper { [upper, lower] } else { [lower, upper] };
                values[i] = fold(kept, warp::exchange_f32(given, mask));
            }
            row += if is_upper { held_row(half) - held_row(0) } else { 0 };
            is_first &= half > 0 || !is_upper;
        }
        for i in 0..count {
            shared::store_if(
                is_first,
                self.address(row + i as u32) + 4 * (cta::thread() / 32 % 4),
                values[i].to_bits(),
            );
        }
        self.1.sync();
    }

    fn total(self, row: u32, fold: impl Fn(f32, f32) -> f32) -> f32 {
        let [a, b, c, d] = shared::load_words(self.address(row)).map(f32::from_bits);
        fold(fold(a, b), fold(c, d))
    }

    fn address(self, row: u32) -> u32 {
        shared::base() + self.0 + 16 * row
    }
}
