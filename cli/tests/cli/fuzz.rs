//! Damaged case files. Each gives a result or a refusal, and never a panic, a fault in a kernel or a huge allocation.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose other cases.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::support::{Case, Run, Tensor, run_file};

#[rustfmt::skip]
const NAMES: &[&str] = &[
    "q", "k", "v", "sink", "sink_bias", "kv_lens", "page_table", "cu_seqlens_q", "cu_seqlens_k", "k_scale", "v_scale",
    "q_scale",
    "indices", "topk_lens", "extra_k", "extra_indices", "extra_topk_lens", "extra_page_table", "positions", "rope_table",
    "key_ranges", "bias", "alibi_slopes",
];
const DTYPES: &[&str] = &["BF16", "F16", "F32", "F64", "I32", "I64", "U8", "F8_E4M3", "F8_E5M2", "BOOL"];
const EXTENTS: &[usize] = &[0, 0, 1, 1, 2, 3, 64, 584, 1 << 24, (1 << 31) - 1, 1 << 32, 1 << 62, usize::MAX];
const VALUES: &[f64] = &[0.0, 1.0, 2.0, 5.0, -1.0, 2_147_483_647.0, -1e18, f64::INFINITY, f64::NAN];
#[rustfmt::skip]
const FLAGS: &[&str] = &[
    "", "", "", "--layout=bhtd", "--dtype=f16", "--transposed-v", "--unnormalised", "--splits=16777216", "--causal",
    "--n-comp=18446744073709551615", "--band=18446744073709551615,0", "--max-sms=1",
];

/// A good case of each kind, with the flags that it needs.
fn seeds() -> Vec<(Case, &'static str)> {
    let keys = |q: &[usize], kv: &[usize]| Case::random("BF16", q, kv);
    let paged =
        keys(&[2, 1, 2, 64], &[3, 2, 1, 64]).ints("page_table", &[2, 2], &[2, 0, 1, -1]).ints("kv_lens", &[2], &[3, 2]);
    let pools = keys(&[1, 2, 2, 512], &[2, 2, 1, 512])
        .without("v")
        .with("extra_k", Tensor::new("U8", &[1, 3, 1, 584], |_| 60.0));
    let listed = pools.clone().ints("indices", &[1, 2, 1], &[3, 0]).ints("extra_indices", &[1, 2, 1], &[1, -1]);
    let tables =
        pools.ints("page_table", &[1, 2], &[1, 0]).ints("extra_page_table", &[1, 1], &[0]).ints("kv_lens", &[1], &[4]);
    vec![
        (keys(&[2, 3, 2, 64], &[2, 5, 1, 64]).with("sink", Tensor::noise("F32", &[2], 0)), ""),
        (
            keys(&[3, 2, 64], &[5, 2, 64]).ints("cu_seqlens_q", &[3], &[0, 1, 3]).ints(
                "cu_seqlens_k",
                &[3],
                &[0, 3, 5],
            ),
            "",
        ),
        (paged.clone(), ""),
        (paged.without("v").with("k", Tensor::new("F8_E4M3", &[3, 2, 1, 64], |_| 60.0)), ""),
        (listed.ints("topk_lens", &[1, 2], &[1, 0]), ""),
        (
            tables.with("rope_table", Tensor::noise("F32", &[2, 64], 0)).ints("positions", &[1, 2], &[0, 1]),
            "--window=2 --compress-ratio=2",
        ),
    ]
}

