//! Each visible (query, head, key) is computed once, and each row of the output gets one result.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use fmha_params::Span;
use fmha_params::attention::{AttentionCall, SparseArgs};
use fmha_params::ops::combine::{CombineGrid, is_sane};
use fmha_params::pipeline::{Order, SplitTile, Work};

use super::case::{Case, Layer, Sequence, for_seeds};
use super::device::Device;
use super::launch::{Launch, launches};
use crate::{Arch, Keys};

/// What has been summed for one tile: one accumulator's work after another, in the order of their keys.
pub type Sum = Vec<Work>;

/// Runs `case` in warps of `N` lanes, checks it, and hands `visit` each result with the number of its sequence.
pub fn check<const N: u32>(case: &Case, mut visit: impl FnMut(&Launch, usize, &Sum)) {
    let (launches, mut device) = launches(case);
    let (starts, key_starts) = (case.query_offsets(), case.key_offsets());
    // For each token, a bit for each head that has its result.
    let mut written = vec![0u128; case.problem.queries.tokens()];
    for launch in &launches {
        for sum in results::<N>(launch, &mut device) {
            let (work, tile_heads) = (sum[0], launch.schedule().tile_heads);
            let first = work.q_outer * case.problem.queries.extents()[1] + work.token;
            let index = starts.partition_point(|start| *start <= first) - 1;
            assert!(first + work.tokens <= starts[index + 1], "{work:?} leaves its sequence");
            let keys = match case.problem.keys {
                Keys::Ragged { .. } => [index as u32, key_starts[index]],
                // Lists of slots need no sequence.
                keys @ Keys::Gathered { .. } if keys.pools().all(|pool| pool.selection.max_pages().is_none()) => {
                    [work.kv_outer, 0]
                }
                _ => [index as u32, 0],
            };
            assert_eq!([work.kv_outer, work.key_offset], keys, "{work:?} has another sequence's keys");
            let group = (case.problem.heads / case.problem.kv_heads) as u32;
            assert_eq!([work.head, work.head + tile_heads - 1].map(|head| head / group), [work.kv_head; 2]);

            let whole = joined(launch, &sum);
            let heads = u128::MAX >> (128 - tile_heads) << work.head;
            for token in 0..work.tokens {
                let visible = case.visible(case.sequences[index], first + token - starts[index]);
                assert_eq!(computed(launch, &whole, token), visible, "token {token} of {whole:?}");
                let row = &mut written[(first + token) as usize];
                assert_eq!(*row & heads, 0, "{work:?} has a second result");
                *row |= heads;
            }
            visit(launch, index, &sum);
        }
    }
    let (owned, all) = (starts[0]..starts[starts.len() - 1], u128::MAX >> (128 - case.problem.heads));
    for (token, heads) in (0..).zip(written) {
        assert_eq!(heads, if owned.contains(&token) { all } else { 0 }, "the heads of token {token} with a result");
    }
}

/// The one work that the parts of `sum` amount to, if they are of one tile and their blocks follow each other.
fn joined(launch: &Launch, sum: &Sum) -> Work {
    let tile = |work: &Work| Work { blocks: Span::default(), partial: 0, sum: 0, ..*work };
    for pair in sum.windows(2) {
        assert_eq!((tile(&pair[0]), pair[0].blocks.end), (tile(&pair[1]), pair[1].blocks.start));
    }
    let most = launch.schedule().segment_blocks;
    assert!(launch.is_sparse || most == 0 || sum.iter().all(|work| work.blocks.len() <= most), "a segment is too long");
    Work { blocks: Span::new(sum[0].blocks.start, sum[sum.len() - 1].blocks.end), ..sum[0] }
}

/// The keys of each pool that lie in the blocks of `work`, and that are not masked for its `token`.
pub fn computed(launch: &Launch, work: &Work, token: u32) -> [Span; 2] {
    let (keys, blocks, schedule) = (launch.keys, work.blocks, launch.schedule());
    let both = |a: Span, b: Span| {
        Some(Span::new(a.start.max(b.start), a.end.min(b.end))).filter(|it| !it.is_empty()).unwrap_or_default()
    };
    if !launch.is_sparse {
        let end = work.blocks_end_for(schedule.tokens_of_subtile(token / schedule.subtile_tokens), keys);
        let loaded = both(Span::new(blocks.start * keys, end * keys), work.seen);
        return [both(loaded, work.view.keys(token)), Span::default()];
    }
    let border = SparseArgs::first_blocks(work, keys);
    [Span::new(0, border), Span::new(border, u32::MAX)].map(|pool| match both(pool, blocks) {
        own if own.is_empty() => own,
        own => {
            let [first, last] = [own.start, own.end - 1].map(|block| SparseArgs::block(work, block, keys).entries);
            both(Span::new(first.start, last.end), launch.call.visible(work, own.start, keys, token))
        }
    })
}

/// The partials in the workspace that are yet to be read, by their first rows.
struct Partials<'a>(&'a Launch, BTreeMap<u32, Sum>);

