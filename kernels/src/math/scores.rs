//! From a block of dot products to the scores that the softmax takes. Every kernel makes this one call.

use fmha_params::Span;
use fmha_params::attention::{Args, AttentionCall};
use fmha_params::pipeline::Work;

use super::coords::Coords;
use super::fragment::Fragment;
use super::{head_scale, mask, score_mod};
use crate::ptx::global::Global;
use crate::ptx::{keep_rolled, warp};

/// Applies the call's score modifiers and, if the block `needs_mask`, its mask.
///
/// `at` is a closure, so that the usual block, which needs neither, spends no register on it.
pub fn prepare<F: Fragment<ROWS>, C: AttentionCall, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    call: &C,
    needs_mask: bool,
    at: impl Fn() -> Coords<F, ROWS>,
) {
    prepare_with(scores, call, needs_mask, at, |_, _| false);
}

/// The same for a kernel with its own way to `add_bias`: see [`score_mod::apply`].
pub fn prepare_with<F: Fragment<ROWS>, C: AttentionCall, const ROWS: usize, const N: usize>(
    scores: &mut [f32; N],
    call: &C,
    needs_mask: bool,
    at: impl Fn() -> Coords<F, ROWS>,
    add_bias: impl FnOnce(&mut [f32; N], f32) -> bool,
) {
    if score_mod::IS_SPECIALISED {
        score_mod::apply::<F, C, ROWS, N>(scores, call.args(), &at, add_bias);
    } else if !head_scale::IS_ONLY_MODIFIER && call.args().units.has_score_mod {
        core::hint::cold_path();
        score_mod::apply::<F, C, ROWS, N>(scores, call.args(), &at, add_bias);
    }
    if needs_mask {
        let at = at();
        let mut visible = at.rows.map(|row| call.visible(&at.work, at.block, at.keys, row.token));
        if C::HAS_POSITIONS && call.args().ranges.is_active() {
            core::hint::cold_path();
            visible = at.rows.map(|row| call.args().keys_of(&at.work, row.token, Global));
        }
        mask::apply::<F, ROWS, N>(scores, at.first_key::<C>(), visible);
    }
}

/// The blocks of `keys` that need no mask for some `tokens` of `work`. The whole warp asks.
pub fn unmasked_blocks(args: &Args, work: &Work, tokens: Span, keys: u32) -> Span {
    work.view.unmasked_blocks(tokens, common_keys(args, work, tokens), keys)
}

/// The keys that `chunk` and `key_ranges` hide from none of those `tokens`. Likewise.
pub fn common_keys(args: &Args, work: &Work, tokens: Span) -> Span {
    let Span { mut start, mut end } = Span::ALL;
    if args.ranges.is_active() {
        core::hint::cold_path();
        let mut first = tokens.start;
        loop {
            keep_rolled();
            let own = args.keys_of(work, (first + warp::lane_afresh()).min(tokens.end - 1), Global);
            (start, end, first) = (start.max(own.start), end.min(own.end), first + 32);
            if !warp::any(first < tokens.end) {
                break;
            }
        }
        (start, end) = (warp::max(start), !warp::max(!end));
    }
    Span { start, end }
}
