//! Chooses the kernels and schedules of an attention call, from its sizes alone.
//!
//! Every [`kernel`] that can run the call cuts it into [`tiles`], which can be dealt to CTAs in several [`orders`]. The
//! one [`cost`] model prices them all, and the cheapest wins. Whatever depends on lengths that only the device knows is
//! left to the [tile scheduler](fmha_params::pipeline).

mod cost;
mod kernel;
mod orders;
mod pass;
mod repacking;
#[cfg(test)]
mod tests;
mod tiles;

pub(crate) use pass::Pass;
pub(crate) use repacking::Repacking;

use fmha_params::Span;
use fmha_params::attention::Source;
use fmha_params::ops::plan::FEW_QUERIES;
use fmha_params::table::{self, Family};

use self::kernel::Kernel;
use self::tiles::{Tiles, may_hold_decodes};
use crate::Result;
use crate::lowering::Target;
use crate::problem::{Keys, Problem, saturate};

/// The queries that the short sequences of a mixed batch are taken to have: a token and a few speculative ones.
const USUAL_DRAFT: u32 = 4;

/// What to copy ahead of the passes of `problem`, and the passes.
///
/// Only the first reads a copy of the keys. If that may not hold all of its sequences, the second takes those that are left.
pub(crate) fn plan_with_copies(problem: &Problem, target: Target) -> Result<(Repacking, Vec<Pass>)> {
    let needed = Repacking::of_queries(problem, target);
    let mut passes = plan(&needed.applied_to(problem), target)?;
    let Some((repacking, first)) = over_copied_keys(problem, target, needed, &passes) else {
        return Ok((needed, passes));
    };
    if repacking.holds_all(problem) {
        passes[0] = first;
    } else {
        passes.insert(0, first);
    }
    Ok((repacking, passes))
}

/// A pass over a copy of the keys, if that is faster than the first of the `passes` with only the `needed` copies.
fn over_copied_keys(
    problem: &Problem,
    target: Target,
    needed: Repacking,
    passes: &[Pass],
) -> Option<(Repacking, Pass)> {
    let repacking = needed.with_keys(problem, target, passes.len() == 1)?;
    let (query_lens, longest) = (passes[0].schedule.query_lens, problem.queries.max_len().max(1));
    let pass = |problem: &Problem, copies: Repacking| {
        fastest(&copies.applied_to(problem), target, query_lens, saturate(longest)).ok()
    };
    // At the capacity of a wide page table, further launches would look free.
    let mut usual = *problem;
    match &mut usual.keys {
        Keys::Paged { page_size, max_pages, .. } => {
            *max_pages = (*max_pages).min(usual_context(longest).div_ceil(*page_size))
        }
        Keys::Dense { len } if problem.kv_lens => *len = (*len).min(usual_context(longest)),
        _ => {}
    }
    let sequences = if passes.len() == 1 { problem.queries.batch() } else { problem.queries.tokens() / longest };
    let idle_pass = if repacking.holds_all(problem) { 0.0 } else { cost::IDLE_PASS_CLOCKS };
    let copying = repacking.clocks(&usual, sequences.max(1), target) + idle_pass;
    let pays = copying + pass(&usual, repacking)?.clocks < pass(&usual, needed)?.clocks;
    Some((repacking, pays.then(|| pass(problem, repacking))??))
}

/// The keys that a prefill of so many `queries` is taken to have, where there is room for more.
fn usual_context(queries: usize) -> usize {
    queries.saturating_mul(4).max(2048)
}

/// The passes of `problem`, in the order of their launches.
///
/// A ragged batch may mix prefill and decode, which want different tiles. They run side by side in one pass,
/// unless prefill's kernel converts its keys, and so is too slow for decode. Each then has a pass, and the device tells
/// them apart by their number of queries.
pub(crate) fn plan(problem: &Problem, target: Target) -> Result<Vec<Pass>> {
    let longest = saturate(problem.queries.max_len()).max(1);
    let all = fastest(problem, target, Span::ALL, longest)?;
    let is_free = problem.splits.is_none() && !problem.batch_invariant;
    let converts = !matches!(all.family, Family::Sm90Mla(_))
        && all.family.tiling().is_some_and(|tiling| tiling.source == Source::Converted);
    if !(is_free && converts && all.schedule.is_planned && longest > FEW_QUERIES && may_hold_decodes(problem)) {
        return Ok(vec![all]);
    }
    let mut short = fastest(problem, target, Span::ALL, USUAL_DRAFT)?;
    // More token tiles would read the keys again, which costs nothing where the products set the pace.
    let most = short.schedule.tile_tokens.max(if short.schedule.reads_keys_once { 0 } else { FEW_QUERIES });
    if most >= longest {
        return Ok(vec![all]);
    }
    short.schedule.query_lens = Span::new(0, most + 1);
    Ok(vec![fastest(problem, target, Span::new(most + 1, u32::MAX), longest)?, short])
}

/// The one pass of `problem` with a kernel that has been chosen already.
pub(crate) fn plan_with(problem: &Problem, family: Family, target: Target) -> Result<Pass> {
    let tiles = |kernel| Tiles::new(problem, kernel, target, Span::ALL, saturate(problem.queries.max_len()));
    let pass = Kernel::of(family, problem).and_then(|kernel| orders::fastest(&tiles(kernel)));
    pass.ok_or_else(|| target.unsupported("a pair of CTAs needs two SMs"))
}

/// The fastest pass over the sequences with `query_lens`, of which none should be longer than `longest`.
fn fastest(problem: &Problem, target: Target, query_lens: Span, longest: u32) -> Result<Pass> {
    let kernels = table::families(target.arch.into()).iter().filter_map(|&family| Kernel::of(family, problem));
    let kernels: Vec<_> = kernels.filter(|kernel| kernel.can_run(problem, target.arch, longest)).collect();
    let Some(narrowest) = kernels.iter().map(Kernel::width).min() else {
        return Err(target.unsupported(kernel::why_none(problem)));
    };
    let priced = kernels.into_iter().filter(|kernel| kernel.width() == narrowest).filter_map(|kernel| {
        let tiles = Tiles::new(problem, kernel, target, query_lens, longest);
        let pass = orders::fastest(&tiles)?;
        // No size of the batch may choose the kernel of a batch-invariant call.
        Some((if problem.batch_invariant { cost::of_long_prefill(&tiles) } else { pass.clocks }, pass))
    });
    let best = priced.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, pass)| pass);
    best.ok_or_else(|| target.unsupported("the call has more than 2^31 - 1 tiles, or rows in its splits"))
}
