//! The bias of the segmented mask's window segment.

use fmha_params::math::score_mod::SinkBias;

use crate::math::fragment::Fragment;
use crate::math::per_head;
use crate::ptx::math;

/// Adds it to scores that start at `first_key`, and whose rows are of these query `heads`.
pub fn apply<F: Fragment<ROWS>, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    bias: SinkBias,
    first_key: u32,
    heads: [u32; ROWS],
) {
    let values = heads.map(|head| per_head::load(bias.values, head, 0.0));
    let unbiased = F::held_below(bias.first_key.saturating_sub(first_key));
    for i in 0..N {
        scores[i] = math::add_if(F::position(i) >= unbiased, scores[i], values[F::row(i)]);
    }
}
