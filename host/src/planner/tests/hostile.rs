//! Lengths and workspaces that hold anything lead to no address outside the buffers, and to no endless loop.
//!
//! The tests are built with overflow checks. So arithmetic that such values can overflow must say that it wraps, as it
//! does on the GPU, and what comes of the wrapped value is then checked here.

use std::ops::ControlFlow;

use fastrand::Rng;
use fmha_params::attention::SparseArgs;
use fmha_params::ops::combine::is_sane;
use fmha_params::pipeline::{Call, Work};
use fmha_params::{MAX_KEYS, Span};

use super::case::{Case, Layer, for_seeds, pick, up_to};
use super::device::Device;
use super::launch::{Launch, launches};
use crate::{Keys, Operand, limits};

const LENGTHS: [Operand; 7] = [
    Operand::CuSeqlensQ,
    Operand::CuSeqlensK,
    Operand::KvLens,
    Operand::TopkLens,
    Operand::ExtraTopkLens,
    Operand::PageOffsets,
    Operand::LastPageLens,
];
/// A launch that may rightly take more steps is followed only this far.
const STEPS: u64 = 6_000;

fn nasty(rng: &mut Rng, old: u32) -> u32 {
    let (any, small, near) = (rng.u32(..), up_to(rng, 1 << 25), rng.u32(..3));
    pick(rng, &[near, any, small, old.wrapping_add(1), old.wrapping_sub(1), u32::MAX - near, (1 << 31) - near])
}

/// Overwrites a few of the words of `operand` from address `start` on, or many, or all.
fn garble(rng: &mut Rng, device: &Device, operand: Operand, start: u64) {
    let first = (start - Device::address(operand)) as usize / 4;
    let (words, rarity) = (&device.words(operand)[first..], up_to(rng, 16));
    // Offsets that go back and forth give every other sequence all the tokens.
    let alternates = rng.u8(..4) == 0 && operand != Operand::Workspace;
    for (index, word) in (0..).zip(words.iter().take(1 << 14)) {
        if alternates {
            word.set(Some(index % 2 * i32::MAX as u32));
        } else if rng.u32(..rarity) == 0 {
            word.set(Some(nasty(rng, word.get().unwrap_or(0))));
        }
    }
}

/// The rows that `work` reads and writes exist, and so do the keys that it loads.
fn check_work(case: &Case, launch: &Launch, work: &Work) {
    let (problem, schedule) = (&case.problem, launch.schedule());
    check_rows(case, launch, [work.q_outer, work.token, work.head], work.tokens, work.kv_head);
    let rows = work.tokens * schedule.tile_heads;
    assert!(work.tokens > 0 && rows <= schedule.workspace.tile_rows, "{work:?}");
    if !work.is_final() {
        launch.assert_has_rows(work.partial, rows);
    }
    if work.sum != Work::NO_SUM {
        launch.assert_has_rows(work.partial - schedule.workspace.tile_rows, rows);
    }
    if ![Work::NO_SUM, Work::OUTPUT].contains(&work.sum) {
        launch.assert_has_rows(work.sum, rows);
    }
    assert!((work.kv_outer as usize) < problem.queries.batch(), "{work:?}");
    if let (Some(entries), Keys::Paged { page_size, .. }) = (problem.page_indices, problem.keys) {
        assert!(work.key_offset as usize + (work.seen.end as usize).div_ceil(page_size) <= entries, "{work:?}");
        let room = problem.keys.capacity();
        return assert!(work.seen.end <= room && work.blocks.end <= room / launch.keys + 1, "{work:?}");
    }
    if launch.is_sparse {
        for index in [work.blocks.start, work.blocks.end - 1] {
            let block = SparseArgs::block(work, index, launch.keys);
            let room = problem.keys.pools().nth(block.is_extra.into()).map_or(0, |pool| pool.capacity());
            assert!(block.entries.is_empty() || block.entries.end <= room);
        }
    } else {
        let room = if let Keys::Ragged { total, .. } = problem.keys { total as u32 } else { problem.keys.capacity() };
        assert!(work.key_offset + work.seen.end <= room, "{work:?}");
        assert!(work.blocks.end <= room.min(MAX_KEYS) / launch.keys + 1, "{work:?}");
    }
}

fn check_rows(case: &Case, launch: &Launch, [outer, token, head]: [u32; 3], tokens: u32, kv_head: u32) {
    let [outers, all_tokens] = case.problem.queries.extents();
    assert!(outer < outers && token + tokens <= all_tokens, "{tokens} tokens from {outer}, {token}");
    assert!((head + launch.schedule().tile_heads) as usize <= case.problem.heads, "head {head}");
    assert!((kv_head as usize) < case.problem.kv_heads, "KV head {kv_head}");
}

