//! ALiBi: `-slope * |position - key|`.

use core::array::from_fn;
use core::f32::consts::LOG2_E;
use core::marker::PhantomData;

use fmha_params::attention::{Args, AttentionCall};

use crate::math::coords::Coords;
use crate::math::fragment::Fragment;
use crate::math::softmax::Exponents;
use crate::ptx::{global, math};

/// Adds it to the scores.
pub fn apply<F: Fragment<ROWS>, C: AttentionCall, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    args: &Args,
    at: &Coords<F, ROWS>,
) {
    let [slopes, distances] = of_rows::<F, C, ROWS>(args, at);
    for i in 0..N {
        scores[i] = math::fma((distances[F::row(i)] - F::offset(i) as f32).abs(), -slopes[F::row(i)], scores[i]);
    }
}

/// Each row's slope, and how far before it the thread's first key lies. That is exact, as there are at most 2^24 keys.
fn of_rows<F: Fragment<ROWS>, C: AttentionCall, const ROWS: usize>(
    args: &Args,
    at: &Coords<F, ROWS>,
) -> [[f32; ROWS]; 2] {
    let slope = |head| args.score_mod.alibi.slopes.at(at.work.kv_outer, 0, head);
    // SAFETY: the plan has checked that there is a slope for every sequence and head.
    let slopes = at.heads().map(|head| unsafe { global::load_f32(slope(head)) });
    let first = args.mask.position(at.work.view).saturating_sub((at.first_key::<C>() + F::first_column()) as i32);
    [slopes, at.rows.map(|row| (first + row.token as i32) as f32)]
}

/// The same, folded into the exponents of a lazy step, for a block with no key after any row's position.
pub struct Folded<F, const ROWS: usize> {
    scale: f32,
    slopes: [f32; ROWS],
    distances: [f32; ROWS],
    fragment: PhantomData<F>,
}

impl<F: Fragment<ROWS>, const ROWS: usize> Folded<F, ROWS> {
    /// For the block `at`.
    pub fn new(args: &Args, at: &Coords<F, ROWS>) -> Self {
        let [slopes, distances] = of_rows::<F, Args, ROWS>(args, at);
        let (scale, slopes) = (args.score_mod.scale * LOG2_E, slopes.map(|slope| slope * LOG2_E));
        Self { scale, slopes, distances, fragment: PhantomData }
    }

    /// Moves so many `keys` back, and gives what it was.
    pub fn go_back(&mut self, keys: u32) -> Self {
        let earlier = Self { distances: self.distances.map(|distance| distance + keys as f32), ..*self };
        core::mem::replace(self, earlier)
    }
}

impl<F: Fragment<ROWS>, const ROWS: usize> Exponents for Folded<F, ROWS> {
    fn of_pair(&mut self, first: usize, products: [f32; 2], offset: f32) -> [f32; 2] {
        let slope = self.slopes[F::row(first)];
        let offset = math::fma(self.distances[F::row(first)], -slope, offset);
        from_fn(|i| math::fma(products[i], self.scale, math::fma(slope, F::offset(first + i) as f32, offset)))
    }
}
