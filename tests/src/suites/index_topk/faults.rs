//! Faults that users of other indexers have met, with results worked out on paper.

use fmha::Operand::{K, KvLens, PageTable, Q, Weights};
use fmha::{Format, IndexTopk, Keys, Queries};

use super::case::{IndexCase, judge, lists, run, write_page};
use crate::harness::{Image, Loaded, Outcome, Strides, Suite, Target, ensure, noting};

const ONE: u8 = 0x38;

pub fn register(suite: &mut Suite) {
    suite.test("workspace_is_bounded", workspace_is_bounded);
    suite.test("ties_do_not_follow_timing", |target| {
        let mut scores = vec![1.0; 5000];
        scores[4000] = 2.0;
        let (index, image) = probe(&scores, 4)?;
        (0..target.sized(100, 5)).try_for_each(|n| {
            let splits = [None, Some(1), Some(2), Some(7), Some(1000)][n % 5].map(|it| it.min(target.sized(1000, 43)));
            gives(&target.varied(n as u64, 5)?, index.splits(splits), &image, &[0, 1, 2, 4000])
        })
    });
    suite.test("nan_leaves_nothing_unwritten", |target| {
        let (index, image) = probe(&[f32::NAN, 2.0, f32::NAN, 0.0, f32::NAN], 3)?;
        gives(target, index, &image, &[0, 1, 3])
    });
    suite.test("zeros_of_either_sign_tie", |target| {
        let (index, mut image) = probe(&[1.0, 0.0, 1.0, 0.0, 0.0], 2)?;
        image.set(Weights, &[], &[-1.0]);
        // Key 3 has a product of 0, and keys 1 and 4 a negative one times 0.
        image.bytes_mut(K, &[])[3 * 128] = 0;
        gives(target, index, &image, &[1, 3])
    });
    suite.test("neighbouring_and_extreme_scores", |target| {
        let mut scores: Vec<_> = (0..3000).map(|j| f32::from_bits(0x3F80_0000 + (j * 7 % 3000))).collect();
        (scores[5], scores[6], scores[7]) = (f32::MAX, f32::from_bits(1), f32::INFINITY);
        let (index, image) = probe(&scores, 4)?;
        // 7 j mod 3,000 is 2,999 at 857, and 2,998 at 1,714.
        gives(target, index, &image, &[5, 7, 857, 1714])?;
        let (index, image) = probe(&(0..2500).map(f32::from_bits).collect::<Vec<_>>(), 3)?;
        gives(target, index.splits(2), &image, &[2497, 2498, 2499])
    });
    suite.test("one_row_on_every_sm", |target| {
        let len = target.sized(1 << 18, 1 << 14);
        // An odd factor makes a permutation.
        let score = |j: usize| j * 40_503 % len;
        let (index, image) = probe(&(0..len).map(|j| score(j) as f32).collect::<Vec<_>>(), 512)?;
        let best: Vec<_> = (0..len).filter(|&j| score(j) >= len - 512).map(|j| j as i32).collect();
        gives(&target.varied(0, 132)?, index, &image, &best)
    });
    suite.test("small_products_count_beside_a_large_one", small_products_count);
    suite.test("fp4_groups_of_zeros_have_any_scale", fp4_groups_of_zeros);
    suite.test("writer_and_reader_agree", writer_and_reader_agree);
    suite.test("graph", graph).alone();
}

/// Each head that counts has a product of 2^16 with both keys. The first key adds one of 8, and the second 96 of 6, which
/// Hopper's FP8 products would drop. The slack is under 70.
fn small_products_count(target: &Target) -> Outcome {
    let (mut head, mut keys) = (vec![1.0; 128], [vec![0.0; 128], vec![0.0; 128]]);
    (head[0], keys[0][0], keys[1][0], keys[0][32]) = (256.0, 256.0, 256.0, 8.0);
    keys[1][32..].fill(6.0);
    // The heads of the call, and those with a weight, and those that are not zeros.
    let kinds = [(1, 0..1, 0..1), (12, 0..12, 0..12), (64, 41..42, 0..64), (64, 0..64, 7..9), (33, 32..33, 30..33)];
    for (format, (tokens, (heads, weighted, filled))) in [Format::Fp8Index, Format::Fp4Index]
        .into_iter()
        .flat_map(|format| (1..).zip(kinds.clone()).map(move |kind| (format, kind)))
    {
        let queries = Queries::Dense { batch: 1, len: tokens };
        let index = IndexTopk::new(format, heads, queries, Keys::Dense { len: 2 }, 1).compress_ratio(1);
        let mut image = Image::new(&index.layouts()?, Strides::Packed, false);
        [Q, Weights].into_iter().for_each(|operand| image.fill(operand, |_| 0.0));
        for token in 0..tokens {
            filled.clone().for_each(|number| image.set(Q, &[0, token, number], &head));
            weighted.clone().for_each(|number| image.set(Weights, &[0, token, number], &[1.0]));
        }
        image.set_ints(KvLens, &[], &[100]);
        write_page(&mut image, format, 0, &keys)?;
        noting(gives(target, index, &image, &vec![1; tokens]), || format!("{index:?}"))?;
    }
    Ok(())
}

