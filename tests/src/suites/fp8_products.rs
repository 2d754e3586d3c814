//! An e4m3 `q` over an e4m3 cache.

use fmha::Operand::{K, KScale, Q, QScale, V};
use fmha::{Arch, DType, Format, Mask, Problem, SinkBias};

use super::exact::any_batch_invariance;
use super::random;
use crate::harness::{Case, Data, Draw, Outcome, Strides, Suite, Target, compare_with_nan, ensure, for_random, noting};

pub fn register(suite: &mut Suite) {
    let mut cases = |name: &str, cases: &[Case]| {
        // On Hopper, `lse` takes the scores another way.
        let both = cases.iter().flat_map(|case| [false, true].map(|lse| Case { lse, ..case.clone() }));
        suite.cases(name, both.map(Case::fp8_products));
    };
    let lengths = [(100, 300), (1, 140), (0, 9), (40, 20)];
    for dim in [48, 64, 128, 256] {
        let sources =
            [Case::dense(&lengths, 4, dim), Case::ragged(&lengths, 4, dim), Case::paged(&lengths, 4, dim, 16)];
        cases(&format!("d{dim}"), &sources.map(|case| case.kv_heads(2).mask(Mask::Causal)));
    }
    let case = Case::dense(&[(200, 450)], 2, 128);
    let segmented = case.problem.mask(Mask::Segmented { n_comp: 130, swa_len: Some(150), causal: true });
    let options = [
        ("window", case.problem.mask(Mask::Window(70))),
        ("band", case.problem.mask(Mask::Band { left: 3, right: 140 })),
        ("segmented", segmented.sink_bias(SinkBias::PerHead)),
        ("softcap_and_sink", case.problem.softcap(5.0).sink(true)),
        ("splits", case.problem.splits(3)),
        ("k_as_v", case.problem.k_as_v(true)),
        ("transposed_v", case.problem.transposed_v(true)),
    ];
    for (name, problem) in options {
        cases(name, &[Case { problem, ..case.clone() }]);
    }
    let rising = Case::single(20, 700, 64).data(Data::Rising);
    cases("rising_scores", &[rising.clone(), rising.with(|problem| problem.unnormalised(true))]);
    cases("strides", &Strides::ALL.map(|strides| Case::dense(&[(9, 40); 2], 2, 64).strides(strides)));
    cases("decode", &[1, 4].map(|tokens| Case::paged(&[(tokens, 1500), (tokens, 90)], 16, 128, 64).kv_heads(1)));
    cases("small_pages", &[1, 150].map(|queries| Case::paged(&[(queries, 300)], 1, 128, 3)));
    cases(
        "mla",
        &[Case::single(70, 200, 192).with(|it| it.v_dim(128)), Case::single(3, 90, 576).with(|it| it.k_as_v(true))],
    );

    suite.test("uses_the_fp8_tensor_cores", uses_the_fp8_tensor_cores).needs(&[Arch::Sm90, Arch::Sm100]);
    suite.test("any_scales", any_scales);
    suite.test("nan", nan);
    suite.test("long_rows_of_one_sign", long_rows_of_one_sign);
    suite.test("a_dominant_key_hides_no_others", a_dominant_key_hides_no_others);
    suite.test("refusals", refusals);
    suite.test("random", |target| {
        let check = |target: &Target, case: &Case| target.check(case).map(drop);
        for_random(target, target.sized(500, 6), |draw| never_widened(draw, target), check)
    });
    suite.test("random_batch_invariance", |target| {
        for_random(target, target.sized(100, 2), |draw| never_widened(draw, target), any_batch_invariance)
    });
}

/// A random case without the options for which `q` is always widened. The suite `random` has those too.
fn never_widened(draw: &mut Draw, target: &Target) -> Case {
    loop {
        let case = random::attention(draw, target);
        let Problem { head_dim, transposed_v, key_ranges, bias, alibi_slopes, .. } = case.problem;
        let is_widened = head_dim > 256 || transposed_v || key_ranges || bias.is_some() || alibi_slopes.is_some();
        if head_dim.is_multiple_of(16) && !is_widened {
            return case.dtype(DType::Bf16).fp8_products();
        }
    }
}

