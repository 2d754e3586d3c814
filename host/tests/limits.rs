//! Operations with sizes at the limits of the integers are accepted or refused: no panic, and no memory for their size.
//! What is accepted can be launched.

mod common;

use std::cell::Cell;

use fmha::{Append, Arch, DType, Error, Format, Keys, Mask, Merge, Operand, Pool, Problem, Queries, Selection, limits};
use fmha::{Compress, NormRope, RowTransform};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

/// Runs a support query, which checks an operation and chooses its kernels, within a fixed amount of memory.
fn frugally(query: impl FnOnce() -> fmha::Result<()>) -> fmha::Result<()> {
    let (answer, bytes) = common::counting_allocations(query);
    assert!(bytes < 1 << 17);
    answer
}

fn size() -> impl Strategy<Value = usize> {
    let near =
        |bits: std::ops::RangeInclusive<u32>| (bits, -1..=1_i128).prop_map(|(bits, by)| ((1 << bits) + by) as usize);
    prop_oneof![4 => 0..4_usize, 4 => near(0..=32), 1 => near(33..=64)]
}

fn dim() -> impl Strategy<Value = usize> {
    prop_oneof![9 => select(&[8, 64, 72, 128, 192, 256, 288, 512, 576]), 1 => size()]
}

fn format() -> impl Strategy<Value = Format> {
    use Format::*;
    select(&[Plain, Plain, Plain, Plain, Fp8, Fp8V4, Fp8V32, Fp8V41, Fp4V41Interleaved])
}

fn queries() -> impl Strategy<Value = Queries> {
    (any::<bool>(), size(), size(), size()).prop_map(|(dense, batch, len, max_len)| match dense {
        true => Queries::Dense { batch, len },
        false => Queries::Ragged { batch, total: len, max_len },
    })
}

fn keys() -> impl Strategy<Value = (Keys, Mask)> {
    let mask = (0..5_usize, size(), size()).prop_map(|(kind, a, b)| {
        let segmented = Mask::Segmented { n_comp: a, swa_len: Some(b), causal: true };
        [Mask::None, Mask::Causal, Mask::Window(a), Mask::Band { left: a, right: b }, segmented][kind]
    });
    (0..7, [size(), size(), size(), size()], format(), mask).prop_map(|(kind, [a, b, c, d], format, mask)| {
        let pool = |selection| Pool::new(format, a, b, selection);
        let listed = |topk| pool(Selection::Listed { topk, lens: true });
        let compressed = Some(pool(Selection::Compressed { ratio: c, max_pages: d }));
        let logical = Some(pool(Selection::Logical { topk: c, lens: false, max_pages: d }));
        let window = pool(Selection::Window { len: c, max_pages: d });
        match kind {
            0 => (Keys::Dense { len: a }, mask),
            1 => (Keys::Ragged { total: a, max_len: b }, mask),
            2 => (Keys::Paged { pages: a, page_size: b, max_pages: c }, mask),
            3 => (Keys::Gathered { pool: listed(c), extra: None }, Mask::None),
            4 => (Keys::Gathered { pool: listed(c), extra: Some(listed(d)) }, Mask::None),
            5 => (Keys::Gathered { pool: window, extra: compressed }, Mask::None),
            _ => (Keys::Gathered { pool: window, extra: logical }, Mask::None),
        }
    })
}

/// Mostly valid in all but its sizes.
fn problem() -> impl Strategy<Value = Problem> {
    const OPTIONS: [fn(Problem) -> Problem; 13] = [
        |problem| problem.kv_heads(1),
        |problem| problem.batch_invariant(true),
        |problem| problem.k_as_v(true),
        |problem| problem.transposed_v(true),
        |problem| problem.format(Format::Fp8),
        |problem| problem.kv_lens(true),
        |problem| problem.unnormalised(true),
        |problem| problem.sink(true).row_max(true),
        |problem| problem.inverse_rope(limits::INDEX),
        |problem| problem.clear_padding(matches!(problem.queries, Queries::Ragged { .. })),
        |problem| problem.max_sms(problem.heads),
        |problem| problem.q_rope(problem.head_dim == 576).k_rope(problem.head_dim == 576 && problem.k_as_v),
        |problem| match problem.keys {
            Keys::Paged { pages, .. } => problem.page_indices(pages),
            _ => problem,
        },
    ];
    let chosen = [0.5, 0.5, 0.2, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.2, 0.2, 0.5, 0.3].map(proptest::bool::weighted);
    let (heads, splits) = (prop_oneof![1..=128_usize, size()], proptest::option::weighted(0.2, size()));
    (queries(), keys(), heads, dim(), splits, chosen).prop_map(|(queries, (keys, mask), heads, dim, splits, chosen)| {
        let problem = Problem::new(DType::Bf16, heads, dim, queries, keys).mask(mask).splits(splits);
        OPTIONS.iter().zip(chosen).fold(problem, |problem, (option, on)| if on { option(problem) } else { problem })
    })
}

