//! Prefill that first copies K and V into the workspace.

use fmha::{Arch, DType, Format, Mask, Problem};

use crate::harness::{Case, Outcome, Suite, Target, ensure};

pub fn register(suite: &mut Suite) {
    let fp8 = |problem: Problem| problem.format(Format::Fp8);
    let lengths = [(260, 300), (200, 200)];
    let transposed = |problem: Problem| problem.transposed_v(true);
    // The kernel takes the sequences 32 at a time.
    let mixed: Vec<_> =
        (0..40).map(|index| if index % 33 == 3 { (260, 300 + index) } else { (1, 9 + index) }).collect();
    let small_pages = Case::paged(&lengths, 6, 64, 1);
    let cases = [
        ("fp8_dense", Case::dense(&lengths, 6, 128).with(fp8)),
        ("fp8_ragged", Case::ragged(&lengths, 6, 48).with(fp8).dtype(DType::F16)),
        ("fp8_paged_k_as_v", Case::paged(&lengths, 6, 64, 16).with(fp8).with(|problem| problem.k_as_v(true))),
        ("transposed_v", Case::dense(&lengths, 6, 72).with(transposed)),
        ("fp8_transposed_v", Case::dense(&[(260, 304); 2], 6, 128).with(fp8).with(transposed)),
        ("mixed", Case::paged(&mixed, 6, 64, 16).with(fp8)),
        ("mixed_over_a_wide_table", Case::paged(&mixed, 6, 64, 16).max_pages(1 << 15).with(fp8)),
        ("small_pages", small_pages.clone()),
        ("small_pages_with_fp8_products", small_pages.fp8_products()),
    ];
    // A kernel that never converts must apply the scales all the same, in whole tiles too.
    let widths = [[64, 64], [96, 96], [128, 128], [192, 128], [192, 192], [256, 256], [512, 512], [576, 512]];
    let scaled = widths.map(|[dim, v_dim]| {
        let case = Case::dense(&[(400, 128)], 4, dim).with(fp8).with(transposed);
        (format!("fp8_d{dim}v{v_dim}"), case.with(|problem| problem.v_dim(v_dim)))
    });
    for (name, case) in cases.map(|(name, case)| (name.to_owned(), case)).into_iter().chain(scaled) {
        // On one SM so few rows repay the copy. The window leaves pages that do not exist.
        let case = case.kv_heads(2).mask(Mask::Band { left: 20, right: 300 }).with(|problem| problem.max_sms(1));
        let test = move |target: &Target| {
            ensure!(copies(target, &case)?, "there is no copy\n{case:?}");
            target.check(&case).map(drop)
        };
        suite.test(&name, test).needs(&[Arch::Sm90, Arch::Sm100]);
    }
    suite
        .test("sequences_that_do_not_fit", |target| {
            // The copy has room for 65,536 such keys.
            let lengths = [(300, 300), (1, 50), (40, 65_300), (2, 70), (30, 90)];
            let case = Case::paged(&lengths, 16, 128, 64).kv_heads(8).mask(Mask::Band { left: 300, right: 0 });
            let case = case.with(|problem| problem.format(Format::Fp8).max_sms(1));
            ensure!(copies(target, &case)?, "there is no copy\n{case:?}");
            target.check(&case).map(drop)
        })
        .needs(&[Arch::Sm90, Arch::Sm100]);
    suite
        .test("only_where_it_pays_and_may_fit", |target| {
            let prefill =
                Case::paged(&[(4096, 4096)], 32, 128, 16).kv_heads(8).with(|problem| problem.format(Format::Fp8));
            ensure!(copies(target, &prefill)?, "a long prefill makes no copy");
            let wide = prefill.clone().max_pages(1 << 16);
            ensure!(copies(target, &wide.clone().ragged_queries())?, "a wide page table prevents the copy");
            let short = Case::paged(&[(12, 4096)], 32, 128, 16).kv_heads(8).max_pages(1 << 16).ragged_queries();
            let short = short.with(|problem| problem.format(Format::Fp8));
            let decode = Case::paged(&[(1, 4096)], 32, 128, 1).kv_heads(8);
            for case in [wide, short, decode, prefill.with(|problem| problem.batch_invariant(true))] {
                ensure!(!copies(target, &case)?, "there is a copy\n{case:?}");
            }
            Ok(())
        })
        .needs(&[Arch::Sm90, Arch::Sm100]);
}

fn copies(target: &Target, case: &Case) -> Outcome<bool> {
    Ok(target.plan(case)?.kernel_names().any(|name| name.contains("_repack_")))
}
