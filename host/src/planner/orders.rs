//! The ways in which one kernel's tiles can be split along their keys (split-KV) and dealt to CTAs.

use fmha_params::attention::sm90::sparse_decode::MOST_CTAS;
use fmha_params::ops::plan::{FEW_QUERIES, PlanArgs};
use fmha_params::pipeline::{Order, Run, Schedule, StreamK, Workspace};
use fmha_params::table::Family;
use fmha_params::{Divisor, Span};

use super::cost;
use super::pass::Pass;
use super::tiles::Tiles;
use crate::problem::{Keys, saturate};

/// The keys and values that tiles worked on together may take of L2. Queries and outputs pass through it too.
const SECTION_BYTES: u32 = 24 << 20;
/// The most room for the partials of even splits. Stream-K needs no such limit.
const PARTIAL_BYTES: u32 = 28 << 20;
/// The same where a sequence is split at every fixed boundary or at none.
const INVARIANT_PARTIAL_BYTES: u32 = 256 << 20;
/// See [`PlanArgs::decode_share`].
const DECODE_SHARE: f32 = 0.8;
/// No tile with at most so many blocks is worth the plan kernel's splitting.
const FEW_BLOCKS: u32 = 8;
/// The share of the SMs that clusters of more than two CTAs are sure to get, as none may span two groups of SMs.
const CLUSTER_FILL: f64 = 0.75;

/// `None` if the kernels could not count the tiles, or if the kernel needs pairs of CTAs and gets none.
pub(super) fn fastest(tiles: &Tiles) -> Option<Pass> {
    if tiles.slots == 0 || tiles.target.max_cluster < tiles.kernel.family.ctas_per_tile() {
        return None;
    }
    let (problem, fixed) = (tiles.problem, fixed_splits(tiles));
    // Planning pays where lengths differ, and fixed boundaries would need room for every tile's partials without it.
    let may_plan = !problem.keys.are_listed() && (tiles.keys_vary() || has_fixed_boundaries(tiles));
    let balanced = [stream_k(tiles), (tiles.queries_vary() || may_plan).then(|| planned(tiles, fixed)).flatten()];
    let mut passes: Vec<_> = match balanced {
        [Some(stream_k), _] => vec![stream_k],
        [None, planned] => planned.into_iter().collect(),
    };
    if tiles.queries_vary() {
        // The host may number the tiles all the same if few of them are empty, which spares the plan kernel.
        let is_nearly_full =
            4 * problem.queries.tokens() as u64 >= 3 * u64::from(tiles.sequences) * u64::from(tiles.queries);
        passes.extend((is_nearly_full && fixed.unwrap_or(1) == 1).then(|| regular(tiles, 1)).flatten());
    } else {
        passes.extend(regular(tiles, fixed.unwrap_or(1)));
        if fixed.is_none() && !problem.batch_invariant {
            passes.extend(even_splits(tiles).filter_map(|splits| regular(tiles, splits)));
            passes.extend((2..=tiles.blocks.min(MOST_CTAS)).filter_map(|ctas| in_clusters(tiles, ctas)));
        }
    }
    let priced = passes.into_iter().map(|pass| Pass { clocks: cost::of(tiles, &pass), ..pass });
    priced.min_by(|a, b| a.clocks.total_cmp(&b.clocks))
}

/// The splits of each tile, if they are not the planner's to choose.
///
/// The kernels for sparse KV cannot carry a tile from segment to segment, so each of their segments is a split.
fn fixed_splits(tiles: &Tiles) -> Option<u32> {
    // A dense tile's keys may start within a block, and so touch one more.
    let wanted = tiles.problem.splits.map(|splits| saturate(splits).min(tiles.blocks + u32::from(!tiles.is_sparse())));
    let segments = if tiles.is_sparse() { tiles.blocks.div_ceil(tiles.segment_blocks) } else { 1 };
    if segments > 1 { wanted.max(Some(segments)) } else { wanted }
}