/// Captures a run on the simulator, which checks tensor maps and launches as the driver does, and touches no memory.
/// Only a tensor of 2^40 bytes, or nearly that before its rows are padded, may be refused.
fn is_launched(
    arch: Arch,
    plan: impl FnOnce(&fmha::Device) -> fmha::Result<fmha::Plan>,
) -> Result<bool, TestCaseError> {
    let device = fmha::Simulator::new(arch).sm_count(132).open()?;
    let (plan, stream, mut tensors) = (plan(&device)?, device.stream()?, fmha::RawTensors::new());
    for layout in plan.layouts() {
        tensors.address(layout.operand(), 1 << 20);
        // Packed, the rows of a transposed V and pages of 584-byte rows may be misaligned.
        let strides = match (layout.operand(), layout.shape()) {
            (Operand::V, &[_, b, c, d]) => [b * c, c, 1].map(|rows| rows * d.next_multiple_of(16)),
            (Operand::K | Operand::ExtraK, &[_, rows, 1, 584]) => [(584 * rows).next_multiple_of(16), 584, 584],
            _ => continue,
        };
        tensors.strides(layout.operand(), &[&strides[..], &[1]].concat());
    }
    let is_huge =
        |operand| plan.layouts().iter().any(|layout| layout.operand() == operand && layout.elements() >= 1 << 35);
    // SAFETY: the graph is never launched.
    match stream.capture(|| unsafe { plan.run_raw(stream.as_raw(), &tensors) }) {
        Ok(_) => Ok(plan.kernel_names().count() > 0),
        Err(Error::Tensor { operand, fault: fmha::TensorFault::Unaddressable }) if is_huge(operand) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Runs `test`, which says whether its operation was launched. Refusing nearly everything does not pass.
fn check<S: Strategy>(operations: S, test: impl Fn(S::Value, Arch) -> Result<bool, TestCaseError>) {
    const CASES: u32 = 30_000;
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() };
    let (mut runner, launched) = (TestRunner::new(ProptestConfig { cases: CASES, ..config }), Cell::new(0));
    let count = |(operation, arch)| test(operation, arch).map(|was| launched.set(launched.get() + u32::from(was)));
    runner.run(&(operations, select(Arch::ALL)), count).unwrap();
    assert!(launched.get() > CASES / 20, "only {} were launched", launched.get());
}

fn rows_fit(tokens: usize, heads: usize) -> bool {
    tokens as u128 * heads as u128 <= limits::ROWS as u128
}

#[test]
fn attention_of_any_size() {
    check(problem(), |problem, arch| {
        let accepted = frugally(|| problem.support(arch)).is_ok();
        prop_assert!(!accepted || rows_fit(problem.queries.tokens(), problem.heads));
        Ok(accepted && is_launched(arch, |device| problem.plan(device))?)
    });
}

#[test]
fn merges_of_any_size() {
    check((size(), size(), size(), dim()), |(parts, tokens, heads, dim), arch| {
        let merge = Merge::new(DType::F16, parts, tokens, heads, dim);
        let accepted = frugally(|| merge.support(arch)).is_ok();
        prop_assert!(!accepted || rows_fit(tokens, heads));
        Ok(accepted && is_launched(arch, |device| merge.plan(device))?)
    });
}

#[test]
fn appends_of_any_size() {
    check(([size(), size(), size(), size()], dim(), format()), |([tokens, heads, pages, rows], dim, format), arch| {
        let append = Append::new(DType::Bf16, tokens, heads, dim, pages, rows).format(format);
        let accepted = frugally(|| append.support(arch)).is_ok();
        prop_assert!(!accepted || rows_fit(tokens, heads));
        Ok(accepted && is_launched(arch, |device| append.plan(device))?)
    });
}

#[test]
fn norms_and_ropes_of_any_size() {
    check(([size(), size(), size(), size()], select(&[128, 512])), |([batch, tokens, heads, rows], dim), arch| {
        let norm_rope =
            NormRope::new(tokens, heads, dim, RowTransform::new(rows)).batch(Some(batch).filter(|&it| it != 1));
        let accepted = frugally(|| norm_rope.support(arch)).is_ok();
        prop_assert!(!accepted || rows_fit(tokens.saturating_mul(batch), heads));
        Ok(accepted && is_launched(arch, |device| norm_rope.plan(device))?)
    });
}

#[test]
fn compressions_of_any_size() {
    let sizes = [size(), size(), size(), size(), size()];
    check((queries(), select(&[4, 128]), sizes), |(tokens, ratio, [pages, rows, columns, rings, more]), arch| {
        let compress = Compress::new(DType::F32, tokens, 512, ratio, RowTransform::new(1), [pages, rows, columns]);
        let compress = compress.rings(rings).ring_rows(more.saturating_add(127));
        let accepted = frugally(|| compress.support(arch)).is_ok();
        prop_assert!(!accepted || rows_fit(tokens.tokens(), 1));
        Ok(accepted && is_launched(arch, |device| compress.plan(device))?)
    });
}

#[test]
fn each_limit_is_exact_and_named() {
    let problem = |heads, len, keys| Problem::new(DType::Bf16, heads, 512, Queries::Dense { batch: 1, len }, keys);
    let listed = |topk| Pool::new(Format::Plain, 1, 1, Selection::Listed { topk, lens: false });
    let one_key = Keys::Dense { len: 1 };
    let cases: [(_, usize, &dyn Fn(usize) -> Problem); 6] = [
        ("keys in a sequence", 1 << 24, &|len| problem(1, 1, Keys::Dense { len })),
        ("keys in a sequence", 1 << 24, &|max_pages| problem(1, 1, Keys::Paged { pages: 1, page_size: 1, max_pages })),
        ("keys in a sequence", 1 << 24, &|max_len| problem(1, 1, Keys::Ragged { total: 1 << 30, max_len })),
        ("heads", 1024, &|heads| problem(heads, 1, one_key)),
        ("query rows", (1 << 31) - 1, &|len| problem(1, len, one_key)),
        ("gathered keys", 65536, &|n| problem(1, 1, Keys::Gathered { pool: listed(n - 1), extra: Some(listed(1)) })),
    ];
    for (name, limit, problem) in cases {
        assert!(problem(limit).layouts().is_ok(), "{name}");
        let error = problem(limit + 1).layouts().unwrap_err();
        assert!(
            matches!(error, Error::Limit { what, limit: found, .. } if what.contains(name) && found == limit),
            "{error}"
        );
    }
}

#[test]
fn options_that_would_be_ignored_are_refused() {
    let dense = Problem::new(DType::Bf16, 6, 64, Queries::Dense { batch: 1, len: 1 }, Keys::Dense { len: 1 });
    let pool = Pool::new(Format::Fp8V4, 1, 2, Selection::Listed { topk: 1, lens: false });
    let sparse = Problem::new(DType::Bf16, 6, 512, dense.queries, Keys::Gathered { pool, extra: None });
    let first_pool = |format| {
        let pool = Pool::new(format, 1, 2, pool.selection);
        Problem::new(DType::Bf16, 6, 512, dense.queries, Keys::Gathered { pool, extra: None })
    };
    assert!(dense.layouts().is_ok() && sparse.layouts().is_ok());
    for (problem, word) in [
        (dense.kv_heads(4), "KV heads"),
        (dense.v_dim(128), "as wide"),
        (dense.scale(f32::NAN), "scale"),
        (dense.softcap(0.0), "softcap"),
        (dense.mask(Mask::Window(0)), "window"),
        (dense.sink_bias(fmha::SinkBias::Shared), "segmented"),
        (dense.sink(true).unnormalised(true), "sink"),
        (dense.k_as_v(true).transposed_v(true), "transposed"),
        (dense.inverse_rope(1), "RoPE"),
        (dense.format(Format::Fp8V4), "sparse"),
        (first_pool(Format::Fp4V41), "extra_k"),
        (first_pool(Format::Fp8Index), "sparse pool"),
        (dense.splits(0), "split"),
        (dense.max_sms(0), "max_sms"),
        (dense.clear_padding(true), "ragged"),
        (sparse.mask(Mask::Causal), "mask"),
        (sparse.kv_lens(true), "topk_lens"),
        (sparse.format(Format::Fp8), "format"),
    ] {
        assert!(matches!(problem.layouts(), Err(Error::Invalid(message)) if message.contains(word)), "{word}");
    }
}
