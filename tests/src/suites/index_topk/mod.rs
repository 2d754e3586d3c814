//! The indexer's scores and top-k.

mod case;
mod faults;

use fmha::{DType, Format};

use super::hostile::run_spoiled;
use crate::harness::{Draw, Outcome, Strides, Suite, Target, ensure, for_random};
pub use case::{IndexCase, check};
use case::{Scores, run};

pub const FORMATS: [(&str, Format); 3] =
    [("bf16", Format::Plain), ("fp8", Format::Fp8Index), ("fp4", Format::Fp4Index)];

pub fn register(suite: &mut Suite) {
    for (prefix, format) in FORMATS {
        let paged = |lengths: &[_], topk| IndexCase::paged(format, lengths, 64, topk);
        let cases = [
            ("decode", paged(&[(1, 2000), (1, 700)], 100)),
            // The warpgroups' turns go on from tile to tile, and round the rings more than once.
            ("decode_in_turns", paged(&[21_000, 600, 1100, 2100, 9900, 500, 1600].map(|len| (1, len)), 50).splits(1)),
            ("prefill", paged(&[(7, 1040)], 64).with(|index| index.q_scale(true))),
            ("odd_pages", IndexCase::paged(format, &[(2, 900)], 3, 30).heads(5)),
            (
                "dense_and_ragged",
                IndexCase::new(format, &[(3, 203), (0, 9), (1, 77)], 1, 0, 90).heads(9).padded([2, 1]),
            ),
            ("spread", paged(&[(1, 1200)], 150).heads(8).scores(Scores::Spread)),
            ("broken", IndexCase::paged(format, &[(1, 1200), (1, 500)], 16, 100).heads(8).scores(Scores::Broken)),
            ("dominated", IndexCase::new(format, &[(7, 2500)], 1, 64, 1000).scores(Scores::Dominated)),
            ("whole_numbers", paged(&[(4, 2000)], 250).scores(Scores::Whole)),
        ];
        for (name, case) in cases {
            suite.test(&format!("{prefix}_{name}"), move |target| check(target, &case).map(drop));
        }
    }
    let fp8 = |lengths: &[_], topk| IndexCase::new(Format::Fp8Index, lengths, 1, 64, topk).heads(4);
    let cases = [
        ("no_keys", IndexCase::paged(Format::Fp8Index, &[(2, 3)], 0, 5)),
        ("no_sequences", IndexCase::paged(Format::Plain, &[], 16, 5).padded([0, 3])),
        ("rising", fp8(&[(3, 4000)], 200).scores(Scores::Rising).splits(1)),
        ("tied", fp8(&[(2, 3000)], 700).scores(Scores::Tied).splits(1)),
        ("largest_topk", fp8(&[(3, 3300)], 2048).splits(1)),
        ("split_by_lengths", fp8(&[(1, 100), (1, 6000), (1, 300)], 70)),
        ("split_and_tied", fp8(&[(3, 1500)], 400).scores(Scores::Tied).splits(5)),
        ("many_parts", fp8(&[(1, 9000)], 100).splits(74)),
        // Parts of more than 16 times `topk` keys select on their own.
        ("long_parts", fp8(&[(3, 5000), (1, 2500)], 40).splits(2)),
        ("long_and_tied_parts", fp8(&[(1, 4000)], 70).scores(Scores::Tied).splits(2)),
        ("many_long_parts", fp8(&[(1, 36_000)], 3).heads(1).splits(142)),
        ("more_scores_than_registers", fp8(&[(1, 20_000)], 700).heads(1).splits(4)),
        ("tied_chunks", fp8(&[(1, 9000)], 100).scores(Scores::Tied).splits(9)),
        ("split_with_few_keys", fp8(&[(4, 130)], 128).splits(5)),
        ("many_tiles", fp8(&[(1, 20); 150], 16).heads(1).with(|index| index.splits(2))),
    ];
    for (name, case) in cases {
        suite.test(name, move |target| check(target, &case).map(drop));
    }
    faults::register(suite);
    suite.test("random", |target| for_random(target, target.sized(500, 12), |draw| random(draw, target), agree));
    suite.test("hostile", |target| for_random(target, target.sized(300, 10), |draw| random(draw, target), survive));
}

fn random(draw: &mut Draw, target: &Target) -> IndexCase {
    use Scores::*;
    let (format, ratio) = (draw.pick(&FORMATS).1, draw.pick(&[4, 1, 3, 128]));
    let (batch, longest) = (draw.magnitude(target.sized(12, 4)), draw.magnitude(target.sized(40, 9)));
    let is_ragged = draw.one_in(2);
    // The pairs of a query and a key set the time.
    let most_keys = target.sized(150_000, 6000) / (batch * longest);
    let sequence = |_| {
        let queries = if is_ragged { draw.number(0..=longest) } else { longest };
        (queries, ratio * draw.length(0..=most_keys) + draw.number(0..=ratio - 1))
    };
    let lengths: Vec<_> = (0..batch).map(sequence).collect();
    let (page_size, topk) = (draw.pick(&[64, 0, 1, 3, 7, 12, 16, 256]), draw.magnitude(2048));
    let scores = draw.pick(&[Normal, Normal, Rising, Tied, Spread, Broken, Dominated, Whole]);
    let case = IndexCase::new(format, &lengths, ratio, page_size, topk).heads(draw.magnitude(64)).scores(scores);
    let case = if is_ragged { case.padded([draw.number(0..=5), draw.number(0..=5)]) } else { case };
    let index = case.index.weights_dtype(draw.pick(&[DType::F32, DType::Bf16])).q_scale(draw.one_in(2));
    let splits = draw.pick(&[None, None, Some(1), Some(2), Some(5), Some(target.sized(100, 3))]);
    let strides = draw.pick(&[Strides::Packed, Strides::Padded, Strides::HeadMajor(1)]);
    IndexCase { index: index.splits(splits), strides, seed: draw.seed, ..case }
}

/// The lists are right, and the same with no splits.
fn agree(target: &Target, case: &IndexCase) -> Outcome {
    let found = check(target, case)?;
    let is_same = case.index.splits == Some(1) || run(target, case.index.splits(1), &case.image()?)? == found;
    ensure!(is_same, "the lists depend on the splits\n{case:?}");
    Ok(())
}

fn survive(target: &Target, case: &IndexCase) -> Outcome {
    run_spoiled(target, case, &case.index.arch(target.arch).plan(&target.device)?, case.image()?, case.seed)
}
