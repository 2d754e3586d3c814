//! The static and the dynamic persistent scheduler, which deal out whole items: tiles, or even splits of them.

use core::mem::offset_of;

use super::state::{FINISHED, Found, Progress, State, Warp, split_tile};
use crate::pipeline::call::{Call, TokenTile};
use crate::pipeline::schedule::{Order, Run, Schedule};
use crate::pipeline::work::Work;
use crate::pipeline::workspace::{Header, Queue};
use crate::{Span, divide};

/// The `position` of an item that is done.
const DONE: u32 = u32::MAX - 1;

/// In `share`: that the CTA takes items other than decode's, and that it has run out of the other kind.
const PREFILL: u32 = 1;
const SECOND_KIND: u32 = 2;

/// Chooses the kind of item that a CTA of a planned schedule starts with, and its first.
pub fn start(state: &mut State, call: &impl Call, warp: impl Warp) {
    // SAFETY: the workspace starts with a header.
    let Header { decode_items, decode_ctas, .. } = unsafe { warp.read_as(call.schedule().workspace.address) };
    if state.cta >= decode_ctas {
        state.at.index = decode_items.wrapping_add(state.cta - decode_ctas);
        state.at.share = PREFILL | if decode_items == 0 { SECOND_KIND } else { 0 };
    }
}

/// The item in hand.
pub fn find(state: &mut State, call: &impl Call, warp: impl Warp) -> Found {
    let (schedule, at) = (call.schedule(), &mut state.at);
    if at.position == DONE {
        at.index = match schedule.order {
            Order::Dynamic => take(state.ctas, at, schedule, warp),
            _ => at.index.wrapping_add(state.ctas),
        };
        at.position = 0;
    }
    let run = if schedule.is_planned { planned_run(state, call, warp) } else { schedule.run };
    if state.at.index >= run.end {
        let at = &mut state.at;
        let has_other_kind = schedule.is_planned & (schedule.order == Order::Dynamic) & (at.share < SECOND_KIND);
        (at.share, at.index, at.cursor) = (at.share ^ (PREFILL | SECOND_KIND), 0, 0);
        return (Work::default(), if has_other_kind { DONE } else { FINISHED });
    }
    let later_items = run.end - state.at.index - 1;
    let (later_tiles, later_splits) = if run.splits > 1 { divide(later_items, run.splits) } else { (later_items, 0) };
    let (token_tile, column) = place(schedule, &run, later_tiles);
    // Only a garbled workspace gives a larger one.
    let [sequence, head_tile] = schedule.by.columns.divide(column & i32::MAX as u32);

    let all = TokenTile::all(call, run.sequences.start.wrapping_add(sequence), warp);
    // A sequence may have more queries than the caller promised. Its items then take the further tiles in turn.
    let (token_tile, later) =
        (token_tile.wrapping_add(state.at.position), state.at.position.wrapping_add(run.token_tiles));
    let next_start = u64::from(token_tile.wrapping_add(run.token_tiles)) * u64::from(schedule.tile_tokens);
    let has_later = !schedule.is_planned & (next_start < all.tokens.len().into());
    let mut work = call.work(&call.locate(all.nth(schedule, token_tile), warp), head_tile, state.keys, warp);
    call.narrow(&mut work, state.keys, warp);
    if run.splits > 1 && schedule.may_split() {
        let (split, stride) = (run.splits - 1 - later_splits, schedule.tile_rows(all.queries.len()));
        let count = narrow(schedule, &mut work, run.splits, split);
        let first = run.first_row.wrapping_add(later_tiles.wrapping_mul(run.splits).wrapping_mul(stride));
        if count > 1 {
            work.partial = first.wrapping_add(split.wrapping_mul(stride)).min(schedule.workspace.partial_rows - stride);
        }
        if split > 0 {
            let tile = split_tile(
                &work,
                if split < count { count } else { 0 },
                split - 1,
                [first, first.wrapping_add(stride)],
                stride,
            );
            let index = later_tiles.wrapping_mul(run.splits - 1).wrapping_add(split - 1);
            warp.record(&schedule.workspace, run.first_record.wrapping_add(index), tile);
        }
    }
    (work, if has_later { later } else { DONE })
}

