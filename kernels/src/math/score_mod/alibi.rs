//! ALiBi: `-slope * |position - key|`.

use fmha_params::attention::{Args, AttentionCall};

use crate::math::coords::Coords;
use crate::math::fragment::Fragment;
use crate::ptx::{global, math};

/// Adds it to the scores. The distances are exact, as there are at most 2^24 keys.
pub fn apply<F: Fragment<ROWS>, C: AttentionCall, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    args: &Args,
    at: &Coords<F, ROWS>,
) {
    // SAFETY: the plan has checked that there is a slope for every sequence and head.
    let slopes =
        at.heads().map(|head| unsafe { global::load_f32(args.score_mod.alibi.slopes.at(at.work.kv_outer, 0, head)) });
    let first = args.mask.position(at.work.view).saturating_sub((at.first_key::<C>() + F::first_column()) as i32);
    let distances = at.rows.map(|row| (first + row.token as i32) as f32);
    for i in 0..N {
        scores[i] = math::fma((distances[F::row(i)] - F::offset(i) as f32).abs(), -slopes[F::row(i)], scores[i]);
    }
}