fn has_fixed_boundaries(tiles: &Tiles) -> bool {
    let splits = tiles.problem.splits;
    match tiles.is_sparse() {
        true => splits.unwrap_or(1) < tiles.blocks.div_ceil(tiles.segment_blocks) as usize,
        false => {
            tiles.problem.batch_invariant
                && splits.is_none()
                && tiles.problem.keys.capacity() > tiles.segment_blocks * tiles.kernel.keys
        }
    }
}

/// The counts of splits that are worth pricing: small ones, and those that just fill some waves of CTAs.
///
/// Where lengths differ, only the count that fills one wave is. With fewer, a long sequence would leave SMs idle, and a
/// second wave would mostly be splits of short tiles.
fn even_splits(tiles: &Tiles) -> impl Iterator<Item = u32> {
    let (count, waves) = (saturate(tiles.most() as usize), if tiles.keys_vary() { 1 } else { 4 });
    let by_room = PARTIAL_BYTES / (Workspace::row_bytes(saturate(tiles.problem.v_dim)) * tiles.rows());
    let most = tiles.blocks.min((waves * tiles.slots).min(by_room) / count);
    let least = if tiles.keys_vary() { most.max(2) } else { 2 };
    let filling = (1..=waves).map(move |waves| waves * tiles.slots / count);
    let all = (2..8).chain((3..8).map(|power| 1 << power)).chain(filling).chain([most]);
    all.filter(move |splits| (least..=most).contains(splits))
        .map(|splits| tiles.blocks.div_ceil(tiles.blocks.div_ceil(splits)))
}

/// Every sequence has the same tiles, each in so many `splits`, and the host numbers them.
fn regular(tiles: &Tiles, splits: u32) -> Option<Pass> {
    let (family, mut schedule) = (tiles.kernel.family, tiles.schedule);
    let token_tiles = tiles.queries.div_ceil(schedule.tile_tokens);
    let count = (u64::from(tiles.sequences) * u64::from(token_tiles)).saturating_mul(schedule.head_tiles.into());
    let items = countable(count.saturating_mul(splits.into()))?;
    let sequences = Span::new(0, tiles.sequences);
    schedule.run = Run { end: items, sequences, token_tiles, splits, section: 1, ..Run::default() };

    let is_even = tiles.problem.is_uniform() && !tiles.keys_vary() && !tiles.queries_vary();
    // The static order would give the CTAs a sequence's one short tile unequally often. Where loads are the limit, it
    // suits L2 better all the same.
    let has_short_tiles = family.tiling().is_some_and(|tiling| tiling.trims_subtiles() && !family.shares_loads())
        && !tiles.queries.div_ceil(schedule.subtile_tokens).is_multiple_of(tiles.kernel.subtiles);
    let mut ctas = items.min(tiles.slots);
    if tiles.is_sparse() {
        // A token's head tiles run side by side, so that its rows come from DRAM once.
        schedule.run.section = schedule.head_tiles;
    } else if is_even && can_pair(tiles) && splits == 1 && token_tiles.is_multiple_of(2) {
        (schedule.order, schedule.shares_loads, ctas) = (Order::CtaPairs, true, ctas / 2 * 2);
    } else if (!is_even || has_short_tiles) && items > tiles.slots {
        schedule.order = Order::Dynamic;
        schedule.run.section = schedule.section(&schedule.run, cached_blocks(tiles) / tiles.blocks, tiles.slots);
    }
    let partial_rows = if splits > 1 { u64::from(items) * u64::from(tiles.rows()) } else { 0 };
    pass(tiles, schedule, ctas, [u64::from(items) - count, partial_rows])
}

fn can_pair(tiles: &Tiles) -> bool {
    tiles.kernel.family.shares_loads() && tiles.slots.min(tiles.target.max_cluster) > 1
}

/// Each tile has a cluster of `ctas` to itself, if the kernel can do that and all clusters fit on the GPU at once.
fn in_clusters(tiles: &Tiles, ctas: u32) -> Option<Pass> {
    let Family::Sm90SparseDecode(shape) = tiles.kernel.family else { return None };
    let room = f64::from(tiles.slots) * if ctas > 2 { CLUSTER_FILL } else { 1.0 };
    let fits =
        shape.can_share(ctas) && ctas <= tiles.target.max_cluster && tiles.most() as f64 * f64::from(ctas) <= room;
    fits.then(|| regular(tiles, 1))?.map(|whole| Pass { ctas: whole.ctas * ctas, cluster: ctas, ..whole })
}

