//! Keys and values that threads dequantise or transpose on their way.

use std::ops::RangeInclusive;

use float8::F8E4M3;
use fmha::{DType, Format, Mask, Operand, Problem};

use crate::harness::{Case, Data, Outcome, Suite, Target, ensure};

pub fn register(suite: &mut Suite) {
    let fp8 = |problem: Problem| problem.format(Format::Fp8);
    let transposed = |problem: Problem| problem.transposed_v(true);
    for dim in [48, 128, 256, 288, 512, 576] {
        // Both ends of the window lie within a group of 8 keys, whose other keys are NaN.
        let windowed = Case::dense(&[(3, 301), (3, 5)], 2, dim).mask(Mask::Window(150));
        let cases = [windowed.clone().with(transposed), windowed.with(transposed).with(fp8)];
        suite.cases(&format!("transposed_d{dim}"), cases);
        let paged = Case::paged(&[(1, 900), (20, 70)], 4, dim, 5).kv_heads(1).mask(Mask::Causal).with(fp8);
        suite.cases(&format!("fp8_d{dim}"), [paged.clone(), paged.with(|problem| problem.k_as_v(true))]);
    }
    // A table this wide leaves no room for a copy of the keys in the workspace.
    let wide = |case: Case| case.max_pages(1 << 17).mask(Mask::Causal).with(fp8);
    suite.case("many_uneven_tiles", wide(Case::paged(&[(260, 400); 2], 2, 64, 16)));
    suite.case("two_subtiles", wide(Case::paged(&[(500, 600)], 2, 128, 16)).with(|problem| problem.max_sms(1)));
    for dim in [48, 128, 256] {
        let decode = Case::paged(&[(3, 700), (2, 70)], 16, dim, 8).kv_heads(1).mask(Mask::Window(500)).with(fp8);
        suite.cases(&format!("fp8_by_tma_d{dim}"), [decode.clone(), decode.with(|problem| problem.k_as_v(true))]);
    }
    for dtype in [DType::Bf16, DType::F16] {
        let halves = [0..=127, 128..=255];
        suite.test(&format!("every_fp8_code_in_{dtype}"), move |target| {
            // Rows of 128 go to the decode kernel.
            every_code(target, dtype, 0..=255)?;
            halves.clone().into_iter().try_for_each(|codes| every_code(target, dtype, codes))
        });
    }
}

/// With one key, the output is its value: here these `codes`, subnormal numbers and NaN included.
fn every_code(target: &Target, dtype: DType, codes: RangeInclusive<u8>) -> Outcome {
    let case =
        Case::single(1, 1, codes.len()).dtype(dtype).data(Data::Probe).with(|problem| problem.format(Format::Fp8));
    let (mut image, codes) = (case.image()?, Vec::from_iter(codes));
    image.bytes_mut(Operand::V, &[0, 0, 0])[..codes.len()].copy_from_slice(&codes);
    image.fill(Operand::VScale, |_| 1.0);
    let found = target.run(&case, &target.plan(&case)?, &image)?.values(Operand::Out);
    for (column, code) in codes.into_iter().enumerate() {
        let (expected, found) = (F8E4M3::from_bits(code).to_f32(), found[column]);
        ensure!(found == expected || found.is_nan() && expected.is_nan(), "{code:#x} is {expected}, not {found}");
    }
    Ok(())
}
