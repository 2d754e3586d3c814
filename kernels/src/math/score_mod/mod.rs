//! Score modifiers. A new one is a file here, a line in [`apply`], and its arguments in
//! [`fmha_params::math::score_mod`]. No kernel's own files change.

mod sink_bias;
mod softcap;

use fmha_params::attention::AttentionCall;
use fmha_params::math::score_mod::ScoreMod;

use super::coords::Coords;
use super::fragment::Fragment;
use super::head_scale;

/// Turns dot products into scores.
pub fn apply<F: Fragment<ROWS>, C: AttentionCall, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    score_mod: &ScoreMod,
    at: impl Fn() -> Coords<F, ROWS>,
) {
    let key_scale = if C::HAS_POSITIONS { head_scale::load(score_mod, at().work.kv_head) } else { 1.0 };
    let scale = score_mod.scale * key_scale;
    if score_mod.softcap.is_active() {
        softcap::apply(scores, scale, score_mod.softcap);
    } else {
        *scores = scores.map(|product| product * scale);
    }
    if C::HAS_POSITIONS && score_mod.sink_bias.is_active() {
        let at = at();
        sink_bias::apply::<F, ROWS, N>(scores, score_mod.sink_bias, at.first_key::<C>(), at.heads());
    }
}
