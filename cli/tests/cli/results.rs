//! Good input.

use std::f64::consts::LN_2;
use std::fs;

use safetensors::SafeTensors;

use crate::support::{CASE, Case, RESULT, Tensor, noise, run_in};

const DEVICES: [&str; 4] = ["reference", "sim80", "sim90", "sim100"];

#[track_caller]
fn holds(case: &Case, flags: &str, rows: &[(f32, f32)]) {
    for device in DEVICES {
        let run = case.run(&format!("--device {device} --check {flags}")).succeeded();
        run.says(&format!("device: {device}")).says("check: passed").holds(rows);
    }
}

#[test]
fn masks() {
    let masks = [
        ("", [(3.0, 5.0), (3.0, 5.0)]),
        ("--causal", [(2.5, 4.0), (3.0, 5.0)]),
        ("--window=2", [(3.5, 2.0), (4.5, 2.0)]),
        ("--band=1,1", [(4.0, 3.0), (4.5, 2.0)]),
        ("--band 2,1 --causal", [(3.0, 3.0), (4.0, 3.0)]),
        ("--n-comp=1 --causal", [(1.5, 2.0), (2.0, 3.0)]),
        ("--n-comp=2 --swa-len=1 --splits=2 --batch-invariant", [(2.0, 3.0), (2.0, 3.0)]),
    ];
    masks.iter().for_each(|(flags, rows)| holds(&Case::probe(2, 5), flags, rows));
    holds(&Case::probe(3, 1), "--causal", &[(0.0, 0.0), (0.0, 0.0), (1.0, 1.0)]);
    holds(&Case::probe(1, 0), "", &[(0.0, 0.0)]);
}

/// A long row is split among the SMs, unless there is only one.
#[test]
fn max_sms() {
    let run = |flags: &str| Case::probe(1, 4000).run(&format!("--device=sim90 --check {flags}")).succeeded();
    run("").says("combine");
    assert!(!run("--max-sms=1").says("check: passed").stdout.contains("combine"));
}

#[test]
fn scores_and_sinks() {
    let probe = || Case::probe(1, 2);
    holds(&probe().with("sink", Tensor::list("BF16", &[1], &[0.0])), "", &[(1.0, 2.0)]);
    let biased = probe().with("sink_bias", Tensor::list("F32", &[], &[LN_2]));
    holds(&biased, "--n-comp=1", &[(5.0 / 3.0, 3.0)]);
    // The products are 0 and 1.
    let ones = probe().with("q", Tensor::new("BF16", &[1, 1, 1, 64], |_| 1.0));
    let ones = ones.with("k", Tensor::new("BF16", &[1, 2, 1, 64], |index| index[1] as f64 / 64.0));
    holds(&ones, &format!("--scale -{LN_2}"), &[(4.0 / 3.0, 1.5)]);
    holds(&ones, &format!("--scale=100 --softcap={LN_2}"), &[(5.0 / 3.0, 3.0)]);
}

#[test]
fn chunks_ranges_and_biases() {
    let probe = || Case::probe(2, 5);
    holds(&probe(), "--chunk=2", &[(3.5, 2.0), (5.0, 1.0)]);
    holds(&probe().ints("key_ranges", &[2, 2], &[1, 1 << 40, 3, -1]), "--causal", &[(3.0, 3.0), (0.0, 0.0)]);
    holds(&probe().with("bias", Tensor::list("BOOL", &[5], &[1.0, 0.0, 0.0, 0.0, 1.0])), "", &[(3.0, 2.0); 2]);
    let bias = Tensor::list("F64", &[1, 1, 1, 2], &[0.0, LN_2]);
    holds(&Case::probe(1, 2).with("bias", bias), "", &[(5.0 / 3.0, 3.0)]);
    holds(&Case::probe(1, 2).with("alibi_slopes", Tensor::list("F32", &[1], &[LN_2])), "", &[(5.0 / 3.0, 1.5)]);
}