impl Partials<'_> {
    fn store(&mut self, first: u32, sum: Sum) {
        let rows = |sum: &Sum| sum[0].tokens * self.0.schedule().tile_heads;
        self.0.assert_has_rows(first, rows(&sum));
        if let Some((other, held)) = self.1.range(..first + rows(&sum)).next_back() {
            assert!(other + rows(held) <= first, "{:?} overwrites {:?}", sum[0], held[0]);
        }
        self.1.insert(first, sum);
    }

    fn take(&mut self, first: u32) -> Sum {
        self.1.remove(&first).unwrap_or_else(|| panic!("no partial starts at row {first}"))
    }
}

/// What `launch` stores in the output: directly, at the end of a tile's segments, or from the combine kernel.
fn results<const N: u32>(launch: &Launch, device: &mut Device) -> Vec<Sum> {
    let (schedule, mut results, mut partials) = (launch.schedule(), Vec::new(), Partials(launch, BTreeMap::new()));
    let workspace = &schedule.workspace;
    let (mut owners, mut loads) = (BTreeMap::new(), vec![Vec::new(); launch.pass.ctas as usize]);
    launch.prepare::<N>(device);
    launch.attend::<N>(device, |cta, work| {
        assert!(work.tokens <= schedule.tile_tokens && work.tokens * schedule.tile_heads <= workspace.tile_rows);
        if !work.is_final() {
            assert_eq!(*owners.entry(work.partial).or_insert(cta), cta, "two CTAs use row {}", work.partial);
        }
        if schedule.shares_loads {
            loads[cta as usize].push((work.blocks, work.kv_outer, work.kv_head));
        }
        let (mut sum, mut place) = (vec![work], work.partial);
        if work.sum != Work::NO_SUM {
            partials.store(place, sum);
            sum = partials.take(place - workspace.tile_rows);
            sum.extend(partials.take(place));
            place = work.sum;
        }
        if place == Work::OUTPUT {
            results.push(sum)
        } else {
            partials.store(place, sum)
        }
        ControlFlow::Continue(())
    });
    assert!(loads.chunks_exact(2).all(|pair| pair[0] == pair[1]), "a pair of CTAs needs different keys");

    let mut tiles: BTreeMap<_, (SplitTile, Vec<Span>)> = BTreeMap::new();
    launch.combine(device, |record, warp| {
        let (tile, turns) = tiles.entry(record.place).or_insert_with(|| (SplitTile { index: 0, ..*record }, vec![]));
        assert_eq!(SplitTile { index: 0, ..*record }, *tile, "the records of a tile differ");
        let portion = launch.grid.portion(record, record.tokens * schedule.tile_heads, warp, 0);
        if turns.is_empty() {
            check_lanes(launch, record, warp);
        }
        if !portion.turns.is_empty() {
            // A last turn takes an element for each lane, even past the end.
            let end = portion.turns.start + portion.turns.len().next_multiple_of(portion.lanes);
            turns.push(Span::new(portion.turns.start, end));
        }
    });
    for (tile, mut turns) in tiles.into_values() {
        assert!(is_sane(&launch.call.args, &tile), "the combine kernel drops {tile:?}");
        let rows = tile.tokens * schedule.tile_heads;
        turns.sort_unstable_by_key(|turns| turns.start);
        let end = turns.iter().try_fold(0, |end, turns| (turns.start == end).then_some(turns.end));
        assert!(end.is_some_and(|end| launch.grid.place(end)[0] >= rows), "{tile:?} is combined in {turns:?}");
        assert!((0..tile.count).all(|index| tile.first_row(index) + rows <= workspace.partial_rows));

        let sum: Sum = (0..tile.count).flat_map(|index| partials.take(tile.first_row(index))).collect();
        let Work { q_outer, token, head, tokens, kv_head, .. } = sum[0];
        assert_eq!((tile.place, tile.tokens, tile.kv_head), ([q_outer, token, head], tokens, kv_head));
        results.push(sum);
    }
    assert!(partials.1.is_empty(), "{:?} is never combined", partials.1.first_key_value());
    check_elements(launch);
    results
}

/// The groups of a warp take each partial once and in order, and only the first stores.
fn check_lanes(launch: &Launch, record: &SplitTile, warp: u32) {
    let portion = |lane| launch.grid.portion(record, record.tokens * launch.schedule().tile_heads, warp, lane);
    let (first, mut taken) = (portion(0), [0; 32]);
    for (lane, own) in (0..32).map(|lane| (lane, portion(lane))) {
        assert_eq!((own.turns, own.lanes), (first.turns, first.lanes));
        assert_eq!((own.offset, own.stores), (lane % own.lanes, lane < own.lanes));
        assert!(own.partials.is_empty() || own.partials.start == taken[own.offset as usize]);
        taken[own.offset as usize] += own.partials.len();
    }
    assert!(taken[..first.lanes as usize].iter().all(|taken| *taken == record.count));
}

