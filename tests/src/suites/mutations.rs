//! The simulator can fail: each of these edits to the shipped PTX must end in a report, or in wrong numbers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fmha::{Arch, Simulator};

use crate::harness::{Case, Outcome, Suite, Target, TargetKind, ensure};

/// A change to every instruction that starts with some text.
#[derive(Clone, Copy)]
enum Edit {
    Drop,
    /// Replaces this text, in those that have it.
    Replace(&'static str, &'static str),
    /// Passes an operand, counted from the last, through an instruction such as `xor.b32` with a constant.
    Operand(usize, &'static str, i64),
    /// Flips these bits of the last 64-bit operand, which in an MMA describes B.
    Descriptor(i64),
}

/// A name, the instructions and their edit, and words of which the failure must have one.
type Mutation = (&'static str, &'static str, Edit, &'static [&'static str]);

const RACE: &[&str] = &["Race:"];
const FENCE: &[&str] = &["MissingFence:"];
const DEADLOCK: &[&str] = &["Deadlock:"];
/// How a broken protocol shows first depends on the order of warps.
const DISORDER: &[&str] = &["Race:", "Deadlock:", "Barrier:"];
/// Operands come from the wrong place, which may also be in use.
const WRONG: &[&str] = &["tolerance", "Race:"];

const WGMMA: &str = "wgmma.mma_async";
const TCGEN05_MMA: &str = "tcgen05.mma";

/// For the architectures with TMA.
const PIPELINE: &[Mutation] = &[
    ("phase_flipped", "mbarrier.try_wait", Edit::Operand(0, "xor.b32", 1), DISORDER),
    ("too_many_bytes", "mbarrier.arrive.expect_tx", Edit::Operand(0, "add.u32", 16), DEADLOCK),
    ("too_few_bytes", "mbarrier.arrive.expect_tx", Edit::Operand(0, "shr.u32", 1), DISORDER),
    ("arrival_count_raised", "mbarrier.init", Edit::Operand(0, "add.u32", 1), DEADLOCK),
    ("arrivals_dropped", "mbarrier.arrive.shared", Edit::Drop, DEADLOCK),
    ("first_barrier_dropped", "bar.sync 0", Edit::Drop, &["Barrier:", "Race:"]),
    ("proxy_fence_dropped", "fence.proxy.async", Edit::Drop, FENCE),
    ("store_wait_dropped", "cp.async.bulk.wait_group", Edit::Drop, RACE),
    ("launch_wait_dropped", "griddepcontrol.wait", Edit::Drop, RACE),
    ("registers_not_given_up", "setmaxnreg.dec", Edit::Drop, &["Registers:"]),
];

const SM90: &[Mutation] = &[
    ("wgmma_wait_dropped", "wgmma.wait_group", Edit::Drop, RACE),
    ("wgmma_wait_loosened", "wgmma.wait_group", Edit::Replace("aligned 1", "aligned 2"), RACE),
    ("wgmma_commit_dropped", "wgmma.commit_group", Edit::Drop, RACE),
    ("wgmma_fence_dropped", "wgmma.fence", Edit::Drop, FENCE),
    ("named_arrival_dropped", "bar.arrive", Edit::Drop, DEADLOCK),
    ("descriptor_reserved_bit", WGMMA, Edit::Descriptor(1 << 46), &["Descriptor:"]),
    ("descriptor_swizzle_changed", WGMMA, Edit::Descriptor(3 << 62), WRONG),
    ("descriptor_stride_changed", WGMMA, Edit::Descriptor(3 << 37), WRONG),
    ("v_not_transposed", WGMMA, Edit::Replace("1, 1, 1", "1, 1, 0"), WRONG),
];

const SM100: &[Mutation] = &[
    ("commit_dropped", "tcgen05.commit", Edit::Drop, DEADLOCK),
    ("load_wait_dropped", "tcgen05.wait::ld", Edit::Drop, RACE),
    ("store_wait_on_tensor_memory_dropped", "tcgen05.wait::st", Edit::Drop, RACE),
    ("fence_before_dropped", "tcgen05.fence::before", Edit::Drop, FENCE),
    ("fence_after_dropped", "tcgen05.fence::after", Edit::Drop, FENCE),
    ("left_allocated", "tcgen05.dealloc", Edit::Drop, &["TensorMemory:"]),
    ("wrong_lanes", "tcgen05.ld", Edit::Operand(0, "xor.b32", 32 << 16), &["TensorMemory:"]),
    ("descriptor_version_cleared", TCGEN05_MMA, Edit::Descriptor(1 << 46), &["Descriptor:"]),
    ("descriptor_swizzle_changed", TCGEN05_MMA, Edit::Descriptor(3 << 62), WRONG),
    ("reserved_bit_set", TCGEN05_MMA, Edit::Operand(1, "xor.b32", 1 << 6), &["Descriptor:"]),
    ("operand_negated", TCGEN05_MMA, Edit::Operand(1, "xor.b32", 1 << 13), WRONG),
];

