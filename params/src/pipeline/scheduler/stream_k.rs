//! Stream-K: every CTA gets an equal share of the cost, whatever the lengths on the device turn out to be.
//!
//! All tiles are laid end to end, each as its fixed cost followed by its blocks. A *position* is a distance from the
//! start. Every CTA measures the whole by itself, which is quicker than a kernel that would do so once.
//!
//! A share has at most two split tiles, its first and its last. So the partials need room for two tiles a CTA.

use super::state::{FINISHED, Found, State, Warp, split_tile};
use crate::pipeline::call::{Call, TokenTile};
use crate::pipeline::schedule::StreamK;
use crate::pipeline::work::Work;
use crate::pipeline::workspace::SplitTile;
use crate::{Span, divide};

/// Measures all sequences, chooses the length of a share, and comes near the start of this CTA's.
pub fn start<W: Warp>(state: &mut State, call: &impl Call, warp: W) {
    let StreamK { shares, split_cost, .. } = call.schedule().stream_k;
    let each = call.sequences().div_ceil(W::LANES);
    let (mut own, mut longest, mut index) = (0u32, 0, 0);
    while index < each {
        let [tile, all] = costs(call, state.keys, warp.lane() * each + index, warp);
        (own, longest, index) = (own.wrapping_add(all), longest.max(tile.min(all)), index + 1);
    }
    let (through, longest) = (warp.running_sum(own), warp.max(longest));
    // Only lengths that contradict each other can reach that limit.
    let total = warp.max(through).min(1 << 31);

    let even = divide(total + shares - 1, shares).0.max(split_cost).max(StreamK::BLOCK);
    // A slightly longer share may spare an even batch all its splits.
    let whole = (divide(even - 1, longest).0 + 1) * longest;
    let is_even = divide(total, longest).1 == 0;
    let share = if is_even & (whole != 0) & (whole <= even + split_cost) { whole } else { even };

    let at = &mut state.at;
    at.position = call.schedule().by.columns.divide(state.cta)[0].saturating_mul(share);
    (at.share, at.end) = (share, total.min(at.position.saturating_add(share)));
    let is_passed = through <= at.position;
    at.index = warp.sum(u32::from(is_passed)) * each;
    at.cursor = warp.max(if is_passed { through } else { 0 });
}

/// This CTA's part of the tile at its position.
pub fn find(state: &mut State, call: &impl Call, warp: impl Warp) -> Found {
    let (schedule, cta) = (call.schedule(), state.cta);
    let (StreamK { columns, rounds, tile_cost, split_cost, .. }, workspace) = (schedule.stream_k, &schedule.workspace);
    let [own_share, column] = schedule.by.columns.divide(cta);
    let is_first = state.at.position == own_share.saturating_mul(state.at.share);
    let cost = seek(state, call, warp);
    if cost == 0 {
        if is_first {
            warp.record(workspace, cta, SplitTile::default());
        }
        return (Work::default(), FINISHED);
    }
    let at = &state.at;
    let (tile, passed) = divide(at.position - at.cursor, cost);
    let (token_tile, round) = if tile == 0 { (0, 0) } else { divide(tile, rounds) };
    let tokens = TokenTile::all(call, at.index, warp).nth(schedule, token_tile);
    let mut work = call.work(&call.locate(tokens, warp), round * columns + column, state.keys, warp);
    call.narrow(&mut work, state.keys, warp);

    // A block belongs to the share that holds its position. Those near either end count as further in, so that no
    // split is too short to pay, and a short tile stays whole.
    let (start, blocks) = (at.position - passed, work.blocks);
    let (origin, span) = (start + tile_cost, StreamK::BLOCK * blocks.len().saturating_sub(1));
    let margin = (split_cost / 4).min(span) / 2;
    let [first, last] = [origin + margin, origin + span - margin];
    let block_at = |position: u32| match position {
        _ if position <= first => blocks.start,
        _ if position > last => blocks.end,
        _ => blocks.start + (position - origin).div_ceil(StreamK::BLOCK),
    };
    work.blocks = Span::new(block_at(at.position), block_at(at.end));

    // The first of a CTA's two places is for a tile that it goes on with, and the second for one that it starts.
    let place = |cta: u32, second: u32| (2 * cta + second) * workspace.tile_rows;
    let goes_on = (first < at.position) & (at.position <= last);
    if goes_on | (last >= at.end) {
        work.partial = place(cta, u32::from(!goes_on));
    }
    if is_first {
        let [first_share, last_share] = [first, last].map(|position| divide(position, at.share).0);
        let (first_cta, count) =
            (first_share * columns + column, if goes_on { last_share - first_share + 1 } else { 0 });
        let rows = [place(first_cta, 1), place(first_cta + columns, 0)];
        warp.record(
            workspace,
            cta,
            split_tile(&work, count, own_share.wrapping_sub(first_share + 1), rows, place(columns, 0)),
        );
    }
    (work, start + cost)
}

/// Moves to the sequence that holds this CTA's position, and gives the cost of each of its tiles: 0 if there is none.
fn seek<W: Warp>(state: &mut State, call: &impl Call, warp: W) -> u32 {
    let at = &mut state.at;
    while at.position < at.end && at.index < call.sequences() {
        let [tile, all] = costs(call, state.keys, at.index + warp.lane(), warp);
        let through = at.cursor.wrapping_add(warp.running_sum(all));
        let passed = warp.sum(u32::from(through <= at.position));
        at.cursor = warp.max(if through <= at.position { through } else { at.cursor });
        at.index += passed;
        if passed < W::LANES {
            return warp.max(if warp.lane() == passed { tile } else { 0 });
        }
    }
    0
}

/// The cost of each tile of a sequence, and that of all its tiles in one column.
fn costs(call: &impl Call, keys: u32, sequence: u32, warp: impl Warp) -> [u32; 2] {
    let (schedule, all) = (call.schedule(), TokenTile::all(call, sequence, warp));
    let StreamK { tile_cost, least_cost, rounds, .. } = schedule.stream_k;
    let tile = (tile_cost + StreamK::BLOCK * call.most_narrowed_blocks(&all, keys, warp)).max(least_cost);
    [tile, tile.wrapping_mul(all.count(schedule)).wrapping_mul(rounds)]
}
