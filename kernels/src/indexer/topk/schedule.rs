//! The loaders add up what the tiles cost, and find where this CTA starts.

use fmha_params::Span;
use fmha_params::indexer::{IndexArgs, Splitting, Walk};

use crate::indexer::team::Team;
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{grid, warp};

/// This CTA's way through the tiles. Every CTA reads every length, which saves a launch that would plan for all.
pub fn start(args: &IndexArgs, mut team: Team) -> Walk {
    if args.splitting == Splitting::Never {
        return Walk::whole(grid::cta());
    }
    let (tiles, mut own, mut most) = (&args.tiles, 0, 0);
    let each = tiles.count.div_ceil(team.threads());
    let first = team.thread() * each;
    for number in first..tiles.count.min(first + each) {
        let cost = tiles.tile(number, ThisWarp::ON_TIME).cost();
        (own, most) = (own + cost, most.max(cost));
    }
    warp::sync();
    let (in_earlier_lanes, [costs, most]) =
        (team.in_earlier_lanes(own), team.gather([warp::sum(own), warp::max(most)]));
    let ([before, total], most) = (team.add_up(costs), warp::max(most));
    let share = args.splitting.share(tiles, args.ctas, args.lists.short, [total, most]);
    if share == 0 {
        return Walk::whole(grid::cta());
    }
    let (start, position) = (grid::cta() * share, before + in_earlier_lanes);
    // Both rise from thread to thread, so they come from the last one whose tiles do not start too late.
    let last = [first, position].map(|value| warp::max(if position <= start { value } else { 0 }));
    let [tile, position] = team.gather(last).map(warp::max);
    Walk::sharing(Span::new(start, start + share), tile, position)
}
