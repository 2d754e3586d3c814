//! `chunk`, `key_ranges`, ALiBi and `bias`. As everywhere, the keys and values that no query sees hold NaN.

use fmha::{AlibiSlopes, DType, Format, Mask, Operand};

use super::random;
use crate::harness::{
    Case, Data, Hidden, Outcome, Ranges, Suite, Target, compare, compare_with_nan, ensure, for_random,
};

const WHOLE: [bool; 3] = [true; 3];
const BIAS_TYPES: [DType; 3] = [DType::Bf16, DType::F32, DType::Bool];

pub fn register(suite: &mut Suite) {
    let chunked = |case: Case, chunk: usize| case.with(|problem| problem.chunk(chunk));
    suite.cases("chunk", sources().map(|case| chunked(case, 100)));
    let more_queries = |chunk| chunked(Case::single(90, 50, 64), chunk);
    suite.cases("chunk_at_its_limits", [1, 7, 1 << 24, usize::MAX].map(more_queries));
    for (name, ranges) in [
        ("documents", Ranges::Documents(150)),
        ("padded_documents", Ranges::PaddedDocuments(60)),
        ("left_padding", Ranges::Trimmed),
        ("senseless_key_ranges", Ranges::Senseless),
    ] {
        suite.cases(name, sources().map(|case| case.key_ranges(ranges)));
    }
    suite.cases("alibi", sources().map(Case::alibi));
    let shared = Case::dense(&[(90, 50); 2], 5, 64).with(|problem| problem.alibi_slopes(AlibiSlopes::PerHead));
    suite.case("alibi_for_each_head_with_more_queries", shared);
    for dtype in BIAS_TYPES {
        suite.cases(&format!("bias_{dtype}"), sources().map(|case| case.bias(dtype, WHOLE, Hidden::Scattered)));
    }
    let broadcast = |one: usize| {
        Case::dense(&[(9, 75); 2], 4, 64).kv_heads(2).bias(
            DType::Bf16,
            [0, 1, 2].map(|at| at != one),
            Hidden::Scattered,
        )
    };
    suite.cases("bias_broadcast", [0, 1, 2].map(broadcast));
    suite.cases("bias_hides_nan_in_every_format", formats().map(|case| case.bias(DType::Bool, WHOLE, Hidden::Columns)));
    let both = |case: Case| case.key_ranges(Ranges::Senseless).bias(DType::Bf16, WHOLE, Hidden::Columns);
    suite.cases("senseless_key_ranges_read_no_bias", sources().map(both));
    let fp8 = Case::single(90, 200, 64).with(|problem| problem.format(Format::Fp8));
    suite.case("gaps_in_an_fp8_cache", fp8.key_ranges(Ranges::Scattered));
    suite.cases("all_together", sources().map(all_together));
    suite.cases("all_together_split", sources().map(|case| all_together(case).with(|problem| problem.splits(3))));
    suite.test("a_bias_at_the_end_of_f32_hides_nothing", lowest_bias);
    suite.test("a_visible_nan_stays", visible_nan);
    suite.test("long_tiles", long_tiles);
    // The keys after a tile's last query are loaded on the promise that later queries see them.
    let padded =
        |seed| Case { seed, ..Case::single(330, 330, 64).mask(Mask::Causal).key_ranges(Ranges::PaddedDocuments(130)) };
    suite.cases("padding_after_a_tile", [1, 2, 3].map(padded));
    suite.test("random", |target| {
        let draw = |draw: &mut _| {
            let case = random::attention(draw, target);
            let is_segmented = matches!(case.problem.mask, Mask::Segmented { .. });
            let case = if is_segmented { case.mask(Mask::Causal).with(|it| it.sink_bias(None)) } else { case };
            random::modifiers(draw, case)
        };
        for_random(target, target.sized(1000, 6), draw, |target, case| target.check(case).map(drop))
    });
}

/// A prefill, a ragged batch, and a decode that stream-K splits.
fn sources() -> [Case; 3] {
    [
        Case::dense(&[(140, 304)], 2, 64).kv_heads(1),
        Case::ragged(&[(70, 200), (0, 9), (1, 130), (3, 0)], 2, 64).mask(Mask::Causal),
        Case::paged(&[(2, 900), (2, 3), (2, 300)], 2, 64, 16).kv_heads(1).mask(Mask::Causal),
    ]
}

fn formats() -> [Case; 6] {
    let case = |dim| Case::dense(&[(3, 70)], 2, dim).kv_heads(1);
    [
        case(72).dtype(DType::F16).with(|problem| problem.unnormalised(true)),
        case(64).with(|problem| problem.transposed_v(true).sink(true)),
        case(64).with(|problem| problem.transposed_v(true).format(Format::Fp8)),
        case(576).with(|problem| problem.k_as_v(true).q_rope(true).k_rope(true)),
        Case::paged(&[(3, 70), (1, 9)], 2, 128, 3).with(|problem| problem.format(Format::Fp8)),
        case(64).with(|problem| problem.splits(2)),
    ]
}

fn all_together(case: Case) -> Case {
    let case = case.with(|problem| problem.chunk(250).softcap(3.0).sink(true));
    case.key_ranges(Ranges::Documents(200)).alibi().bias(DType::Bf16, WHOLE, Hidden::Scattered)
}

/// Models mask with the lowest finite value. A row that has it everywhere is the mean of the values.
fn lowest_bias(target: &Target) -> Outcome {
    let case = Case::single(4, 300, 64).bias(DType::F32, WHOLE, Hidden::Nothing);
    let mut image = case.image()?;
    for (query, keys) in [0..300, 0..200, 100..300].into_iter().enumerate() {
        image.set(Operand::Bias, &[0, 0, query, keys.start], &vec![f32::MIN; keys.len()]);
    }
    compare(&target.run(&case, &target.plan(&case)?, &image)?, &case.expected(&image)?)
}

/// It reaches just the rows that see its key.
fn visible_nan(target: &Target) -> Outcome {
    let case = Case::single(20, 70, 64).bias(DType::Bool, WHOLE, Hidden::Scattered);
    let mut image = case.image()?;
    image.set(Operand::V, &[0, 33], &[f32::NAN; 64]);
    let expected = case.expected(&image)?;
    let spoiled = expected.out.iter().filter(|value| value.is_nan()).count() / 64;
    ensure!((1..20).contains(&spoiled), "{spoiled} of 20 rows see the key");
    compare_with_nan(&target.run(&case, &target.plan(&case)?, &image)?, &expected)
}

/// Several tiles of several blocks for one CTA, where Hopper folds the modifier into a lazy softmax.
fn long_tiles(target: &Target) -> Outcome {
    for dim in [64, 128] {
        let case = || Case::dense(&[(128, 400)], 2, dim).kv_heads(1).with(|problem| problem.max_sms(1));
        target.check(&case().bias(DType::Bf16, WHOLE, Hidden::Scattered))?;
        target.check(&case().mask(Mask::Causal).bias(DType::Bool, WHOLE, Hidden::Scattered))?;
        // Under this cap some blocks have a score past the series' reach, and some have none.
        target.check(&case().with(|problem| problem.softcap(5.6)))?;
        target.check(&case().mask(Mask::Causal).alibi().data(Data::Rising))?;
        target.check(&case().key_ranges(Ranges::Trimmed).alibi())?;
    }
    Ok(())
}