/// One query whose first head has weight 1 and a 1 in channel 0, over `keys`. Each token is a key.
fn probe_of(format: Format, keys: Keys, len: usize, topk: usize) -> Outcome<(IndexTopk, Image)> {
    let index = IndexTopk::new(format, 64, Queries::Dense { batch: 1, len: 1 }, keys, topk).compress_ratio(1);
    let mut image = Image::new(&index.layouts()?, Strides::Packed, false);
    for operand in [Q, Weights] {
        image.fill(operand, |_| 0.0);
        image.set(operand, &[], &[1.0]);
    }
    image.set_ints(KvLens, &[], &[len as i32]);
    Ok((index, image))
}

/// Key `j` has a 1 in channel 0 under the scale `scores[j]`, which is then its score.
fn probe(scores: &[f32], topk: usize) -> Outcome<(IndexTopk, Image)> {
    let (index, mut image) = probe_of(Format::Fp8Index, Keys::Dense { len: scores.len() }, scores.len(), topk)?;
    let (codes, scales) = image.bytes_mut(K, &[]).split_at_mut(128 * scores.len());
    codes.iter_mut().enumerate().for_each(|(at, code)| *code = if at % 128 == 0 { ONE } else { 0 });
    scales.as_chunks_mut().0.iter_mut().zip(scores).for_each(|(scale, score)| *scale = score.to_le_bytes());
    Ok((index, image))
}

fn gives(target: &Target, index: IndexTopk, image: &Image, expected: &[i32]) -> Outcome {
    let found = run(target, index, image)?;
    ensure!(found == expected, "found {found:?}, and not {expected:?}\n{index:?}");
    Ok(())
}

fn workspace_is_bounded(target: &Target) -> Outcome {
    let (target, keys) = (target.varied(0, 148)?, Keys::Paged { pages: 4096, page_size: 64, max_pages: 4096 });
    for (batch, len) in [(1, 4096), (1, 1), (128, 1), (4096, 3), (1, 1 << 20)] {
        for (topk, splits) in [(1024, None), (2048, None), (2048, Some(3)), (1, Some(usize::MAX))] {
            let index = IndexTopk::new(Format::Fp8Index, 64, Queries::Dense { batch, len }, keys, topk);
            let bytes = index.splits(splits).arch(target.arch).plan(&target.device)?.workspace_bytes();
            ensure!(bytes <= 64_000_000, "{index:?} with {splits:?} splits takes {bytes} bytes");
        }
    }
    Ok(())
}

fn fp4_groups_of_zeros(target: &Target) -> Outcome {
    for best in [&[0, 2, 3][..], &[0, 2, 3, 5], &[0, 1, 2, 3, 5]] {
        let (index, mut image) = probe_of(Format::Fp4Index, Keys::Dense { len: 6 }, 6, best.len())?;
        let (codes, scales) = image.bytes_mut(K, &[]).split_at_mut(6 * 64);
        // Channel 0 is 0.5, and the later groups are -0.
        codes.chunks_mut(64).for_each(|key| key.copy_from_slice(&[&[1][..], &[0; 15], &[0x88; 48]].concat()));
        for (scales, exponent) in scales.as_chunks_mut().0.iter_mut().zip([90, 0, 254, 91, 255, 1]) {
            *scales = [exponent, 127, 200, 0];
        }
        gives(target, index, &image, best)?;
    }
    Ok(())
}

/// A layout that only the writer and the reader share goes unseen while a row chooses all its keys.
fn writer_and_reader_agree(target: &Target) -> Outcome {
    let (keys, table) = (Keys::Paged { pages: 4, page_size: 64, max_pages: 4 }, [2, 0, 3, 1]);
    let (index, mut image) = probe_of(Format::Fp8Index, keys, 200, 1)?;
    let key = |j| [vec![if j == 133 { 2.0 } else { 1.0 }], vec![0.0; 127]].concat();
    for (keys, page) in (0..200).map(key).collect::<Vec<_>>().chunks(64).zip(table) {
        write_page(&mut image, Format::Fp8Index, page as usize, keys)?;
    }
    image.set_ints(PageTable, &[], &table);
    let page = image.bytes_mut(K, &[3]);
    ensure!(page[640] == 0x78 && page[8212..8216] == 2f32.powi(-7).to_le_bytes(), "key 133 is not where it belongs");
    gives(target, index, &image, &[133])
}

/// One capture serves lengths that are split and lengths that are not, with the workspace as the last run left it.
fn graph(target: &Target) -> Outcome {
    let target = target.varied(0, 6)?;
    let batches = [[(1, 4), (1, 0)], [(1, 16_000), (1, 900)], [(1, 500), (1, 40)], [(1, 300), (1, 15_000)]];
    let longest = IndexCase::paged(Format::Fp8Index, &batches[1], 64, 50).heads(4);
    let with = |lengths: &[_]| IndexCase { lengths: lengths.to_vec(), ..longest.clone() };
    let (plan, stream) = (longest.index.arch(target.arch).plan(&target.device)?, target.device.stream()?);
    let mut loaded = Loaded::new(&plan, &with(&batches[0]).image()?)?;
    let mut graph = stream.capture(|| plan.run(&stream, loaded.tensors()))?;
    for case in batches[1..].iter().map(|lengths| with(lengths)) {
        let image = case.image()?;
        loaded.rewrite(&image)?;
        // SAFETY: the plan and the buffers are alive.
        target.finish(&case, &stream, || unsafe { graph.launch(&stream) })?;
        judge(&case, &image, &lists(&loaded.download()?))?;
    }
    Ok(())
}
