//! Faults that users of other attention kernels have met. The values were worked out on paper.
//!
//! [`addresses`](super::addresses), [`graphs`](super::graphs) and [`foreign`](super::foreign) have more of them.

use fmha::Operand::{Indices, K, Lse, Out, Q, V};
use fmha::{DType, Format, Keys, Mask, Pool, Selection};

use super::founding::merge_segments;
use crate::harness::{Case, Data, Image, Loaded, Outcome, Strides, Suite, Target};
use crate::harness::{ensure, noting, on_threads, repeat};

/// The head dimension wherever a fault names none.
pub const D: usize = 128;

/// What the probe gives for one row: each channel of `out`, and how many keys the row sees.
pub type Row = (f32, usize);

pub fn register(suite: &mut Suite) {
    suite.test("fully_masked_row", |target| {
        probe(target, Case::single(4, 2, D).mask(Mask::Causal), &[(0.0, 0), (0.0, 0), (1.0, 1), (1.5, 2)])
    });
    suite.test("no_keys", no_keys);
    suite.cases("no_queries", [&[][..], &[(0, 5); 2]].into_iter().flat_map(|lengths| every_source(lengths, D)));
    suite.test("barriers_with_skipped_tiles", barriers_with_skipped_tiles);
    suite.test("causal_alignment", causal_alignment);
    suite.test("window_off_by_one", |target| probe(target, Case::single(1, 10, D).mask(Mask::Window(4)), &[(8.5, 4)]));
    suite.test("tail_not_masked", |target| probe(target, Case::single(1, 100, D), &[(50.5, 100)]));
    for (dim, queries) in [(64, 1), (128, 1), (128, 130), (256, 1), (256, 130), (512, 1)] {
        suite.test(&format!("tails_d{dim}_{queries}_queries"), move |target| tails(target, dim, queries));
    }
    suite.test("garbage_in_unused_slots", garbage_in_unused_slots);
    for dim in [D, 512] {
        suite.test(&format!("index_out_of_range_d{dim}"), move |target| bad_indices(target, dim));
    }
    suite.test("grid_limit", grid_limit).gpu_only();
    suite.test("page_geometry", page_geometry);
    suite.test("finite_stand_in_for_minus_infinity", finite_stand_in);
    suite.test("lse_convention", |target| {
        holds(&merge_segments(target, &Case::single(1, 4, D).data(Data::Probe), &[3, 1])?, &[(2.5, 4)])
    });
    suite.test("workspace_state", workspace_state);
}

/// Checks the probe against `rows`, and then random data, since the probe is blind to `Q K^T`.
fn probe(target: &Target, case: Case, rows: &[Row]) -> Outcome {
    let probe = case.clone().data(Data::Probe);
    noting(holds(&target.check(&probe)?, rows), || format!("{probe:?}"))?;
    target.check(&case).map(drop)
}

/// Checks the leading rows of a result of the probe.
pub fn holds(result: &Image, rows: &[Row]) -> Outcome {
    let (out, lse) = (result.values(Out), result.values(Lse));
    let width = out.len() / lse.len();
    for (row, &(value, keys)) in rows.iter().enumerate() {
        // Half of a step of bf16, and a little for the division.
        let wrong = out[row * width..][..width].iter().find(|&&found| !near(found, value, value / 250.0));
        ensure!(wrong.is_none(), "row {row} of `out` holds {wrong:?}, not {value}");
        ensure!(near(lse[row], (keys as f32).ln(), 1e-3), "`lse` of row {row} is {}, not ln {keys}", lse[row]);
    }
    Ok(())
}

fn near(found: f32, right: f32, tolerance: f32) -> bool {
    found == right || (found - right).abs() <= tolerance
}

/// The probe's row over keys `0..keys`.
pub fn first(keys: usize) -> Row {
    (if keys == 0 { 0.0 } else { (keys + 1) as f32 / 2.0 }, keys)
}

fn every_source(lengths: &[(usize, usize)], dim: usize) -> [Case; 3] {
    [Case::dense(lengths, 1, dim), Case::ragged(lengths, 1, dim), Case::paged(lengths, 1, dim, 16)]
}

fn no_keys(target: &Target) -> Outcome {
    let mut cases = every_source(&[(1, 0); 2], D).to_vec();
    // The tensors themselves are empty, and not only the sequences.
    for (source, keys) in
        [(1, Keys::Ragged { total: 0, max_len: 0 }), (2, Keys::Paged { pages: 0, page_size: 16, max_pages: 0 })]
    {
        cases.push(cases[source].clone());
        cases.last_mut().expect("it was just pushed").problem.keys = keys;
    }
    let masked = cases.into_iter().flat_map(|case| [Mask::None, Mask::Causal].map(|mask| case.clone().mask(mask)));
    masked.into_iter().try_for_each(|case| probe(target, case, &[(0.0, 0); 2]))
}

fn barriers_with_skipped_tiles(target: &Target) -> Outcome {
    for lens in [&[1743, 1559][..], &[300, 0, 1, 129]] {
        let lengths: Vec<_> = lens.iter().map(|&len| (len, len)).collect();
        let case = Case::ragged(&lengths, 1, D).mask(Mask::Causal).data(Data::Probe);
        let image = case.image()?;
        let right = target.check_image(&case, &image)?;
        // Past 256 the probe's values are rounded, and only the reference knows their mean.
        holds(&right, &(1..=256).map(first).collect::<Vec<_>>())?;
        let launches = target.sized(1000, if lens[0] > 1000 { 0 } else { 3 });
        repeat(target, &case, &target.plan(&case)?, [&image, &right], launches)?;
    }
    Ok(())
}