fn uses_the_fp8_tensor_cores(target: &Target) -> Outcome {
    for dim in [64, 128, 256] {
        let has_them = |case: Case| -> Outcome<bool> {
            Ok(target.plan(&case)?.kernel_names().any(|name| name.contains("_dense_") && name.ends_with("_fp8")))
        };
        let case = Case::single(2048, 2048, dim);
        ensure!(has_them(case.clone().fp8_products())?, "an FP8 q of {dim} channels has no FP8 products");
        ensure!(!has_them(case.with(|problem| problem.format(Format::Fp8)))?, "a bf16 q has FP8 products");
    }
    Ok(())
}

/// Each head has another: ordinary, negative, 0, tiny, and two that give scores of 1e11 and -1e11.
fn any_scales(target: &Target) -> Outcome {
    const SCALES: [f32; 6] = [0.7, -1.0, 0.0, 1e-20, 1e11, -1e11];
    let case = Case::dense(&[(5, 300)], SCALES.len(), 64).fp8_products();
    let mut image = case.image()?;
    image.set(QScale, &[], &SCALES);
    image.fill(KScale, |_| 1.0);
    // Small whole numbers keep the dot products exact, so keys that tie do so in any precision.
    image.fill(Q, |index| (1 + index[1] % 2) as f32);
    for (key, head) in (0..300).flat_map(|key| (0..SCALES.len()).map(move |head| (key, head))) {
        image.set(K, &[0, key, head], &std::array::from_fn::<_, 64, _>(|channel| f32::from(channel <= key * 7 % 11)));
    }
    target.check_image(&case, &image).map(drop)
}

/// It reaches the results that depend on it, and no others.
fn nan(target: &Target) -> Outcome {
    let case = Case::dense(&[(4, 200)], 2, 64).fp8_products();
    for operand in [Q, K, V] {
        let mut image = case.image()?;
        image.set(operand, &[0, 2, 1, 5], &[f32::NAN]);
        let expected = case.expected(&image)?;
        ensure!(expected.out.iter().any(|value| value.is_nan()), "the NaN in {operand} reaches no result");
        let result = target.run(&case, &target.plan(&case)?, &image)?;
        noting(compare_with_nan(&result, &expected), || format!("in {operand}"))?;
    }
    Ok(())
}

/// One accumulator sums so many keys, for enough rows that no decode kernel takes them.
fn long(target: &Target, dim: usize) -> Case {
    let keys = target.sized(128 << 10, 4 << 10);
    Case::single(40, keys, dim).fp8_products().with(|problem| problem.splits(1))
}

/// Hopper's FP8 accumulators would stop growing after some thousands of these values.
fn long_rows_of_one_sign(target: &Target) -> Outcome {
    for &dim in target.sized(&[64, 128, 256][..], &[64]) {
        let case = Case { lse: false, ..long(target, dim) };
        let mut image = case.image()?;
        image.fill(V, |index| 1.0 + (index[1] % 4) as f32 / 8.0);
        target.check_image(&case, &image)?;
    }
    Ok(())
}

/// The others weigh e^-14 of it each, which e4m3 cannot hold beside it. Its value is 0, so they make up the output.
fn a_dominant_key_hides_no_others(target: &Target) -> Outcome {
    let case = long(target, 64).with(|problem| problem.scale(1.0));
    let mut image = case.image()?;
    [QScale, KScale, V].into_iter().for_each(|operand| image.fill(operand, |_| 1.0));
    image.fill(Q, |_| 1.0);
    image.fill(K, |_| 0.0);
    image.set(K, &[0, 0, 0], &[14.0]);
    image.set(V, &[0, 0, 0], &[0.0; 64]);
    target.check_image(&case, &image).map(drop)
}

fn refusals(target: &Target) -> Outcome {
    let good = Case::single(1, 1, 64).fp8_products();
    let bad: [(Problem, _); 2] =
        [(good.problem.format(Format::Plain), "FP8 cache"), (good.dtype(DType::F16).problem, "gives bf16")];
    for (problem, word) in bad {
        let refusal = problem.plan(&target.device).err().map(|error| error.to_string());
        ensure!(refusal.as_ref().is_some_and(|text| text.contains(word)), "{refusal:?} does not say {word:?}");
    }
    Ok(())
}
