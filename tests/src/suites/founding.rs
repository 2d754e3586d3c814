//! The cases that the project was asked for with, each held to a cosine as well as to the tolerance.

use fmha::Operand::{K, Lse, Out, PartialLse, PartialOut, Q, SinkBias, V};
use fmha::{Arch, DType, Mask, Merge, TwoProducts, WeightsPath, reference};

use crate::harness::{Case, Data, Image, Outcome, Strides, Suite, Target, cosine, ensure, noting};

pub fn register(suite: &mut Suite) {
    for keys in [128, 256] {
        let case = Case::single(128, keys, 64).with(|problem| problem.unnormalised(true));
        suite.test(&format!("in_kernel_rescale_{keys}_keys"), move |target| check(target, &case));
    }
    for keys in [256, 512] {
        suite.test(&format!("segment_merge_{keys}_keys"), move |target| {
            let case = Case::single(128, keys, 64);
            let expected = case.expected(&case.image()?)?;
            check(target, &case)?;
            cosine(&merge_segments(target, &case, &vec![128; keys / 128])?, &expected)
        });
    }
    for dim in [64, 128, 256, 512] {
        for queries in [1, 4, 32, 64, 128] {
            let case = Case::dense(&[(queries, 128); 2], 2, dim).with(|problem| problem.transposed_v(true));
            let case = case.data(Data::Uniform).strides(Strides::HeadMajor(128));
            suite.test(&format!("row_counts_d{dim}_{queries}_queries"), move |target| check(target, &case));
        }
    }
    for (heads, kv_heads) in [(4, 4), (8, 1), (8, 2)] {
        suite.test(&format!("head_groups_{heads}_{kv_heads}"), move |target| head_groups(target, heads, kv_heads));
    }
    suite.test("segmented", segmented);
    for keys in [128, 200, 512] {
        let case = Case::dense(&[(1, keys); 2], 2, 64);
        suite.test(&format!("edges_one_query_{keys}_keys"), move |target| check(target, &case));
    }
    suite.test("two_products", |target| two_products(target, TwoProducts::new()));
    for (name, diagnostic) in blackwell_diagnostics() {
        suite
            .test(&format!("two_products_{name}"), move |target| two_products(target, diagnostic))
            .needs(&[Arch::Sm100]);
    }
}

fn check(target: &Target, case: &Case) -> Outcome {
    check_image(target, case, &case.image()?).map(drop)
}

fn check_image(target: &Target, case: &Case, image: &Image) -> Outcome<Image> {
    let result = target.check_image(case, image)?;
    cosine(&result, &case.expected(image)?)?;
    Ok(result)
}

/// Attends to runs of the keys of one sequence in separate calls, merges the results, and compares with the whole.
pub fn merge_segments(target: &Target, case: &Case, segments: &[usize]) -> Outcome<Image> {
    let (whole, queries, dim) = (case.image()?, case.lengths[0].0, case.problem.head_dim);
    let merge = Merge::new(DType::Bf16, segments.len(), queries, 1, dim).arch(target.arch);
    let mut parts = Image::new(&merge.layouts()?, Strides::Packed, false);
    for (part, &keys) in segments.iter().enumerate() {
        let segment = Case::single(queries, keys, dim).data(case.data);
        let (mut image, first) = (segment.image()?, segments[..part].iter().sum::<usize>());
        [K, V].into_iter().for_each(|operand| image.copy_rows(operand, &whole, |index| index[1] += first));
        let result = target.check_image(&segment, &image)?;
        parts.set(PartialOut, &[part], &result.values(Out));
        parts.set(PartialLse, &[part], &result.values(Lse));
    }
    target.check_plan(&merge, &merge.plan(&target.device)?, &parts, &case.expected(&whole)?)
}

fn head_groups(target: &Target, heads: usize, kv_heads: usize) -> Outcome {
    let (case, single) = (Case::dense(&[(128, 256)], heads, 64).kv_heads(kv_heads), Case::single(128, 256, 64));
    let whole = case.image()?;
    let packed = check_image(target, &case, &whole)?.values(Out);
    for head in 0..heads {
        let mut image = single.image()?;
        for (operand, head) in [(Q, head), (K, head * kv_heads / heads), (V, head * kv_heads / heads)] {
            image.copy_rows(operand, &whole, |index| index[2] = head);
        }
        let mut alone = single.expected(&image)?;
        alone.out = target.check_image(&single, &image)?.values(Out).into_iter().map(f64::from).collect();
        let rows: Vec<_> = packed.chunks(64).skip(head).step_by(heads).flatten().copied().collect();
        let comparison = alone.compare(Out, &rows)?;
        ensure!(comparison.passed(), "head {head} differs between the packed call and its own: {comparison}");
    }
    Ok(())
}

fn segmented(target: &Target) -> Outcome {
    let case = Case::single(64, 256, 64).mask(Mask::Segmented { n_comp: 64, swa_len: Some(128), causal: true });
    let case = case.with(|problem| problem.sink_bias(fmha::SinkBias::Shared));
    let mut image = case.image()?;
    image.set(SinkBias, &[], &[0.5]);
    check_image(target, &case, &image).map(drop)
}

/// Each way between the products, with one CTA and with two.
pub fn blackwell_diagnostics() -> Vec<(String, TwoProducts)> {
    let paths = [("tensor_memory", WeightsPath::TensorMemory), ("shared_memory", WeightsPath::SharedMemory)];
    let variants = paths.into_iter().flat_map(|path| [(path, "", false), (path, "_paired", true)]);
    let named =
        |((name, path), suffix, pair)| (format!("{name}{suffix}"), TwoProducts::new().weights(path).cta_pair(pair));
    variants.map(named).collect()
}

pub fn two_products(target: &Target, diagnostic: TwoProducts) -> Outcome {
    let mut image = Image::new(&diagnostic.layouts()?, Strides::Packed, false);
    for (operand, row) in [Q, K].into_iter().flat_map(|operand| (0..TwoProducts::SIZE).map(move |row| (operand, row))) {
        image.set(operand, &[row], &Data::Normal.row(0, operand, [0, row, 0], TwoProducts::SIZE));
    }
    let (plan, expected) =
        (diagnostic.arch(target.arch).plan(&target.device)?, reference::two_products(image.inputs())?);
    let result = target.check_plan(&diagnostic, &plan, &image, &expected);
    cosine(&noting(result, || "`fmha diagnose` says what the output resembles".into())?, &expected)
}