/// For sequences of few queries. Shares of a long prefill would each read other keys, where whole tiles find theirs in L2.
fn stream_k(tiles: &Tiles) -> Option<Pass> {
    let (problem, mut schedule) = (tiles.problem, tiles.schedule);
    let is_free = problem.splits.is_none() && !problem.batch_invariant;
    if !(is_free && tiles.kernel.family.has_stream_k() && tiles.queries <= schedule.tile_tokens.max(FEW_QUERIES)) {
        return None;
    }
    // The most columns that leave few CTAs idle.
    let divisors =
        (1..=schedule.head_tiles.min(tiles.slots)).rev().filter(|count| schedule.head_tiles.is_multiple_of(*count));
    let columns = divisors.into_iter().find(|columns| 20 * (tiles.slots % columns) <= tiles.slots)?;
    let (shares, rounds) = (tiles.slots / columns, schedule.head_tiles / columns);
    let ctas = shares * columns;
    let block = cost::block(tiles, ctas, columns.min(schedule.group / schedule.tile_heads));
    // Both factors are measured. An MLA tile's start and end are not hidden, and short sparse shares pay even so.
    let [more, less] = match tiles.kernel.family {
        Family::Sm90MlaSparse(..) => [1.5, 0.5],
        Family::Sm90Mla(_) => [1.5, 1.0],
        _ => [1.0; 2],
    };
    let [tile_cost, least_cost, split_cost] = [
        more * tiles.kernel.tile_clocks,
        tiles.kernel.least_clocks(),
        less * (tiles.kernel.tile_clocks + cost::partials(tiles, ctas.into())),
    ]
    .map(|clocks| (clocks / block * f64::from(StreamK::BLOCK)).round() as u32);
    schedule.order = Order::StreamK;
    schedule.stream_k = StreamK { columns, rounds, shares, tile_cost, least_cost, split_cost };
    schedule.by.columns = Divisor::new(columns);
    if let Family::Sm90Mla(_) = tiles.kernel.family {
        // Its keys would push its large partials out of L2.
        let in_group = schedule.group / schedule.tile_heads;
        schedule.reads_keys_once = tiles.queries <= schedule.tile_tokens && columns.is_multiple_of(in_group);
        schedule.shares_loads = can_pair(tiles) && columns.is_multiple_of(2) && in_group.is_multiple_of(2);
    }

    // Ragged keys may be longer than their `max_len` promises.
    let blocks = match problem.keys {
        Keys::Ragged { total, .. } => saturate(total).min(fmha_params::MAX_KEYS).div_ceil(tiles.kernel.keys),
        _ => tiles.blocks,
    };
    let length =
        tiles.most() / u64::from(columns) * u64::from(least_cost.max(tile_cost + StreamK::BLOCK * (blocks + 1)));
    let most_in_share = u64::from(tiles.blocks).min(countable(length)? as u64 / u64::from(shares * StreamK::BLOCK));
    let is_exact = !tiles.is_sparse() || most_in_share <= tiles.segment_blocks.into();
    is_exact.then(|| pass(tiles, schedule, ctas, [ctas.into(), 2 * u64::from(ctas * tiles.rows())]))?
}