#[test]
fn sources_of_keys() {
    let (q, rows) = (Tensor::new("BF16", &[3, 1, 64], |_| 0.0), |case: &Case, name| case.0[name].clone());
    let dense = Case::probe(1, 8);
    holds(&dense.clone().ints("kv_lens", &[], &[3]), "", &[(2.0, 3.0)]);
    holds(&dense.clone().with("k", rows(&dense, "v")).without("v"), "", &[(4.5, 8.0)]);
    let transposed = Case::probe(1, 5).with("v", Tensor::new("BF16", &[1, 1, 64, 5], |index| (index[3] + 1) as f64));
    holds(&transposed, "--transposed-v", &[(3.0, 5.0)]);

    let reshaped = |shape: &[usize]| {
        ["k", "v"].iter().fold(dense.clone(), |case, name| case.with(name, rows(&dense, name).shaped(shape)))
    };
    let ragged = reshaped(&[8, 1, 64]).with("q", q.clone()).ints("cu_seqlens_q", &[3], &[0, 1, 2]);
    holds(&ragged.ints("cu_seqlens_k", &[3], &[0, 2, 8]), "", &[(1.5, 2.0), (5.5, 6.0), (0.0, 0.0)]);
    let paged =
        reshaped(&[4, 2, 1, 64]).with("q", q).ints("cu_seqlens_q", &[3], &[0, 1, 3]).ints("kv_lens", &[2], &[1, 6]);
    let paged = paged.ints("page_table", &[2, 3], &[3, -1, 1 << 40, -1, 0, 1]);
    holds(&paged, "--window=2", &[(7.0, 1.0), (2.5, 2.0), (3.5, 2.0)]);

    let lists = paged.without("page_table").ints("page_offsets", &[3], &[1, 2, 5]);
    let lists = lists.ints("page_indices", &[5], &[9, 3, -1, 0, 1]);
    holds(&lists, "--window=2", &[(7.0, 1.0), (2.5, 2.0), (3.5, 2.0)]);
    lists.clone().ints("kv_lens", &[2], &[3, 6]).run("").refused("sequence 0 too few pages");
    let lists = lists.without("kv_lens").ints("last_page_lens", &[2], &[2, 1]);
    holds(&lists, "--window=2", &[(7.5, 2.0), (1.5, 2.0), (2.5, 2.0)]);
    lists.run("").refused("`page_indices` holds -1 at [2]");
    lists.clone().ints("last_page_lens", &[2], &[3, 1]).run("").refused("`last_page_lens` holds 3");
    lists.ints("page_offsets", &[3], &[2, 1, 5]).run("").refused("must not descend");
}

/// The rotary channels alone make the products 0 and 1.
#[test]
fn mla_in_two_tensors() {
    let case = |tokens: usize, rope: &[usize]| {
        Case(Default::default())
            .with("q", Tensor::new("BF16", &[1, 512], |_| 0.0))
            .with("q_rope", Tensor::new("BF16", &[1, 64], |_| 1.0))
            .with("k", Tensor::new("BF16", &[1, rope[1], rope[2], 512], |index| (index[tokens] + 1) as f64))
            .with("k_rope", Tensor::new("BF16", rope, |index| index[tokens] as f64 / 64.0))
    };
    holds(&case(1, &[1, 2, 1, 64]), &format!("--scale={LN_2}"), &[(5.0 / 3.0, 3.0)]);
    holds(&case(2, &[1, 1, 2, 64]), &format!("--scale={LN_2} --layout=bhtd"), &[(5.0 / 3.0, 3.0)]);
    case(1, &[1, 2, 1, 32]).run("").refused("`k_rope`");
}

/// e4m3's 1, 2, 4 and 8.
fn power_of_two(exponent: usize) -> f64 {
    (0x38 + 8 * exponent) as f64
}

#[test]
fn an_fp8_cache() {
    let cache = |dtype| Tensor::new(dtype, &[1, 3, 1, 64], |index| power_of_two(index[1]));
    holds(&Case::probe(1, 3).with("k", cache("F8_E4M3")).with("v", cache("F8_E4M3")), "", &[(7.0 / 3.0, 3.0)]);
    let scaled = Case::probe(1, 3)
        .with("k", cache("U8"))
        .with("v", cache("U8"))
        .with("k_scale", Tensor::list("F32", &[], &[9.0]));
    holds(&scaled.with("v_scale", Tensor::list("F32", &[1], &[3.0])), "", &[(7.0, 3.0)]);
}

