//! Scores at the edge of f32, and results that must agree to the bit.

use fmha::Operand::{self, AlibiSlopes, ExtraIndices, ExtraK, Indices, K, Lse, Out, Q, V};
use fmha::{Arch, DType, Format, Keys, Mask, Pool, Queries, Selection};

use super::random;
use crate::harness::{Case, Data, Draw, Image, Outcome, Strides, Suite, Target, ensure, for_random, noting, same_bits};

pub fn register(suite: &mut Suite) {
    for (name, case) in kinds() {
        let huge = [1.0, -1.0].map(|sign| {
            let scale = 96.0 / case.problem.head_dim as f32;
            case.clone().data(Data::Huge(sign)).with(|problem| problem.scale(scale))
        });
        let (mut huge, mut rising) =
            (Vec::from(huge), vec![case.clone(), case.clone().with(|it| it.unnormalised(true))]);
        // The FP8 formats go with bf16 alone.
        if !name.starts_with("fp8") {
            huge.push(huge[0].clone().dtype(DType::F16));
            rising.push(case.clone().dtype(DType::F16));
        }
        suite.cases(&format!("scores_of_1e11_{name}"), huge);
        suite.cases(&format!("rising_scores_{name}"), rising.into_iter().map(|case| case.data(Data::Rising)));
        suite.test(&format!("same_bits_twice_{name}"), move |target| same_bits_twice(target, &case));
    }
    suite.test("a_sink_that_dwarfs_the_scores", a_sink_that_dwarfs_the_scores);
    let huge = Case::dense(&[(3, 300)], 8, 128).data(Data::Huge(1.0)).with(|problem| problem.scale(0.75));
    let options = [
        huge.problem.sink(true),
        huge.problem.softcap(30.0),
        huge.problem.unnormalised(true),
        huge.problem.scale(-0.75),
    ];
    suite.cases("scores_of_1e11_with_options", options.map(|problem| Case { problem, ..huge.clone() }));

    for (dim, queries) in [(512, 1), (128, 1), (128, 3), (64, 70)] {
        let name = format!("batch_invariance_d{dim}_{queries}_queries");
        suite.test(&name, move |target| batch_invariance(target, dim, queries));
    }
    suite.test("lazy_steps_keep_the_bits", lazy_steps_keep_the_bits).needs(&[Arch::Sm90]);
    for (name, draw) in [("attention", random::attention as fn(&mut Draw, &Target) -> Case), ("sparse", list_free)] {
        suite.test(&format!("batch_invariance_random_{name}"), move |target| {
            let count = target.sized(300, if name == "sparse" { 4 } else { 16 });
            for_random(target, count, |stream| draw(stream, target), any_batch_invariance)
        });
    }
    for heads in [8, 64] {
        let name = format!("batch_invariance_sparse_{heads}_heads");
        suite.test(&name, move |target| sparse_invariance(target, heads));
    }
}

