//! Every kernel that ships is run, and is right.

use std::collections::BTreeSet;

use fmha::{DType, Format, Keys, Mask, Merge, Plan, Problem, Queries, Selection, TwoProducts};

use super::append::{self, AppendCase};
use super::compress::{self, CompressCase};
use super::founding::{blackwell_diagnostics, two_products};
use super::index_topk::{self, IndexCase};
use super::merge::{self, MergeCase};
use crate::harness::{Case, Data, Hidden, Outcome, Ranges, Suite, Target, ensure, share_out};

const DTYPES: [DType; 2] = [DType::Bf16, DType::F16];

/// Parts of the names of the small kernels, and of the diagnostics that have no softmax.
const NOT_ATTENTION: [&str; 10] = [
    "_plan_",
    "_combine_",
    "_repack_",
    "_repair_",
    "_merge_",
    "_append_",
    "_norm_rope_",
    "_compress_",
    "_index_",
    "_products",
];
/// This tile pays only where a cluster shares its keys, which a fixed number of splits rules out.
const CLUSTER: &str = "sm90_sparse_decode_bf16_d512_m64";

/// Parts of the names of the kernels that leave ALiBi and `bias` to others. Those others are in `modifiers::long_tiles`.
const WITHOUT_BIAS: &[&str] =
    &["_sparse", "_m3x64", "d64v64_m2x64", "d96v96", "d128v128_m2x64", "d192v192", "d256v256_m2x64", "x128_n128_fp8"];

type Check<'a> = Box<dyn Fn() -> Outcome + Sync + 'a>;

pub fn register(suite: &mut Suite) {
    suite.test("each_is_run", each_is_run);
    suite.test("each_rescales", |target| {
        each_runs(target, &[CLUSTER], |case| several_tiles(case).data(Data::Rising).with(|problem| problem.splits(1)))
    });
    suite.test("each_masks_and_leaves_unnormalised", |target| {
        each_runs(target, &[], |case| {
            let mask = if is_gathered(&case) { Mask::None } else { Mask::Causal };
            several_tiles(case).mask(mask).with(|problem| problem.unnormalised(true))
        })
    });
    suite.test("each_narrows", |target| {
        each_runs(target, &["_sparse", "d64v64_m3x64"], |case| match is_gathered(&case) {
            true => case,
            // Under `key_ranges` an FP8 `q` is widened, which would leave the kernels with FP8 products out.
            false if case.problem.fp8_queries => case.with(|problem| problem.chunk(350)),
            false => case.key_ranges(Ranges::Documents(300)).with(|problem| problem.chunk(350)),
        })
    });
    suite.test("each_adds_a_bias", |target| {
        each_runs(target, WITHOUT_BIAS, |case| match is_gathered(&case) {
            true => case,
            false => case.alibi().bias(DType::F32, [true, false, true], Hidden::Scattered),
        })
    });
    suite.test("each_takes_logical_indices", each_takes_logical_indices);
    suite.test("each_splits", |target| {
        each_runs(target, &[CLUSTER], |case| case.with(|problem| problem.splits(2).sink(true)))
    });
}

fn each_takes_logical_indices(target: &Target) -> Outcome {
    each_runs(target, &["_dense_", "sm90_decode_", "sm90_mla_bf16", "_f16_"], |mut case| {
        if let Keys::Gathered { pool, .. } = &mut case.problem.keys
            && let Selection::Listed { topk, lens } = pool.selection
        {
            *pool = Case::logical(&case.lengths, pool.format, pool.page_size, topk, lens);
        }
        case
    })
}

fn is_gathered(case: &Case) -> bool {
    matches!(case.problem.keys, Keys::Gathered { .. })
}

fn several_tiles(mut case: Case) -> Case {
    if !is_gathered(&case) {
        (case.problem.heads, case.problem.kv_heads) = (3 * case.problem.heads, 3);
    }
    case
}

/// Checks, for each attention kernel, the first changed case of the grid that chooses it. Only those that are `excused`
/// may go unreached. A case has few SMs where it can, so that a CTA meets several tiles.
fn each_runs(target: &Target, excused: &[&str], change: impl Fn(Case) -> Case) -> Outcome {
    let mut unreached: BTreeSet<_> = target.arch.kernel_names()?.into_iter().collect();
    unreached.retain(|name| !NOT_ATTENTION.iter().chain(excused).any(|part| name.contains(part)));
    let (planner, mut cases) = (target.varied(0, 132)?, Vec::new());
    for case in grid().map(change).flat_map(|case| [case.clone().with(|problem| problem.max_sms(2)), case]) {
        if planner.plan(&case).is_ok_and(|plan| plan.kernel_names().filter(|&name| unreached.remove(name)).count() > 0)
        {
            cases.push(case);
        }
    }
    ensure!(unreached.is_empty(), "no case of the grid chooses these kernels: {unreached:#?}");
    share_out(cases.len(), |n| target.varied(n as u64, 132)?.check(&cases[n]).map(drop))
}