/// The next item from the CTA's queue.
fn take(ctas: u32, at: &Progress, schedule: &Schedule, warp: impl Warp) -> u32 {
    let (workspace, kind) = (&schedule.workspace, at.share & PREFILL);
    let mut queue = Queue { first: ctas, last_turn: schedule.run.end - 1 };
    if schedule.is_planned {
        let address = workspace.address + (offset_of!(Header, queues) + kind as usize * size_of::<Queue>()) as u64;
        // SAFETY: the workspace starts with a header.
        let [first, last_turn] = [0, 4].map(|word| unsafe { warp.read_as(address + word) });
        queue = Queue { first, last_turn };
    }
    // Even from a garbled workspace, items rise, and so come to an end.
    queue.first.wrapping_add(warp.take_turn(workspace, kind, queue.last_turn)).max(at.index + 1)
}

/// The run that the item in hand belongs to, or one with no items. A CTA's items of one kind only rise, so the search goes on from the last one's.
fn planned_run<W: Warp>(state: &mut State, call: &impl Call, warp: W) -> Run {
    let (workspace, at, last) = (&call.schedule().workspace, &mut state.at, call.sequences() - 1);
    // SAFETY: the workspace starts with a header.
    let header: Header = unsafe { warp.read_as(workspace.address) };
    let is_of_kind = (at.share & PREFILL != 0) | (at.index < header.decode_items);
    let runs = if is_of_kind { header.runs.min(last + 1) } else { 0 };
    loop {
        let own = at.cursor + warp.lane();
        // SAFETY: it has a run for each sequence.
        let end = unsafe { warp.read_as::<u32>(workspace.run_at(own.min(last))) };
        let passed = warp.sum(u32::from((own < runs) & (end <= at.index)));
        at.cursor += passed;
        if passed < W::LANES {
            // SAFETY: likewise.
            let run: Run = unsafe { warp.read_as(workspace.run_at(at.cursor.min(last))) };
            let end = if at.cursor < runs { run.end.min(call.schedule().run.end) } else { 0 };
            return Run { end, ..run };
        }
    }
}

/// The token tile and the (sequence, head tile) pair of the tile that has `later` ones after it in its run.
///
/// Within a section the head varies fastest and token tiles run from last to first, which under a causal mask is from
/// longest to shortest. Sections are counted from the end, so that only the first can be short.
fn place(schedule: &Schedule, run: &Run, later: u32) -> (u32, u32) {
    let columns = run.sequences.end.wrapping_sub(run.sequences.start).wrapping_mul(schedule.head_tiles);
    if run.token_tiles == 1 {
        return (0, columns.wrapping_sub(later + 1));
    }
    let (later_sections, later) = divide(later, run.section.wrapping_mul(run.token_tiles));
    let end = columns.wrapping_sub(later_sections.wrapping_mul(run.section));
    let (token_tile, later_columns) = divide(later, run.section.min(end));
    (token_tile, end.wrapping_sub(later_columns + 1))
}

/// Split-KV: narrows `work` to one of its `splits`, and returns how many have any blocks. That depends on the tile's own
/// keys alone, so it keeps a batch-invariant call invariant.
fn narrow(schedule: &Schedule, work: &mut Work, splits: u32, split: u32) -> u32 {
    let Span { start, end } = work.blocks;
    if start == end {
        return 0;
    }
    let (origin, size) = match schedule.has_fixed_boundaries {
        true => (start - divide(start, schedule.segment_blocks).1, schedule.segment_blocks),
        false => (start, divide(end - start - 1, splits).0 + 1),
    };
    let first = origin.saturating_add(split.saturating_mul(size));
    work.blocks = Span::new(first.max(start), end.min(first.saturating_add(size)));
    divide(end - origin - 1, size).0 + 1
}