fn causal_alignment(target: &Target) -> Outcome {
    const ROWS: &[Row] = &[(2.5, 4), (3.0, 5)];
    let [dense, ragged, paged] = every_source(&[(2, 5)], D).map(|case| case.mask(Mask::Causal));
    let (split, with_lens) = (paged.clone().with(|it| it.splits(2)), dense.clone().with(|it| it.kv_lens(true)));
    [dense.clone(), ragged, paged, split, with_lens].into_iter().try_for_each(|case| probe(target, case, ROWS))?;

    let case = dense.data(Data::Probe);
    let (plan, stream) = (target.plan(&case)?, target.device.stream()?);
    let loaded = Loaded::new(&plan, &case.image()?)?;
    // SAFETY: the stream and the tensors are the device's, and outlive the wait.
    target.finish(&case, &stream, || unsafe { plan.run_raw(stream.as_raw(), &loaded.raw_tensors()) })?;
    holds(&loaded.download()?, ROWS)
}

/// Lengths round each size that a block of keys may have, as the end of a tensor and as a length within one.
fn tails(target: &Target, dim: usize, queries: usize) -> Outcome {
    let edges: &[usize] =
        if queries == 1 { &[16, 32, 48, 64, 80, 96, 112, 128, 160, 176, 192, 255] } else { &[64, 80, 128] };
    let lens: Vec<_> = edges.iter().flat_map(|edge| edge - 1..=edge + 1).collect();
    for &len in &lens {
        holds(&target.check(&Case::single(queries, len, dim).data(Data::Probe))?, &vec![first(len); queries])?;
    }
    let lengths: Vec<_> = lens.iter().map(|&len| (queries, len)).collect();
    target.check(&Case::dense(&lengths, 1, dim)).map(drop)
}

fn garbage_in_unused_slots(target: &Target) -> Outcome {
    for unseen_infinite in [false, true] {
        let case = |len| Case { unseen_infinite, ..Case::paged(&[(1, len)], 1, D, 16) };
        probe(target, case(13), &[(7.0, 13)])?;
        probe(target, case(13).mask(Mask::Window(4)), &[(11.5, 4)])?;
        probe(target, case(200).mask(Mask::Window(21)), &[(190.0, 21)])?;
    }
    Ok(())
}

fn bad_indices(target: &Target, dim: usize) -> Outcome {
    let pool = Pool::new(Format::Plain, 1, 64, Selection::Listed { topk: 4, lens: false });
    let case = Case::gathered(&[(1, 0)], 1, dim, pool, None).data(Data::Probe);
    let mut image = case.image()?;
    image.fill(K, |index| if matches!(index[1], 3 | 5) { (index[1] + 1) as f32 } else { f32::NAN });
    image.set_ints(Indices, &[], &[3, 5, 64, 2_143_289_344]);
    holds(&target.check_image(&case, &image)?, &[(5.0, 2)])
}

fn grid_limit(target: &Target) -> Outcome {
    const LONG: usize = 65537;
    let lengths = vec![(1, 1); LONG];
    for case in [Case::dense(&lengths, 1, 64), Case::ragged(&lengths, 1, 64), Case::single(LONG, 1, 64)] {
        let mut image = case.image()?;
        image.fill(V, |index| (index[0] % 251) as f32);
        let out = target.check_image(&case, &image)?.values(Out);
        let value = |row: usize| (row % case.lengths.len() % 251) as f32;
        let wrong = (0..LONG * 64).find(|&element| out[element] != value(element / 64));
        ensure!(wrong.is_none(), "element {wrong:?} of `out` is not V's\n{case:?}");
    }
    Ok(())
}

fn page_geometry(target: &Target) -> Outcome {
    let dense = Case::dense(&[(3, 600)], 2, D);
    let expected = dense.expected(&dense.image()?)?;
    for (size, strides) in
        [1, 16, 64, 256].into_iter().flat_map(|size| [(size, Strides::Packed), (size, Strides::Padded)])
    {
        let paged = Case::paged(&dense.lengths, 2, D, size).strides(strides);
        target.check_plan(&paged, &target.plan(&paged)?, &paged.image()?, &expected)?;
    }
    Ok(())
}

fn finite_stand_in(target: &Target) -> Outcome {
    for dtype in [DType::Bf16, DType::F16] {
        let case = Case::single(1, 64, D).data(Data::Probe).dtype(dtype);
        let mut image = case.image()?;
        image.fill(Q, |_| 1.0);
        image.fill(K, |_| -2048.0);
        let result = target.check_image(&case, &image)?;
        let (out, lse) = (result.values(Out), result.values(Lse)[0]);
        ensure!(out == [32.5; D] && near(lse, -23166.32, 0.25), "`out` is {} and `lse` {lse}", out[0]);
    }
    Ok(())
}

fn workspace_state(target: &Target) -> Outcome {
    for splits in [None, Some(4)] {
        let case = Case::paged(&[(1, target.sized(8192, 1100))], 4, D, 64).kv_heads(1).with(|it| it.splits(splits));
        let plan = target.plan(&case)?;
        on_threads(2, |thread| {
            let (mut image, value) = (case.image()?, (thread + 1) as f32);
            image.fill(V, |_| value);
            let right = target.check_plan(&case, &plan, &image, &case.expected(&image)?)?;
            ensure!(right.values(Out).iter().all(|&found| found == value), "`out` is not {value} throughout");
            repeat(target, &case, &plan, [&image, &right], target.sized(1000, 3))
        })?;
    }
    Ok(())
}