/// A case for each main loop, and for each way in which split-KV partials are combined.
pub fn kinds() -> [(&'static str, Case); 9] {
    let listed = |heads, format| Case::gathered(&[(3, 0)], heads, 512, Case::listed(format, 64, 400, false), None);
    [
        ("prefill", Case::single(140, 600, 128).mask(Mask::Causal)),
        ("prefill_d256", Case::single(70, 400, 256)),
        ("decode", Case::paged(&[(1, 1900), (1, 300)], 4, 64, 16).kv_heads(1)),
        ("splits", Case::single(5, 700, 128).with(|problem| problem.splits(3))),
        ("d512", Case::dense(&[(2, 500)], 20, 512).kv_heads(1).with(|problem| problem.k_as_v(true))),
        ("sparse_8_heads", listed(8, Format::Plain)),
        ("sparse_64_heads", listed(64, Format::Plain)),
        // Huge keys have scales on both sides of 256, where the kernels change their way of widening.
        ("fp8_8_heads", listed(8, Format::Fp8V4)),
        ("fp8_64_heads", listed(64, Format::Fp8V4)),
    ]
}

/// A simulator runs its warps in another order each time.
fn same_bits_twice(target: &Target, case: &Case) -> Outcome {
    let (image, first) = (case.image()?, target.check(case)?);
    for seed in 1..=target.sized(20, 1) {
        let again = target.varied(seed, target.device.sm_count())?;
        noting(same_bits(&first, &again.run(case, &again.plan(case)?, &image)?), || format!("{case:?}"))?;
    }
    Ok(())
}

/// One sequence of 640 keys, alone and at several places in a batch of 32 with other lengths.
fn batch_invariance(target: &Target, dim: usize, queries: usize) -> Outcome {
    let invariant = |lengths: &[_]| {
        let case = Case::dense(lengths, 2, dim).kv_heads(1).mask(Mask::Causal);
        case.with(|problem| problem.batch_invariant(true))
    };
    let alone = invariant(&[(queries, 640)]);
    let (own, places) = (alone.image()?, [0, 13, 31]);
    let mate = |n: usize| if n == 5 { 2100 } else { n * 37 % target.sized(1200, 90) };
    let batch =
        invariant(&(0..32).map(|n| (queries, if places.contains(&n) { 640 } else { mate(n) })).collect::<Vec<_>>());
    let mut image = batch.image()?;
    for place in places {
        [Q, K, V].into_iter().for_each(|operand| transplant(&mut image, place, &own, operand));
    }
    same_rows(&target.check_image(&alone, &own)?, &target.check_image(&batch, &image)?, &places)
}

/// At the end of a causal prefill, a row meets masked blocks that need no mask when it is decoded alone.
fn lazy_steps_keep_the_bits(target: &Target) -> Outcome {
    const QUERIES: usize = 60;
    for (dim, data) in [64, 128, 256].into_iter().flat_map(|dim| [(dim, Data::Normal), (dim, Data::Rising)]) {
        let invariant = |queries| {
            Case::single(queries, 660, dim).mask(Mask::Causal).data(data).with(|problem| problem.batch_invariant(true))
        };
        let (prefill, decode) = (invariant(QUERIES), invariant(1));
        let (all, mut last) = (prefill.image()?, decode.image()?);
        [K, V].into_iter().for_each(|operand| last.copy_rows(operand, &all, |_| {}));
        last.copy_rows(Q, &all, |index| index[1] = QUERIES - 1);
        let (all, last) = (target.check_image(&prefill, &all)?, target.check_image(&decode, &last)?);
        noting(same_rows(&last, &all, &[QUERIES - 1]), || format!("{decode:?}"))?;
    }
    Ok(())
}

fn sparse_invariance(target: &Target, heads: usize) -> Outcome {
    let pool = |topk| Case::listed(Format::Fp8V4, 64, topk, false);
    let invariant = |batch| {
        Case::gathered(&vec![(1, 0); batch], heads, 512, pool(128), Some(pool(512)))
            .with(|problem| problem.batch_invariant(true))
    };
    let (alone, batch) = (invariant(1), invariant(target.sized(150, 6)));
    let (mut own, mut image, places) = (alone.image()?, batch.image()?, [0, 3, 5]);
    [Q, K, ExtraK, Indices, ExtraIndices].into_iter().for_each(|operand| own.copy_rows(operand, &image, |_| {}));
    for place in places {
        [Q, Indices, ExtraIndices].into_iter().for_each(|operand| transplant(&mut image, place, &own, operand));
    }
    same_rows(&target.check_image(&alone, &own)?, &target.check_image(&batch, &image)?, &places)
}

/// Lists depend on the batch that they are made for, and so do positions.
fn list_free(draw: &mut Draw, target: &Target) -> Case {
    loop {
        let case = random::sparse(draw, target).with(|problem| problem.inverse_rope(None));
        let has_list = |pool: Pool| matches!(pool.selection, Selection::Listed { .. } | Selection::Logical { .. });
        if matches!(case.problem.keys, Keys::Gathered { pool, extra } if !has_list(pool) && !extra.is_some_and(has_list))
        {
            return case;
        }
    }
}

/// The last sequence with queries, in its batch and in a call of its own that has no capacity to spare.
pub fn any_batch_invariance(target: &Target, case: &Case) -> Outcome {
    let batch =
        Case { lse: true, ..case.clone() }.strides(Strides::Packed).with(|problem| problem.batch_invariant(true));
    let Some(place) = batch.lengths.iter().rposition(|lengths| lengths.0 > 0) else { return Ok(()) };
    let (lengths, mut problem) = (vec![batch.lengths[place]], batch.problem.clear_padding(false));
    problem.queries = Queries::Dense { batch: 1, len: lengths[0].0 };
    problem.keys = match problem.keys {
        Keys::Dense { .. } => Keys::Dense { len: lengths[0].1 },
        Keys::Ragged { .. } => Case::ragged(&lengths, 1, 64).problem.keys,
        Keys::Paged { page_size, .. } => Case::paged(&lengths, 1, 64, page_size).problem.keys,
        sparse => sparse,
    };
    let mut alone = Case { problem, lengths, first_sequence: place, ..batch.clone() };
    if problem.page_indices.is_some() {
        alone = alone.page_lists(problem.kv_lens);
    }
    let [alone, batch] = [alone, batch].map(|case| match (case.problem.bias, case.hidden) {
        (Some(bias), hidden) => case.bias(bias.dtype, [true, bias.heads > 1, true], hidden),
        (None, _) => case,
    });
    let (mut image, all) = (alone.image()?, target.check(&batch)?);
    if image.has(AlibiSlopes) {
        let (slopes, bytes) = (all.bits(AlibiSlopes), 4 * problem.heads);
        let row = image.rows(AlibiSlopes).next().unwrap_or_default();
        image.bytes_mut(AlibiSlopes, &row)[..bytes].copy_from_slice(&slopes[place * bytes % slopes.len()..][..bytes]);
    }
    let own = target.check_image(&alone, &image)?;
    let before: usize = batch.lengths[..place].iter().map(|lengths| lengths.0).sum();
    for operand in [Out, Lse] {
        let (own, all) = (own.bits(operand), all.bits(operand));
        let found = &all[before * own.len() / alone.lengths[0].0..][..own.len()];
        ensure!(found == own, "`{operand}` of sequence {place} has other bits than alone\n{batch:?}");
    }
    Ok(())
}

/// Copies the one sequence of `own` to `place` in a batch.
fn transplant(batch: &mut Image, place: usize, own: &Image, operand: Operand) {
    let bits = own.bits(operand);
    batch.bytes_mut(operand, &[place])[..bits.len()].copy_from_slice(&bits);
}

fn same_rows(alone: &Image, batch: &Image, places: &[usize]) -> Outcome {
    for operand in [Out, Lse] {
        let (own, all) = (alone.bits(operand), batch.bits(operand));
        let differs = places.iter().find(|&&place| all[place * own.len()..][..own.len()] != own);
        ensure!(differs.is_none(), "`{operand}` has other bits at place {differs:?} of a batch than alone");
    }
    Ok(())
}

/// From a sink of 88 on, one over the denominator is subnormal, while the output is not.
fn a_sink_that_dwarfs_the_scores(target: &Target) -> Outcome {
    const SINKS: [f32; 6] = [59.0, 61.0, 88.0, 92.0, 300.0, f32::INFINITY];
    for splits in [1, 2] {
        let case = Case::dense(&[(1, 300)], SINKS.len(), 64).data(Data::Probe);
        let case = case.with(|problem| problem.sink(true).splits(splits));
        let mut image = case.image()?;
        image.set(Operand::Sink, &[], &SINKS);
        target.check_image(&case, &image)?;
    }
    Ok(())
}