#[test]
fn fp8_products() {
    let cache = || Tensor::new("F8_E4M3", &[1, 3, 1, 64], |index| power_of_two(index[1]));
    let case = || Case::probe(1, 3).with("k", cache()).with("v", cache());
    holds(&case().with("q", Tensor::new("F8_E4M3", &[1, 1, 1, 64], |_| 0.0)), "", &[(7.0 / 3.0, 3.0)]);
    // Only its scale of 0 makes this `q` weigh the keys alike.
    let scaled = case().with("q", Tensor::new("U8", &[1, 1, 1, 64], |_| power_of_two(0)));
    holds(&scaled.with("q_scale", Tensor::list("F32", &[], &[0.0])), "", &[(7.0 / 3.0, 3.0)]);
}

/// Two pages of 3 rows of 584 bytes, which is no multiple of 16. Slot `n` holds `2^n`.
fn pool_of_584() -> Tensor {
    let page = |page: usize| {
        let slots = 3 * page..3 * page + 3;
        let rope = |slot: usize| fmha::bf16::from_f32((1 << slot) as f32).to_le_bytes().repeat(64);
        let data = slots.clone().flat_map(move |slot| [vec![0x38; 448], rope(slot)].concat());
        data.chain(slots.flat_map(|slot| [127 + slot as u8; 8]))
    };
    Tensor { dtype: "U8".into(), shape: vec![2, 3, 1, 584], bytes: (0..2).flat_map(page).collect() }
}

/// One page of two rows, with these bytes and these numbers of bytes for each row's codes and scales.
fn pool_of_v41([codes, scales]: [([u8; 2], usize); 2], interleaved: bool) -> Tensor {
    let [[a, b], [c, d]] = [codes, scales].map(|(bytes, count)| bytes.map(|byte| vec![byte; count]));
    let bytes = if interleaved { [a, c, b, d] } else { [a, b, c, d] }.concat();
    Tensor { dtype: "U8".into(), shape: vec![1, 2, 1, codes.1 + scales.1], bytes }
}

#[test]
fn v41_records() {
    let case = Case::probe(1, 1).without("v").with("q", Tensor::new("BF16", &[1, 1, 1, 512], |_| 0.0));
    for (interleaved, flags) in [(false, ""), (true, "--interleaved")] {
        // Rows of 1 and 2 * 4, and entries of 1 and -3 * 1.5.
        let rows = pool_of_v41([([0x38, 0x40], 512), ([127, 129], 16)], interleaved);
        let entries = pool_of_v41([([0x22, 0xDD], 256), ([0x38, 0x3C], 32)], interleaved);
        let case = case.clone().with("k", rows).ints("indices", &[1, 1, 2], &[0, 1]);
        holds(&case.with("extra_k", entries).ints("extra_indices", &[1, 1, 2], &[1, 0]), flags, &[(1.375, 4.0)]);
    }
    case.with("k", pool_of_584()).ints("indices", &[1, 1, 1], &[0]).run("--interleaved").refused("528 or 288");
}

