//! Layers after the first follow the schedule that it left, with no plan kernel, and give the bits of plain calls.

use fmha::{Arch, Format, Mask, Plan};

use crate::harness::{Case, Loaded, Outcome, Suite, Target, ensure, noting, same_bits};

const LAYERS: u64 = 3;

pub fn register(suite: &mut Suite) {
    let paged = |lengths: &[_]| Case::paged(lengths, 4, 64, 16).kv_heads(2).mask(Mask::Causal);
    let mixed = paged(&[(1, 1500), (150, 150), (0, 9), (2, 40)]);
    let chunks = [(20, 300), (1, 200)];
    let pools = (Case::window(&chunks, Format::Fp8V4, 64, 128), Case::compressed(&chunks, Format::Fp8V4, 2, 128));
    let cases = [
        ("ragged_prefill", Case::ragged(&[(270, 270), (30, 30), (140, 140)], 6, 64).mask(Mask::Causal)),
        ("split_chunk", paged(&[(20, 2500), (150, 150)])),
        ("mixed_batch", mixed.clone().with(|problem| problem.clear_padding(true))),
        ("fixed_splits", mixed.clone().with(|problem| problem.splits(3))),
        ("batch_invariant", paged(&[(12, 2200), (1, 50)]).with(|problem| problem.batch_invariant(true))),
        ("sparse", Case::gathered(&chunks, 16, 512, pools.0, Some(pools.1))),
    ];
    for (name, case) in cases {
        suite.test(name, move |target| layers(target, &case, true));
    }
    suite.test("decode_has_nothing_to_skip", move |target| layers(target, &paged(&[(1, 900), (1, 3)]), false));

    // On four SMs so few rows repay a copy of the keys. Under so wide a table, it may not hold every sequence.
    let fp8 = mixed.clone().max_pages(1 << 14).with(|problem| problem.format(Format::Fp8).max_sms(4));
    let three_passes = suite.test("three_passes", move |target| {
        let plan = target.plan(&fp8)?;
        let is_attention = |name: &&str| !["_plan_", "_combine_", "_repack_"].iter().any(|part| name.contains(part));
        let passes = plan.kernel_names().filter(is_attention).count();
        ensure!(passes == 3, "{plan:?} has {passes} passes");
        layers(target, &fp8, true)
    });
    // The Ampere kernel reads FP8 alike for prefill and decode.
    three_passes.needs(&[Arch::Sm90, Arch::Sm100]);
    suite.test("misuse_stays_inside_the_tensors", move |target| misuse(target, &mixed));
}

fn is_plan_kernel(name: &str) -> bool {
    name.contains("plan")
}

/// The plans of the first layer and of the others.
fn plans(target: &Target, case: &Case) -> Outcome<[Plan; 2]> {
    Ok([target.plan(case)?, target.plan(&case.clone().with(|problem| problem.reuse_schedule(true)))?])
}

/// Each layer has its own queries, keys, values and pages.
fn layers(target: &Target, case: &Case, is_planned: bool) -> Outcome {
    let [first, later] = plans(target, case)?;
    ensure!(first.kernel_names().any(is_plan_kernel) == is_planned, "{first:?}");
    let is_the_rest = later.kernel_names().eq(first.kernel_names().filter(|name| !is_plan_kernel(name)));
    ensure!(is_the_rest && later.workspace_bytes() == first.workspace_bytes(), "{later:?} follows {first:?}");

    let (mut loaded, stream) = (Loaded::new(&first, &case.image()?)?, target.device.stream()?);
    for seed in 0..LAYERS {
        let layer = Case { seed, ..case.clone() };
        let (image, plan) = (layer.image()?, if seed == 0 { &first } else { &later });
        loaded.rewrite(&image)?;
        // With no wait in between, one launch may start under the one before.
        let runs = if seed + 1 == LAYERS { target.sized(50, 2) } else { 1 };
        target.finish(&layer, &stream, || (0..runs).try_for_each(|_| plan.run(&stream, loaded.tensors())))?;
        let plain = target.check_image(&layer, &image)?;
        noting(same_bits(&loaded.download()?, &plain), || format!("in layer {seed}\n{layer:?}\n{plan:?}"))?;
    }
    Ok(())
}

/// With no schedule, or that of other lengths, the results mean nothing. A plain call then puts things right.
fn misuse(target: &Target, case: &Case) -> Outcome {
    let ([first, later], stream) = (plans(target, case)?, target.device.stream()?);
    let other = Case { lengths: case.lengths.iter().rev().copied().collect(), ..case.clone() };
    let mut loaded = Loaded::new(&first, &case.image()?)?;
    let mut run = |plan: &Plan, case: &Case| {
        loaded.rewrite(&case.image()?)?;
        target.finish(case, &stream, || plan.run(&stream, loaded.tensors()))?;
        loaded.download()
    };
    for (plan, case) in [(&later, case), (&first, case), (&later, &other), (&first, &other)] {
        run(plan, case)?;
    }
    same_bits(&run(&later, &other)?, &target.check(&other)?)
}