/// The elements of a row hold each of its channels once.
fn check_elements(launch: &Launch) {
    let (grid, dim) = (launch.grid, launch.call.args.v.dim);
    let fours = if grid.is_wide { CombineGrid::WIDE } else { CombineGrid::NARROW } / 4;
    let places = (0..).map(|element| grid.place(element)).take_while(|[row, _]| *row == 0);
    let columns = places.flat_map(|[_, first]| (0..fours).map(move |four| first + four * grid.stride()));
    let mut columns: Vec<_> = columns.filter(|column| *column < dim).collect();
    columns.sort_unstable();
    assert!(columns.into_iter().eq((0..dim).step_by(4)));
}

#[test]
fn each_visible_pair_is_covered_once() {
    let (mut families, mut paths) = (BTreeSet::new(), BTreeSet::new());
    for_seeds(700, |rng, show| {
        let layer = Layer::with_options(rng);
        let case = Case::random(rng, layer, 10_000);
        show(&case);
        check::<1>(&case, |launch, _, sum| {
            let schedule = launch.schedule();
            let segments = sum.iter().filter(|work| work.sum != Work::NO_SUM).count();
            families.insert(launch.pass.family.name());
            let ways = [("any", true), ("splits", sum.len() - segments > 1), ("segments", segments > 0)];
            let taken = ways.into_iter().filter(|(_, is_taken)| *is_taken);
            paths.extend(taken.map(|(way, _)| (schedule.order as u32, schedule.is_planned, way)));
        });
    });
    // The cases must keep reaching every path, whatever the planner comes to prefer.
    assert_eq!(families.len(), 10, "{families:?}");
    for (order, is_planned, ways) in [
        (Order::Static, false, &["splits"][..]),
        (Order::Static, true, &["splits"]),
        (Order::Dynamic, false, &["any"]),
        (Order::Dynamic, true, &["splits", "segments"]),
        (Order::StreamK, false, &["splits", "segments"]),
    ] {
        assert!(ways.iter().all(|way| paths.contains(&(order as u32, is_planned, way))), "{order:?} in {paths:?}");
    }
}

/// Only large unmasked prefills have pairs of CTAs, and random cases are seldom that.
#[test]
fn so_it_is_with_pairs_of_ctas() {
    for arch in [Arch::Sm90, Arch::Sm100] {
        let mut is_paired = false;
        for (shape, max_sms) in [([16, 16, 128], None), ([32, 8, 128], Some(7)), ([8, 8, 256], None)] {
            let mut layer = Layer::new(arch, shape, Keys::Dense { len: 0 });
            layer.problem.max_sms = max_sms;
            for keys in [4096, 300_000] {
                let case = layer.call(vec![Sequence { queries: 2040, keys }; 4], keys, false);
                check::<1>(&case, |launch, _, _| {
                    is_paired |= launch.schedule().order == Order::CtaPairs || launch.pass.family.shares_products();
                });
            }
        }
        assert!(is_paired, "{arch:?}");
    }
}

/// Nor are they often long enough for segments in the static order.
#[test]
fn so_it_is_with_segments_of_fixed_splits() {
    for splits in [1, 3] {
        let mut layer = Layer::new(Arch::Sm90, [8, 2, 128], Keys::Dense { len: 0 });
        layer.problem.splits = Some(splits);
        let case = layer.call(vec![Sequence { queries: 2, keys: 1 << 20 }; 3], 1 << 20, false);
        check::<1>(&case, |launch, _, sum| assert!(launch.schedule().order == Order::Static && sum.len() > splits));
    }
}

/// Equal tiles get shares of whole tiles, which must reach the last one whatever the remainder.
#[test]
fn an_even_batch_loses_no_tile() {
    for arch in [Arch::Sm80, Arch::Sm90, Arch::Sm100] {
        let mut layer = Layer::new(arch, [8, 1, 128], Layer::PAGED);
        layer.problem.max_sms = Some(24);
        for (batch, keys) in (1..100).flat_map(|batch| [(batch, 1), (batch, 200)]) {
            check::<1>(&layer.call(vec![Sequence { queries: 1, keys }; batch], 1 << 17, false), |_, _, _| ());
        }
    }
}

/// Lanes are slow to imitate, so most cases have few, and all have few CTAs.
#[test]
fn so_it_is_with_many_lanes() {
    let mut count = 0;
    for_seeds(64, |rng, show| {
        let mut layer = Layer::with_options(rng);
        layer.problem.max_sms = Some(rng.usize(1..12));
        count += 1;
        let is_whole_warp = count % 16 == 0;
        let case = loop {
            let case = Case::random(rng, layer, if is_whole_warp { 150 } else { 200 });
            if case.sequences.len() <= 100 && case.problem.queries.tokens() <= 300 {
                break case;
            }
        };
        show(&case);
        if is_whole_warp { check::<32>(&case, |_, _, _| ()) } else { check::<4>(&case, |_, _, _| ()) }
    });
}