#[test]
fn sparse_keys() {
    let plain = Tensor::new("BF16", &[4, 16, 1, 512], |index| (16 * index[0] + index[1] + 1) as f64);
    let case = Case::probe(1, 1).without("v").with("q", Tensor::new("BF16", &[1, 1, 1, 512], |_| 0.0));
    let listed = case.clone().with("k", plain.clone()).ints("indices", &[1, 1, 5], &[3, 5, 64, -1, (1 << 32) + 1]);
    holds(&listed, "", &[(5.0, 2.0)]);
    holds(&listed.clone().with("k", plain.shaped(&[64, 512])), "", &[(5.0, 2.0)]);
    holds(&listed.clone().ints("page_table", &[1, 1], &[2]), "", &[(37.0, 2.0)]);
    let two = listed.with("extra_k", pool_of_584()).ints("extra_indices", &[1, 1, 3], &[4, 4, 0]);
    holds(&two.ints("extra_topk_lens", &[1, 1], &[2]), "", &[(10.5, 4.0)]);

    let window = case.with("k", pool_of_584()).ints("page_table", &[1, 2], &[-1, 0]).ints("kv_lens", &[1], &[6]);
    holds(&window, "--window=2", &[(3.0, 2.0)]);
    let csa = window.clone().with("extra_k", pool_of_584()).ints("extra_indices", &[1, 1, 5], &[2, 3, 6, 9, -1]);
    holds(&csa, "--window=2", &[(4.5, 4.0)]);
    holds(&csa.ints("extra_page_table", &[1, 3], &[1, 0, 2]), "--window=2", &[(9.75, 4.0)]);
    let both = window.with("extra_k", pool_of_584()).ints("extra_page_table", &[1, 1], &[1]);
    holds(&both, "--window=2 --compress-ratio=3", &[(7.5, 4.0)]);
    let turned = Tensor::new("F32", &[2, 64], |index| f64::from(index[1] / 32 == index[0]));
    let out = both
        .with("rope_table", turned)
        .ints("positions", &[1, 1], &[1])
        .run("--window=2 --compress-ratio=3 --device=sim90");
    assert_eq!(out.succeeded().tensor("out").floats()[447..450], [7.5, 7.5, -7.5]);
}

#[test]
fn files_as_people_save_them() {
    const FLAGS: &str = "--device=sim90 --causal";
    let random = |dtype| Case::random(dtype, &[1, 5, 4, 64], &[1, 9, 2, 64]);
    let plain = random("BF16").run(FLAGS).succeeded();
    assert_eq!((plain.tensor("out").shape, plain.tensor("lse").shape), (vec![1, 5, 4, 64], vec![1, 5, 4]));
    assert_eq!((plain.tensor("out").dtype, plain.tensor("lse").dtype), ("BF16".into(), "F32".into()));

    let renamed =
        Case(["KEY", "Query", "value"].map(String::from).into_iter().zip(random("BF16").0.into_values()).collect());
    assert_eq!(renamed.run(FLAGS).result, plain.result);
    for dtype in ["F16", "F32", "F64"] {
        assert_eq!(random(dtype).run(&format!("{FLAGS} --dtype=bf16")).result, plain.result);
    }
    assert_eq!(random("F16").run(FLAGS).tensor("out").dtype, "F16");

    let unbatched = |(name, tensor): (String, Tensor)| (name, Tensor { shape: tensor.shape[1..].to_vec(), ..tensor });
    let run = Case(random("BF16").0.into_iter().map(unbatched).collect()).run(FLAGS);
    assert_eq!(run.tensor("out"), plain.tensor("out").shaped(&[5, 4, 64]));
    assert_eq!(run.tensor("lse"), plain.tensor("lse").shaped(&[5, 4]));
    assert_eq!(Case::random("BF16", &[5, 64], &[9, 64]).run(FLAGS).tensor("lse").shape, [5]);
}

#[test]
fn head_major_files_give_head_major_results() {
    let plain = Case::random("BF16", &[2, 5, 4, 64], &[2, 9, 2, 64]);
    let turned = plain.0.iter().zip([1, 0, 2]).map(|((name, tensor), seed)| {
        let shape = [0, 2, 1, 3].map(|dimension| tensor.shape[dimension]);
        (name.clone(), Tensor::new("BF16", &shape, |at| noise(seed, &[at[0], at[2], at[1], at[3]])))
    });
    let (turned, plain) =
        (Case(turned.collect()).run("--device=sim90 --layout=bhtd --check"), plain.run("--device=sim90"));
    let (out, lse, row) =
        (plain.tensor("out").floats(), plain.tensor("lse").floats(), |at: &[usize]| (at[0] * 5 + at[2]) * 4 + at[1]);
    let turned = turned.succeeded();
    assert_eq!(turned.tensor("out"), Tensor::new("BF16", &[2, 4, 5, 64], |at| out[row(at) * 64 + at[3]].into()));
    assert_eq!(turned.tensor("lse"), Tensor::new("F32", &[2, 4, 5], |at| lse[row(at)].into()));
}