const SM80: &[Mutation] = &[
    ("copy_wait_dropped", "cp.async.wait", Edit::Drop, RACE),
    ("copy_commit_dropped", "cp.async.commit_group", Edit::Drop, RACE),
    ("barriers_dropped", "bar.sync", Edit::Drop, RACE),
    ("matrix_misaligned", "ldmatrix", Edit::Operand(0, "xor.b32", 8), &["Misaligned:"]),
    ("v_not_transposed", "ldmatrix", Edit::Replace(".trans", ""), WRONG),
];

impl Edit {
    /// The statement that stands for `guard` and `instruction`.
    fn apply(self, guard: &str, instruction: &str) -> String {
        match self {
            Self::Drop => String::new(),
            Self::Replace(from, to) => format!("{guard}{};", instruction.replace(from, to)),
            Self::Descriptor(bits) => {
                let from_last = instruction.rsplit(',').position(|operand| operand.contains("%rd"));
                Self::Operand(from_last.expect("an MMA has a descriptor"), "xor.b64", bits).apply(guard, instruction)
            }
            Self::Operand(from_last, operation, constant) => {
                let operand = instruction.rsplit(',').nth(from_last).expect("the instruction has that operand");
                let name = operand.trim_matches([' ', '[', ']']).split('+').next().unwrap_or_default().trim();
                let (before, after) = instruction.split_at(operand.as_ptr().addr() - instruction.as_ptr().addr());
                let (bits, after) = (&operation[operation.len() - 2..], after.replacen(name, "mutant", 1));
                format!("{{ .reg .b{bits} mutant; {operation} mutant, {name}, {constant}; {guard}{before}{after}; }}")
            }
        }
    }
}

fn mutate(mut ptx: &str, start: &str, edit: Edit) -> String {
    let mut mutated = String::new();
    while let Some(at) = ptx.match_indices(start).map(|(at, _)| at).find(|at| !ptx[..*at].ends_with('.')) {
        let statement = ptx[..at].rfind([';', '{', ':', '\n']).map_or(0, |end| end + 1);
        let end = at + ptx[at..].find(';').expect("instructions end");
        mutated += &ptx[..statement];
        mutated += &edit.apply(&ptx[statement..at], &ptx[at..end]);
        ptx = &ptx[end + 1..];
    }
    mutated + ptx
}

/// Enough for every ring to go round, since one SM takes all tiles in turn.
fn case() -> Case {
    Case::dense(&[(256, 640)], 2, 128).with(|problem| problem.splits(1))
}

fn caught(target: &Target, (_, start, edit, signs): Mutation) -> Outcome {
    let changed = Arc::new(AtomicBool::new(false));
    let notice = Arc::clone(&changed);
    let simulator = Simulator::new(target.arch).sm_count(1).rewrite_ptx(move |_, ptx| {
        let mutated = mutate(&ptx, start, edit);
        notice.fetch_or(mutated != ptx, Ordering::Relaxed);
        mutated
    });
    let outcome = Target { device: simulator.open()?, ..target.clone() }.check(&case());
    ensure!(changed.load(Ordering::Relaxed), "the kernels have no `{start}` to change");
    let Err(failure) = outcome else { return Err("the mutation went unnoticed".into()) };
    let message = failure.message().unwrap_or_default();
    ensure!(signs.iter().any(|sign| message.contains(sign)), "expected one of {signs:?}, but got: {message}");
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test("unchanged", |target| target.varied(0, 1)?.check(&case()).map(drop)).only(|kind| !kind.is_gpu());
    let mut add = |mutations: &[Mutation], targets: fn(TargetKind) -> bool| {
        for &mutation in mutations {
            suite.test(mutation.0, move |target| caught(target, mutation)).only(targets);
        }
    };
    add(PIPELINE, |kind| matches!(kind, TargetKind::Simulator(Arch::Sm90 | Arch::Sm100)));
    add(SM90, |kind| kind == TargetKind::Simulator(Arch::Sm90));
    add(SM100, |kind| kind == TargetKind::Simulator(Arch::Sm100));
    add(SM80, |kind| kind == TargetKind::Simulator(Arch::Sm80));
}
