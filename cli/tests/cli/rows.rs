//! `norm-rope`, `append` and `compress`.

use std::fs;

use crate::support::{CASE, Case, RESULT, Run, Tensor, run_in};

fn run(case: &Case, command: &str) -> Run {
    run_in(|folder| fs::write(folder.join(CASE), case.file()).unwrap(), &format!("{command} {CASE} -o {RESULT}"))
}

/// Position 0 does not turn, and position 1 is a quarter turn.
fn table() -> Case {
    Case(Default::default()).with("rope_table", Tensor::new("F32", &[2, 64], |at| f64::from(at[0] == at[1] / 32)))
}

fn queries() -> Case {
    table().with("x", Tensor::new("BF16", &[2, 3, 128], |_| 4.0)).ints("positions", &[2], &[0, 7])
}

/// Pages of 3 rows, which at 584 bytes are no multiple of 16.
fn pool(bytes: usize) -> Tensor {
    Tensor::new("U8", &[2, 3, 1, bytes], |_| 7.0)
}

fn rows(bytes: usize) -> Case {
    let case = table().with("k", pool(bytes)).with("new_k", Tensor::noise("BF16", &[2, 1, 512], 1));
    case.ints("slots", &[2], &[4, -1]).ints("positions", &[2], &[1, 0])
}

fn tokens() -> Case {
    let noise = [("kv", &[1, 6, 256][..]), ("gate", &[1, 6, 256]), ("bias", &[4, 256]), ("state", &[1, 8, 512])];
    let case = (0..)
        .zip(noise)
        .fold(table(), |case, (seed, (name, shape))| case.with(name, Tensor::noise("F32", shape, seed)));
    case.with("pool", pool(68)).ints("kv_lens", &[1], &[17]).ints("page_table", &[1, 2], &[1, 0])
}

#[test]
fn norm_rope_gives_rows_or_codes() {
    for device in ["reference", "sim90"] {
        let out = run(&queries(), &format!("norm-rope --check --device {device}")).succeeded().tensor("out").floats();
        assert_eq!([out[64], out[3 * 128], out[3 * 128 + 64], out[3 * 128 + 65]], [1.0, 1.0, -1.0, 1.0]);

        let command = format!("norm-rope --no-norm --quantise fp8 --no-pow2-scale --check --device {device}");
        let quantised = run(&queries(), &command).succeeded().says("out: 0 of 768 bytes differ");
        assert_eq!((&quantised.tensor("out").dtype[..], quantised.tensor("out").bytes[0]), ("F8_E4M3", 0x7E));
        assert_eq!(quantised.tensor("out_scale").floats(), [4.0 / 448.0; 6]);
    }
    run(&queries(), "norm-rope --eps 0.5 --hadamard --quantise fp4 --check --device sim80").succeeded();
}

#[test]
fn append_to_an_mla_cache_in_two_tensors() {
    let of = |shape: &[usize], value| Tensor::new("BF16", shape, move |_| value);
    let case = Case(Default::default()).ints("slots", &[1], &[1]);
    let case = case.with("k", of(&[1, 2, 1, 512], 0.0)).with("new_k", of(&[1, 1, 512], 1.0));
    let case = case.with("k_rope", of(&[1, 2, 1, 64], 0.0)).with("new_k_rope", of(&[1, 1, 64], 2.0));
    let result = run(&case, "append --check --device sim90").succeeded();
    assert_eq!(result.tensor("k").floats(), [[0.0; 512], [1.0; 512]].concat());
    assert_eq!(result.tensor("k_rope").floats(), [[0.0; 64], [2.0; 64]].concat());
    run(&case.without("k_rope"), "append").refused("`k_rope` is missing");
}

#[test]
fn append_changes_its_slot_alone() {
    for (bytes, flags) in [(584, ""), (528, "--interleaved")] {
        let k = run(&rows(bytes), &format!("append --check --device sim90 {flags}")).succeeded().tensor("k");
        assert_eq!((k.shape, k.bytes.len()), (pool(bytes).shape, 6 * bytes));
        assert!(k.bytes[..3 * bytes + 512].iter().all(|&byte| byte == 7) && k.bytes != pool(bytes).bytes);
    }
}

#[test]
fn append_skips_an_i64_slot_outside_the_cache() {
    let append = |case: Case| run(&case, "append --check --device sim90").succeeded().tensor("k");
    let narrow = append(rows(584).with("slots", Tensor::list("I32", &[2], &[4.0, -1.0])));
    assert_eq!(append(rows(584).ints("slots", &[2], &[4, (1 << 32) + 1])), narrow);
}

#[test]
fn an_fp8_cache_of_288_channels_is_no_pool_of_288_bytes() {
    let cache = Case(Default::default()).with("k_scale", Tensor::list("F32", &[1], &[1.0]));
    let new = cache.clone().with("k", pool(288)).with("new_k", Tensor::new("BF16", &[1, 1, 288], |_| 2.0));
    let k = run(&new.ints("slots", &[1], &[0]), "append --check --device sim90").succeeded().tensor("k");
    let case = cache.with("k", k).with("q", Tensor::noise("BF16", &[2, 1, 2, 288], 0)).ints("kv_lens", &[2], &[1, 0]);
    assert_eq!(run(&case, "run --check --device sim90").succeeded().tensor("out").floats()[..576], [2.0; 576]);
}

#[test]
fn compress_gives_the_pool_and_the_state() {
    let [reference, simulated] = ["reference", "sim100"].map(|device| {
        run(&tokens(), &format!("compress --compress-ratio 4 --check --device {device}")).succeeded().says("worst row")
    });
    assert_eq!(simulated.tensor("state"), reference.tensor("state"));
    // Position 16 is the call's last token, and row 0 of the ring.
    assert_eq!(simulated.tensor("state").floats()[..256], tokens().0["kv"].floats()[5 * 256..]);
    assert_ne!(simulated.tensor("pool"), pool(68));
}

#[test]
fn bad_cases_are_refused() {
    let weight = Tensor::noise("F32", &[128], 0);
    run(&queries().with("weight", weight), "norm-rope --no-norm").refused("a weight needs the norm");
    run(&queries().with("x", Tensor::noise("F32", &[2, 3, 128], 0)), "norm-rope").refused("`x` must be bf16");
    run(&queries().ints("positions", &[1], &[0]), "norm-rope").refused("ask for [2]");
    run(&queries(), "norm-rope --eps -1").refused("not negative");
    run(&rows(584), "append --interleaved").refused("528 or 288");
    run(&rows(584).without("positions"), "append").refused("`rope_table` has no part");
    run(&rows(584).without("slots"), "append").refused("`slots` is missing");
    run(&tokens(), "compress --compress-ratio 0").refused("512 or 128 channels");
    run(&tokens().with("state", Tensor::noise("F32", &[1, 6, 512], 0)), "compress --compress-ratio 4")
        .refused("7 rows");
    run(&tokens().with("q", pool(1)), "compress --compress-ratio 4").refused("unknown tensor `q`");
}