#[test]
fn partial_results() {
    for device in DEVICES {
        let run = Case::probe(1, 4).run(&format!("--device={device} --unnormalised --check")).succeeded();
        assert_eq!(run.tensor("out"), Tensor::new("F32", &[1, 1, 1, 64], |_| 10.0));
        assert_eq!((run.tensor("row_max").floats(), run.tensor("row_sum").floats()), (vec![0.0], vec![4.0]));
        assert_eq!(Case::probe(1, 4).run(&format!("--device={device} --row-max")).tensor("row_max").floats(), [0.0]);
    }
}

#[test]
fn no_queries_give_empty_results() {
    for (q, kv) in [([0, 3, 2, 64], [0, 5, 2, 64]), ([2, 0, 2, 64], [2, 5, 2, 64])] {
        assert_eq!(Case::random("BF16", &q, &kv).run("--device=sim90 --check").succeeded().tensor("out").shape, q);
    }
}

#[test]
fn a_failed_check_names_its_row_and_keeps_the_result() {
    // The last query's scores are finite in f64, and not in f32.
    let q = Tensor::new("BF16", &[1, 3, 1, 64], |index| if index[1] == 2 { 1e30 } else { 0.0 });
    let case = Case::probe(3, 4).with("q", q).with("k", Tensor::new("BF16", &[1, 4, 1, 64], |_| 1e30));
    let run = case.run("--device=sim90 --check").says("worst row [0, 2, 0]").says("FAILED");
    assert_eq!((run.status, run.tensor("out").floats()[0]), (Some(1), 2.5));
}

#[test]
fn a_right_nan_or_infinity_passes_the_check() {
    let with = |name, value: f64| {
        Case::probe(1, 1).with(name, Tensor::new("BF16", &[1, 1, 1, 64], |at| if at[3] == 5 { value } else { 1.0 }))
    };
    for device in DEVICES {
        let out = |case: Case, flags| {
            let run = case.run(&format!("--device={device} --check {flags}")).succeeded();
            format!("{:?}", &run.says("check: passed").tensor("out").floats()[4..7])
        };
        assert_eq!(out(with("v", f64::NAN), ""), "[1.0, NaN, 1.0]");
        assert_eq!(out(with("v", f64::NEG_INFINITY), ""), "[1.0, -inf, 1.0]");
        assert_eq!(out(with("q", f64::NAN), ""), "[NaN, NaN, NaN]");
        assert_eq!(out(with("k", f64::NAN), "--unnormalised"), "[NaN, NaN, NaN]");
    }
}

#[test]
fn the_result_has_a_version_and_goes_through_a_link() {
    let prepare = |folder: &std::path::Path| {
        fs::write(folder.join(CASE), Case::probe(1, 4).file()).unwrap();
        std::os::unix::fs::symlink(RESULT, folder.join("link")).unwrap();
    };
    let run = run_in(prepare, &format!("run {CASE} -o link --device=reference")).succeeded();
    let (_, header) = SafeTensors::read_metadata(&run.result).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["fmha_result_version"], "1");
}

#[test]
fn the_example_is_checked_and_says_where_it_ran() {
    let has_no_gpu = matches!(fmha::Device::open("cuda"), Err(fmha::Error::NoDevice(_)));
    let place = if has_no_gpu { "device: sim90" } else { "device: cuda:0" };
    run_in(|_| {}, "run --example").succeeded().says(place).says("check: passed");
    run_in(|_| {}, "run --example --causal --dtype=f16 --device=sim90 --sm80").succeeded().says("kernel: sm80_");
}

#[test]
fn diagnose_finds_every_architecture_right() {
    for (device, diagnostics) in [("sim80", 1), ("sim90", 1), ("sim100", 4)] {
        let run = run_in(|_| {}, &format!("diagnose --device={device}")).succeeded();
        assert_eq!(run.stdout.matches(": right").count(), diagnostics, "{}", run.stdout);
    }
}

#[test]
fn info_needs_no_gpu() {
    run_in(|_| {}, "info --kernels").succeeded().says("cuda:0").says("  sm90_dense_bf16").says("never on Blackwell");
}
