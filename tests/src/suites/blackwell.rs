//! Each Blackwell kernel through its whole pipeline: several tiles to a CTA and blocks to a tile, a last tile that is
//! not full, and maxima that keep rising, so that the output is rescaled in tensor memory.

use fmha::{Arch, DType, Format, Keys, Mask, Problem};

use crate::harness::{Case, Data, Outcome, Suite, Target, ensure};

pub fn register(suite: &mut Suite) {
    let first_seed = std::env::var("FMHA_SIM_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(0u64);
    // Each element type gets other orders of warps. Two SMs leave one for each CTA of a pair, and one rules pairs out.
    let mut add = |name: &str, kernel: &'static str, case: Case| {
        let is_fp8 = matches!(case.problem.keys, Keys::Gathered { pool, .. } if pool.format != Format::Plain);
        let dtypes = [("bf16", DType::Bf16), ("f16", DType::F16)].into_iter().take(if is_fp8 { 1 } else { 2 });
        for ((suffix, dtype), seed) in dtypes.zip([first_seed, first_seed ^ 1]) {
            let case = case.clone().data(Data::Rising).dtype(dtype).with(|problem| problem.splits(1));
            let sms = if kernel.ends_with("_pair") { 2 } else { 1 };
            let test = move |target: &Target| check(&target.varied(seed, sms)?, kernel, &case);
            suite.test(&format!("{name}_{suffix}"), test).needs(&[Arch::Sm100]);
        }
    };
    let causal = |queries, keys, dim| Case::single(queries, keys, dim).mask(Mask::Causal);
    add("d64", "d64v64", causal(600, 620, 64));
    add("d128", "d128v128_m2", causal(600, 620, 128));
    add("d128_window", "d128v128_m2", causal(600, 620, 128).mask(Mask::Window(140)));
    add("d192_v128", "d192v128", causal(600, 620, 192).with(|problem| problem.v_dim(128)));
    add("d256", "d256v256", causal(300, 320, 256));
    add("d576", "d576v512", causal(150, 200, 576));
    add("d512_k_as_v", "d576v512", causal(150, 200, 512).with(|problem| problem.k_as_v(true)));

    let k_as_v = |problem: Problem| problem.k_as_v(true);
    add("d128_2cta", "_pair", Case::single(900, 300, 128));
    add("d128_2cta_k_as_v", "_pair", Case::single(450, 700, 128).with(k_as_v));
    add("d128_2cta_causal", "_pair", Case::dense(&[(250, 700)], 4, 128).kv_heads(1).mask(Mask::Causal));
    add("d128_2cta_window", "_pair", Case::dense(&[(160, 900)], 6, 128).kv_heads(1).mask(Mask::Window(500)));
    let d192 = Case::dense(&[(250, 700)], 4, 192).kv_heads(1).mask(Mask::Causal);
    add("d192_v128_2cta", "_pair", d192.with(|problem| problem.v_dim(128)));
    add("d256_2cta", "_pair", Case::single(450, 300, 256));
    add("d256_2cta_causal", "_pair", causal(450, 500, 256));

    // One token's heads lie in both CTAs. With 24 heads the third token's do, and the last rows are padding.
    let mla = |lengths: &[_], heads, dim, page| Case::paged(lengths, heads, dim, page).kv_heads(1).with(k_as_v);
    add("d576_2cta", "folded_pair", mla(&[(1, 420), (1, 3), (1, 370)], 128, 576, 64));
    add("d576_2cta_causal", "folded_pair", mla(&[(19, 330)], 24, 576, 3).mask(Mask::Causal));
    add("d512_2cta_window", "folded_pair", mla(&[(23, 400)], 16, 512, 16).mask(Mask::Window(200)));

    // A page table this wide leaves no room to repack the keys.
    let fp8 = |queries, keys, dim| {
        let case = Case::paged(&[(queries, keys)], 1, dim, 64).max_pages(1 << 14).mask(Mask::Causal);
        case.with(|problem| problem.format(Format::Fp8))
    };
    add("d128_fp8", "_converted", fp8(300, 520, 128));
    add("d256_fp8", "_converted", fp8(300, 320, 256));
    add("d576_fp8", "_converted", fp8(150, 200, 576).with(k_as_v));

    // Lists of odd and even numbers of blocks, so that a pair's copiers change turns.
    let pool = |format| Case::listed(format, 64, 420, true);
    let listed = |heads, dim, format| Case::gathered(&[(7, 300)], heads, dim, pool(format), None);
    add("listed_2cta_plain", "d512_m128_n64_folded_pair", listed(128, 512, Format::Plain));
    add("listed_2cta_fp8", "d512_m128_n64_folded_pair", listed(128, 512, Format::Fp8V4));
    add("listed_2cta_d576", "d576_m128_n64_folded_pair", listed(128, 576, Format::Plain));
    add("listed_plain", "d512_m64_n64_folded", listed(64, 512, Format::Plain));
    let two_formats = Case::gathered(&[(7, 300)], 64, 512, pool(Format::Fp8V4), Some(pool(Format::Plain)));
    add("listed_two_formats", "d512_m64_n64_folded", two_formats);
    // With 64 heads and a last block of 128 keys that is mostly empty, the folded kernel would be priced lower.
    let fuller = Case::listed(Format::Fp8V4, 64, 500, true);
    for (heads, kernel) in [(12, "m16_n128_fp8"), (32, "m32_n128_fp8"), (64, "m64_n128_fp8")] {
        add(&format!("listed_fp8_{heads}_heads"), kernel, Case::gathered(&[(7, 300)], heads, 512, fuller, None));
    }
    let window = |queries, heads, dim| {
        let lengths = [(queries, 300)];
        Case::gathered(&lengths, heads, dim, Case::window(&lengths, Format::Plain, 64, 150), None)
    };
    add("window", "d576_m64_n64_folded", window(20, 16, 576));
    add("window_2cta_d576", "d576_m128_n64_folded_pair", window(19, 24, 576));
    // The third token's heads lie in both CTAs.
    add("window_2cta", "d512_m128_n64_folded_pair", window(19, 24, 512));
    // With the operands swapped a tile's tokens are its columns, and each hides other keys.
    let lengths = [(4, 900), (3, 140)];
    let [recent, entries] =
        [Case::window(&lengths, Format::Fp8V4, 64, 150), Case::compressed(&lengths, Format::Fp8V4, 2, 4)];
    add("window_fp8", "m32_n128_fp8", Case::gathered(&lengths, 8, 512, recent, Some(entries)));

    // In f16 so many keys are summed in two segments, and each CTA of the pair adds up its own rows.
    let long = Case::dense(&[(1, 33_000)], 66, 512).kv_heads(1).dtype(DType::F16).with(|it| it.k_as_v(true).splits(1));
    let test = move |target: &Target| check(&target.varied(first_seed, 2)?, "folded_pair", &long);
    suite.test("segments_2cta", test).needs(&[Arch::Sm100]);
}

/// The sizes choose `kernel` on a simulator. A GPU has more SMs, and may be better served by another.
fn check(target: &Target, kernel: &str, case: &Case) -> Outcome {
    let plan = target.plan(case)?;
    let is_chosen = plan.kernel_names().any(|name| name.contains(kernel));
    ensure!(is_chosen || target.kind.is_gpu(), "the case does not choose a kernel with `{kernel}`: {plan:?}");
    target.check(case).map(drop)
}