fn check_combine(case: &Case, launch: &Launch, device: &Device) {
    launch.combine(device, |tile, warp| {
        if is_sane(&launch.call.args, tile) {
            check_rows(case, launch, tile.place, tile.tokens, tile.kv_head);
            let rows = tile.tokens * launch.schedule().tile_heads;
            let portion = launch.grid.portion(tile, rows, warp, warp % 32);
            let Span { start, end } = portion.turns;
            assert!(portion.lanes > 0 && (start == end || launch.grid.place(end - 1)[0] < rows), "{portion:?}");
            assert!(portion.partials.len() <= launch.schedule().workspace.partial_rows, "{portion:?}");
        }
    });
}

/// The steps of a launch in which every sequence has all the tokens and all the keys, and uses every record.
fn most_steps(launch: &Launch) -> u64 {
    let (schedule, batch) = (launch.schedule(), launch.call.batch());
    let tiles = u64::from(batch.size) * u64::from(batch.q_tokens.div_ceil(schedule.tile_tokens) * schedule.head_tiles);
    let blocks = batch.kv_tokens.min(MAX_KEYS) / launch.keys;
    let segments = blocks.checked_div(schedule.segment_blocks).map_or(1, |whole| whole + 2);
    let splits = u64::from(launch.pass.plan.fixed_splits.max(1));
    (tiles * splits + u64::from(schedule.workspace.records)) * u64::from(segments) + u64::from(launch.pass.ctas)
}

/// Runs `case` with garbled lengths or, at three moments, with a garbled workspace.
fn check<const N: u32>(rng: &mut Rng, case: &Case, garbles_workspace: bool) {
    let (launches, mut device) = launches(case);
    device.stale = Some(nasty(rng, 2));
    if !garbles_workspace {
        LENGTHS.into_iter().for_each(|operand| garble(rng, &device, operand, Device::address(operand)));
    }
    for launch in &launches {
        device.fuel.set(u64::MAX);
        launch.prepare::<N>(&mut device);
        let (moments, midway) = (if garbles_workspace { rng.u8(1..8) } else { 0 }, u64::from(up_to(rng, 500)));
        let mut garble_at = |moment: u8| {
            if moments & 1 << moment != 0 && launch.pass.workspace_bytes > 0 {
                garble(rng, &device, Operand::Workspace, launch.schedule().workspace.address);
            }
        };
        garble_at(0);
        // A garbled counter may hand every item to every CTA, from both queues, and once more after it changes.
        let (most, mut steps, mut own_steps) = (3 * most_steps(launch), 0, vec![0; launch.pass.ctas as usize]);
        if N > 1 && most > 600 {
            // Lanes take quadratic time to imitate, over a stretch of empty items.
            continue;
        }
        // Each CTA may look at every sequence and, if its counters never rise, at every item of both queues.
        let items = if garbles_workspace { 2 * u64::from(launch.schedule().run.end) } else { 0 };
        let looks = u64::from(launch.pass.ctas) * (u64::from(launch.call.sequences()) + items);
        let reads = 16 * u64::from(N).pow(4) * (most + looks);
        device.fuel.set(reads);
        launch.attend::<N>(&device, |cta, work| {
            check_work(case, launch, &work);
            (steps, own_steps[cta as usize]) = (steps + 1, own_steps[cta as usize] + 1);
            assert!(if garbles_workspace { own_steps[cta as usize] } else { steps } <= most, "the work does not end");
            if steps == midway {
                garble_at(1);
            }
            if steps < STEPS / u64::from(N * N) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        garble_at(2);
        device.fuel.set(u64::MAX);
        check_combine(case, launch, &device);
    }
}

fn check_seeds(garbles_workspace: bool) {
    for_seeds(600, |rng, show| {
        let (mut layer, has_lanes) = (Layer::with_options(rng), rng.u8(..12) == 0);
        if has_lanes {
            layer.problem.max_sms = Some(rng.usize(1..6));
        }
        let mut case = loop {
            let steps = if has_lanes { 60 } else { pick(rng, &[300, 5000]) };
            let case = Case::random(rng, layer, steps);
            if !has_lanes || case.sequences.len().max(case.problem.queries.tokens()) <= 100 {
                break case;
            }
        };
        let entries: usize = case.pages().map(|[count, _]| count as usize).sum();
        if (1..=limits::INDEX).contains(&entries) && rng.bool() {
            case.problem = case.problem.page_indices(entries).kv_lens(rng.bool());
        }
        show(&case);
        if has_lanes { check::<4>(rng, &case, garbles_workspace) } else { check::<1>(rng, &case, garbles_workspace) }
    });
}

#[test]
fn hostile_lengths_stay_within_the_buffers() {
    check_seeds(false);
}

#[test]
fn a_garbled_workspace_stays_within_the_buffers() {
    check_seeds(true);
}
