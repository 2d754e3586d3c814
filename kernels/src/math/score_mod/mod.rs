//! Score modifiers. A new one is a file here, a line in [`apply`], and its arguments in
//! [`fmha_params::math::score_mod`]. No kernel's own files change.

pub mod alibi;
pub mod bias;
mod sink_bias;
pub mod softcap;

use fmha_params::attention::{Args, AttentionCall, Source, Tiling};

use super::coords::Coords;
use super::fragment::Fragment;
use super::head_scale;

/// Whether this kernel is one of the few with long code for the modifiers. It runs only calls that have one.
pub const IS_SPECIALISED: bool =
    matches!(crate::VARIANT.family.tiling(), Some(Tiling { modifiers: true, source: Source::Direct, .. }));

const ONLY_SCALES: bool = crate::VARIANT.family.only_scales();
const ADDS_BIAS: bool = crate::VARIANT.family.adds_bias();

/// Turns dot products into scores.
///
/// A kernel may have its own way to the bias. Then `add_bias` multiplies the scores by a factor, adds it, and says so.
pub fn apply<F: Fragment<ROWS>, C: AttentionCall, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    args: &Args,
    at: impl Fn() -> Coords<F, ROWS>,
    add_bias: impl FnOnce(&mut [f32; N], f32) -> bool,
) {
    let score_mod = &args.score_mod;
    let key_scale = if C::HAS_POSITIONS { head_scale::load(args, at().work.kv_head) } else { 1.0 };
    let [has_alibi, has_bias] = [score_mod.alibi.is_active(), score_mod.bias.is_active()].map(|has| ADDS_BIAS && has);
    // A bias that comes alone applies the scale as it is added.
    let (scale, mut factor) = (score_mod.scale * key_scale, 1.0);
    if !ONLY_SCALES && score_mod.softcap.is_active() {
        softcap::apply(scores, scale, &score_mod.softcap);
    } else if has_bias & !has_alibi {
        factor = scale;
    } else {
        *scores = scores.map(|product| product * scale);
    }
    if C::HAS_POSITIONS && !ONLY_SCALES && score_mod.sink_bias.is_active() {
        let at = at();
        sink_bias::apply::<F, ROWS, N>(scores, score_mod.sink_bias, at.first_key::<C>(), at.heads());
    }
    if has_alibi {
        alibi::apply::<F, C, ROWS, N>(scores, args, &at());
    }
    if has_bias && !add_bias(scores, factor) {
        bias::apply::<F, C, ROWS, N>(scores, factor, &score_mod.bias, &at());
    }
}