/// Plans a wide grid of operations, and checks each that is the first to choose some kernel.
fn each_is_run(target: &Target) -> Outcome {
    let (device, arch) = (&target.device, target.arch);
    let mut unreached: BTreeSet<_> = arch.kernel_names()?.into_iter().collect();
    ensure!(!unreached.is_empty(), "there are no kernels for {arch}");
    let mut is_new = |plan: fmha::Result<Plan>| {
        plan.is_ok_and(|plan| plan.kernel_names().filter(|&name| unreached.remove(name)).count() > 0)
    };
    let planners = [target.varied(0, device.sm_count())?, target.varied(0, 132)?];
    let mut checks: Vec<Check> = Vec::new();
    for (planner, case) in planners.iter().flat_map(|planner| grid().map(move |case| (planner, case))) {
        if is_new(case.problem.arch(arch).plan(&planner.device)) {
            checks.push(Box::new(move || target.varied(0, planner.device.sm_count())?.check(&case).map(drop)));
        }
    }
    for dtype in DTYPES {
        for case in [64, 512].map(|v_dim| MergeCase::new(Merge::new(dtype, 3, 5, 2, v_dim))) {
            if is_new(case.merge.arch(arch).plan(device)) {
                checks.push(Box::new(move || merge::check(target, &case)));
            }
        }
        for case in [Format::Plain, Format::Fp8, Format::Fp8V4, Format::Fp8V32].map(|it| AppendCase::new(dtype, it)) {
            if is_new(case.append.arch(arch).plan(device)) {
                checks.push(Box::new(move || append::check(target, &case)));
            }
        }
    }
    let entries = CompressCase::new(4, Format::Fp8V4, &[&[9]]);
    if is_new(entries.operation(&[9]).arch(arch).plan(device)) {
        checks.push(Box::new(move || compress::check(target, &entries)));
    }
    let of_format = |format| [2, 1].map(|queries| IndexCase::paged(format, &[(queries, 1200)], 64, 20).splits(2));
    for case in index_topk::FORMATS.into_iter().flat_map(|(_, format)| of_format(format)) {
        if is_new(case.index.arch(arch).plan(device)) {
            checks.push(Box::new(move || index_topk::check(target, &case).map(drop)));
        }
    }
    for diagnostic in blackwell_diagnostics().into_iter().map(|named| named.1).chain([TwoProducts::new()]) {
        if is_new(diagnostic.arch(arch).plan(device)) {
            checks.push(Box::new(move || two_products(target, diagnostic)));
        }
    }
    share_out(checks.len(), |n| checks[n]())?;
    ensure!(unreached.is_empty(), "no operation of the grid chooses these kernels: {unreached:#?}");
    Ok(())
}

fn grid() -> impl Iterator<Item = Case> {
    attention().chain(gathered()).flat_map(|case| DTYPES.map(|dtype| case.clone().dtype(dtype)))
}

/// From the cheapest shapes to the dearest.
fn attention() -> impl Iterator<Item = Case> {
    // Sequences, queries in each, keys in each, and heads.
    const SHAPES: [[usize; 4]; 10] = [
        [1, 1, 400, 4],
        [1, 3, 400, 5],
        [1, 6, 400, 5],
        [1, 12, 400, 5],
        [1, 25, 400, 5],
        [1, 250, 400, 1],
        [1, 1, 3000, 1],
        [1, 512, 512, 1],
        [2, 1536, 1536, 1],
        [1, 2048, 2048, 24],
    ];
    const DIMS: [[usize; 2]; 9] =
        [[32, 32], [64, 64], [96, 96], [128, 128], [192, 128], [192, 192], [256, 256], [512, 512], [576, 512]];
    const OPTIONS: [fn(Problem) -> Problem; 10] = [
        |problem| problem,
        |problem| problem.mask(Mask::Causal),
        |problem| problem.k_as_v(true),
        |problem| problem.format(Format::Fp8),
        |problem| problem.format(Format::Fp8).fp8_queries(true),
        |problem| problem.transposed_v(true),
        |problem| problem.batch_invariant(true),
        |problem| problem.transposed_v(true).batch_invariant(true),
        |problem| problem.softcap(20.0),
        |problem| problem.key_ranges(true),
    ];
    let sizes = SHAPES.into_iter().flat_map(|shape| DIMS.map(|dims| (shape, dims)));
    let cases = sizes.flat_map(|([batch, queries, keys, heads], [dim, v_dim])| {
        let lengths = vec![(queries, keys); batch];
        [Case::dense(&lengths, heads, dim), Case::paged(&lengths, heads, dim, 3), Case::paged(&lengths, heads, dim, 64)]
            .map(|case| case.kv_heads(1).with(|problem| problem.v_dim(v_dim)))
    });
    cases.flat_map(|case| OPTIONS.map(|option| case.clone().with(option)))
}

fn gathered() -> impl Iterator<Item = Case> {
    let rows = [
        (128, Format::Plain),
        (512, Format::Plain),
        (512, Format::Fp8V4),
        (512, Format::Fp8V41),
        (576, Format::Plain),
        (576, Format::Fp8V32),
    ];
    let shapes = [1, 5, 20, 600].into_iter().flat_map(|queries| [8, 16, 24, 32, 64, 128].map(|heads| (queries, heads)));
    let cases =
        shapes.flat_map(move |shape| rows.map(|row| (shape, row))).flat_map(|((queries, heads), (dim, format))| {
            let lengths = [(queries, 600)];
            let listed = |topk| Case::listed(format, 64, topk, false);
            let pools = [listed(200), Case::window(&lengths, format, 64, 200), listed(30)];
            pools.map(|pool| Case::gathered(&lengths, heads, dim, pool, None))
        });
    // The plan goes by the room for tokens. Few of them are there, as racecheck takes seconds for each.
    let mut in_clusters = Case::gathered(&[(2, 0)], 64, 512, Case::listed(Format::Fp8V4, 64, 600, false), None);
    in_clusters.problem.queries = Queries::Ragged { batch: 1, total: 40, max_len: 40 };
    // Hopper leaves only V4.1's records beside V4's to its Ampere kernel.
    let [first, extra] = [Format::Fp8V4, Format::Fp8V41].map(|format| Case::listed(format, 64, 100, false));
    cases
        .chain([in_clusters, Case::gathered(&[(2, 0)], 16, 512, first, Some(extra))])
        .flat_map(|case| [false, true].map(|invariant| case.clone().with(|problem| problem.batch_invariant(invariant))))
}