#[derive(Debug, Clone)]
enum Damage {
    Remove,
    CopyTo(&'static str),
    Retype(&'static str),
    Fill(f64),
    DropDimension(Index),
    AddDimension(Index, usize),
    Resize(Index, usize),
    /// In every tensor, so that the shapes may still agree.
    ResizeAll(Index, usize),
}

fn damage() -> impl Strategy<Value = Damage> {
    let extent = || (any::<Index>(), select(EXTENTS));
    prop_oneof![
        Just(Damage::Remove),
        select(NAMES).prop_map(Damage::CopyTo),
        select(DTYPES).prop_map(Damage::Retype),
        select(VALUES).prop_map(Damage::Fill),
        any::<Index>().prop_map(Damage::DropDimension),
        extent().prop_map(|(at, extent)| Damage::AddDimension(at, extent)),
        extent().prop_map(|(at, extent)| Damage::Resize(at, extent)),
        extent().prop_map(|(at, extent)| Damage::ResizeAll(at, extent)),
    ]
}

/// A tensor with data to fit its shape, unless that would be large.
fn remade(dtype: &str, shape: &[usize]) -> Tensor {
    let elements = shape.iter().try_fold(1_usize, |product, &extent| product.checked_mul(extent));
    Tensor::new(dtype, &[elements.filter(|&elements| elements < 1 << 16).unwrap_or(1)], |_| 1.0).shaped(shape)
}

fn apply(mut case: Case, victim: Index, damage: &Damage) -> Case {
    let name = case.0.keys().nth(victim.index(case.0.len())).unwrap().clone();
    let Tensor { dtype, mut shape, .. } = case.0[&name].clone();
    let rank = shape.len();
    match *damage {
        Damage::Remove if case.0.len() > 1 => return case.without(&name),
        Damage::CopyTo(other) => return case.clone().with(other, case.0[&name].clone()),
        Damage::Retype(dtype) => return case.with(&name, remade(dtype, &shape)),
        Damage::Fill(value) => {
            let one = Tensor::list(&dtype, &[], &[value]).bytes;
            case.0
                .get_mut(&name)
                .unwrap()
                .bytes
                .chunks_mut(one.len())
                .for_each(|element| element.copy_from_slice(&one));
            return case;
        }
        Damage::AddDimension(at, extent) => shape.insert(at.index(rank + 1), extent),
        Damage::DropDimension(at) if rank > 0 => drop(shape.remove(at.index(rank))),
        Damage::Resize(at, extent) if rank > 0 => shape[at.index(rank)] = extent,
        Damage::ResizeAll(at, extent) if rank > 0 => {
            let old = shape[at.index(rank)];
            for tensor in case.0.values_mut().filter(|tensor| tensor.shape.contains(&old)) {
                let shape: Vec<_> = tensor.shape.iter().map(|&its| if its == old { extent } else { its }).collect();
                *tensor = remade(&tensor.dtype, &shape);
            }
            return case;
        }
        _ => {}
    }
    case.with(&name, remade(&dtype, &shape))
}

fn is_orderly(run: Run) {
    assert!(!run.stderr.contains("simulator:") && !run.stderr.contains("memory"), "{}", run.stderr);
    match run.status {
        Some(0) => assert_eq!(run.tensor("out").shape.len(), run.tensor("lse").shape.len() + 1),
        _ => run.refused("error: "),
    }
}

fn config() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    ProptestConfig {
        rng_seed: if config.rng_seed == RngSeed::Random { RngSeed::Fixed(0) } else { config.rng_seed },
        ..config
    }
}

#[test]
fn the_seeds_are_good() {
    seeds().iter().for_each(|(case, flags)| drop(case.run(&format!("--device=sim90 --check {flags}")).succeeded()));
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn damaged_tensors(
        seed: Index,
        damages in prop::collection::vec((any::<Index>(), damage()), 1..4),
        flag in select(FLAGS),
        device in select(&["reference", "sim90"][..]),
    ) {
        let (case, flags) = seed.get(&seeds()).clone();
        let case = damages.iter().fold(case, |case, (victim, damage)| apply(case, *victim, damage));
        is_orderly(case.run(&format!("--device={device} --check {flags} {flag}")));
    }

    #[test]
    fn damaged_bytes(
        seed: Index,
        edits in prop::collection::vec((0..500_usize, prop_oneof![any::<u8>(), select(&b"0123456789-,[]{}\""[..])]), 0..3),
        end in prop::option::weighted(0.2, any::<Index>()),
    ) {
        let (case, flags) = seed.get(&seeds()).clone();
        let mut bytes = case.file();
        edits.iter().for_each(|&(at, byte)| bytes[at] = byte);
        bytes.truncate(end.map_or(usize::MAX, |end| end.index(bytes.len())));
        is_orderly(run_file(&bytes, &format!("--device=reference --check {flags}")));
    }
}