/// The plan kernel numbers the tiles, and splits them unless that is `fixed`.
fn planned(tiles: &Tiles, fixed: Option<u32>) -> Option<Pass> {
    let (problem, count, rows) = (tiles.problem, tiles.most(), u64::from(tiles.rows()));
    // The kernels for sparse KV have no throttle, and would take their tiles too early.
    let order = if tiles.is_sparse() { Order::Static } else { Order::Dynamic };
    let mut schedule = Schedule { order, is_planned: true, ..tiles.schedule };
    let most_rows = u64::from(PARTIAL_BYTES / Workspace::row_bytes(saturate(problem.v_dim)));
    let (splits, room) = match fixed {
        Some(1) => (1, [0; 2]),
        Some(splits) => {
            let all_rows = (count * rows).min(2 * (problem.queries.tokens() * problem.heads) as u64);
            (splits, [count * u64::from(splits - 1), all_rows * u64::from(splits)])
        }
        None if has_fixed_boundaries(tiles) => {
            let splits = tiles.blocks.div_ceil(tiles.segment_blocks) + 1;
            let most_rows = u64::from(INVARIANT_PARTIAL_BYTES / Workspace::row_bytes(saturate(problem.v_dim)));
            // The planner keeps a little in hand.
            (
                splits,
                [most_rows.min(2 * count * u64::from(splits)), most_rows.min(2 * count * u64::from(splits) * rows)],
            )
        }
        None if problem.batch_invariant || tiles.blocks <= FEW_BLOCKS || fills_gpu_unsplit(tiles) => (1, [0; 2]),
        None => (tiles.blocks, [6 * u64::from(tiles.slots), most_rows.min(6 * u64::from(tiles.slots) * rows)]),
    };
    let items = countable(if fixed.is_some() { count.saturating_mul(splits.into()) } else { count + room[0] })?;
    schedule.run.end = items;
    let (ctas, kernel) = (items.min(tiles.slots), tiles.kernel);
    let block = cost::block(tiles, ctas, tiles.queries.div_ceil(schedule.tile_tokens));
    let [tile_cost, split_cost] =
        [kernel.tile_clocks, cost::partials(tiles, ctas.into())].map(|clocks| (clocks / block) as f32);
    let (fixed_splits, cached_blocks) = (fixed.unwrap_or(0), cached_blocks(tiles));
    let plan = PlanArgs {
        keys: kernel.keys,
        ctas,
        fixed_splits,
        cached_blocks,
        tile_cost,
        split_cost,
        decode_share: DECODE_SHARE,
    };
    Some(Pass { plan, ..pass(tiles, schedule, ctas, room)? })
}

/// Whether sequences have as many keys as queries, and so many that no tile is longer than a CTA's share of them all.
fn fills_gpu_unsplit(tiles: &Tiles) -> bool {
    let is_self_attention =
        matches!(tiles.problem.keys, Keys::Ragged { total, .. } if total == tiles.problem.queries.tokens());
    let longest = u64::from(tiles.queries.div_ceil(tiles.schedule.tile_tokens)) * u64::from(tiles.schedule.head_tiles);
    is_self_attention && longest >= 2 * u64::from(tiles.slots)
}

/// The pass of `schedule`, with room for so many records and rows of partials.
fn pass(tiles: &Tiles, mut schedule: Schedule, ctas: u32, [records, partial_rows]: [u64; 2]) -> Option<Pass> {
    schedule.has_fixed_boundaries = has_fixed_boundaries(tiles) && schedule.order != Order::StreamK;
    let is_segmented = schedule.has_fixed_boundaries || tiles.blocks > tiles.segment_blocks;
    schedule.segment_blocks = if is_segmented { tiles.segment_blocks } else { 0 };
    let runs = if schedule.is_planned { tiles.sequences } else { 0 };
    let dim = saturate(tiles.problem.v_dim);
    schedule.workspace = Workspace::new(runs, countable(records)?, countable(partial_rows)?, tiles.rows(), dim);

    let carrying_ctas = if is_segmented && !tiles.is_sparse() { ctas } else { 0 };
    let needs_workspace = schedule.needs_plan_kernel() || schedule.may_split() || carrying_ctas > 0;
    let workspace_bytes = if needs_workspace { schedule.workspace.bytes(carrying_ctas) } else { 0 };
    Some(Pass {
        family: tiles.kernel.family,
        schedule,
        ctas,
        cluster: 1 + u32::from(schedule.shares_loads),
        plan: PlanArgs::default(),
        workspace_bytes,
        clocks: 0.0,
    })
}

/// The blocks of one KV head that L2 holds.
fn cached_blocks(tiles: &Tiles) -> u32 {
    SECTION_BYTES / tiles.block_bytes()
}

/// The kernels count in 31 bits.
fn countable(number: u64) -> Option<u32> {
    i32::try_from(number).ok().map(i32::cast_unsigned)
}
