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
use crate::problem::{Problem, saturate};

/// The queries that the short sequences of a mixed batch are taken to have: a token and a few speculative ones.
const USUAL_DRAFT: u32 = 4;

/// What to copy ahead of the passes of `problem`, and the passes over what that leaves.
pub(crate) fn plan_with_copies(problem: &Problem, target: Target) -> Result<(Repacking, Vec<Pass>)> {
    let planned = |repacking: Repacking| Ok((repacking, plan(&repacking.applied_to(problem), target)?));
    let clocks = |(repacking, passes): &(Repacking, Vec<Pass>)| {
        repacking.clocks(problem, target) + passes.iter().map(|pass| pass.clocks).sum::<f64>()
    };
    let needed = planned(Repacking::of_queries(problem, target))?;
    let with_keys = Repacking::with_keys(problem, target).and_then(|repacking| planned(repacking).ok());
    Ok(with_keys.filter(|other| clocks(other) < clocks(&needed)).unwrap_or(needed))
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
