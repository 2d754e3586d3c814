//! Divergence, exchanges within a warp, named barriers and ordinary memory accesses.

use fmha_sim::Arch;
use fmha_sim::FaultKind::*;

use crate::Kernel;

fn kernel(threads: u32, body: &str) -> Kernel<'_> {
    Kernel { arch: Arch::Sm90, threads, ctas: 1, body }
}

#[test]
fn lanes_exchange_values() {
    let check = |program: &str, expected: fn(u32) -> u32| {
        kernel(32, &format!("setp.lt.u32 %p0, %t, 5; {program}; st.u32 [%out], %r0;")).gives(expected);
    };
    check("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1", |lane| lane ^ 5);
    check("shfl.sync.idx.b32 %r0, %t, 1, 0x1C1F, -1", |lane| lane / 4 * 4 + 1);
    check("shfl.sync.up.b32 %r0, %t, 3, 0, -1", |lane| if lane < 3 { lane } else { lane - 3 });
    check("vote.sync.ballot.b32 %r0, !%p0, -1", |_| !31);
    check("vote.sync.all.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1", |_| 0);
    check("redux.sync.add.u32 %r0, %t, -1", |_| 496);
    check("sub.u32 %r1, %t, 5; redux.sync.max.s32 %r0, %r1, -1", |_| 26);
    check("sub.u32 %r1, %t, 5; redux.sync.max.u32 %r0, %r1, -1", |_| u32::MAX);
    check("selp.b32 %r1, 0x7FC00000, %t, %p0; redux.sync.max.f32 %r0, %r1, -1", |_| 31);
    check("selp.b32 %r1, 0x7FC00000, %t, %p0; redux.sync.max.NaN.f32 %r0, %r1, -1", |_| 0x7FFF_FFFF);
    check("elect.sync _|%p1, -1; selp.u32 %r0, 1, 0, %p1", |lane| (lane == 0).into());
}

/// The loop's exit comes first in the text, and the lanes leave the loop one by one.
const UNEVEN_LOOP: &str = "
    mov.u32 %r0, 0; bra LOOP;
    DONE: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; bar.sync 0; st.u32 [%out], %r0; ret;
    ODD: add.u32 %r0, %r0, 1;
    LOOP: setp.ge.u32 %p0, %r0, %t; @%p0 bra DONE; bra ODD;";

#[test]
fn lanes_reconverge_whatever_the_order_of_blocks() {
    kernel(64, UNEVEN_LOOP).gives(|thread| thread ^ 1);
}

#[test]
fn branch_tables() {
    let body = "and.b32 %r1, %t, 1; TABLE: .branchtargets A, B; brx.idx %r1, TABLE;
        A: st.u32 [%out], 7; ret; B: st.u32 [%out], 9;";
    kernel(32, body).gives(|lane| 7 + 2 * (lane % 2));
    kernel(32, body).reports(("%t, 1", "%t, 3"), Trap, "past the table");
}

#[test]
fn a_lane_may_wait_for_another_of_its_warp() {
    let body = "@%first mbarrier.init.shared.b64 [%bar], 31; bar.sync 0; @%first bra ONE; bra REST;
        ONE: WAIT(%bar, 0) bra END; REST: mbarrier.arrive.shared.b64 _, [%bar]; END: st.u32 [%out], 1;";
    kernel(32, body).gives(|_| 1);
    kernel(32, &body.replace("@%first bra ONE; bra REST;", "@!%first bra REST;")).gives(|_| 1);
}

#[test]
fn an_aligned_instruction_needs_its_whole_warp() {
    let body = "@%first bra ONE; bar.warp.sync -1; bra END; ONE: bar.warp.sync -1; END: bar.sync 0; st.u32 [%out], 1;";
    let kernel = kernel(32, body);
    kernel.gives(|_| 1);
    kernel.reports(("ONE: bar.warp.sync -1", "ONE: bar.sync 0"), Diverged, "lanes 0x00000001 at line 11");
    kernel.reports(("END: bar", "END: @%first bar"), Diverged, "guard is false");
    kernel.reports(("END: bar.sync 0", "END: @%first ret; wgmma.fence.sync.aligned"), Diverged, "0xfffffffe are alive");
    kernel.reports(("bar.sync 0", "bar.sync %t"), Diverged, "disagree");
}

const EXCHANGE: &str = "
    mad.lo.u32 %r1, %t, 4, %smem; st.shared.u32 [%r1], %t;
    bar.sync 1, 64;
    xor.b32 %r2, %r1, 128; ld.shared.u32 %r0, [%r2];
    bar.sync 2, 64;
    st.shared.u32 [%r1], 0; st.global.u32 [%out], %r0;";

#[test]
fn warps_need_a_barrier_between_conflicting_accesses() {
    let kernel = kernel(64, EXCHANGE);
    kernel.gives(|thread| thread ^ 32);
    kernel.reports(("bar.sync 1, 64;", ""), Race, "`ld.shared.u32 %r0, [%r2]`");
    kernel.reports(("bar.sync 2, 64;", ""), Race, "`st.shared.u32 [%r1], 0`");
    kernel.reports(("bar.sync 1", "bar.arrive 1"), Race, "of CTA [0, 0, 0] at line");
}

#[test]
fn named_barriers_count_whole_warps_that_agree() {
    let kernel = kernel(64, EXCHANGE);
    kernel.reports(("1, 64", "1, 96"), Deadlock, "warps [0, 1] of CTA [0, 0, 0]:\n    waiting for barrier 1");
    kernel.reports(("1, 64", "1, 48"), Barrier, "whole warps");
    kernel.reports(("1, 64", "16, 64"), Barrier, "no barrier 16");
    kernel.reports(("bar.sync 1, 64", "mad.lo.u32 %r5, %warp, 32, 64; bar.sync 1, %r5"), Barrier, "already has");
    let apart = "setp.eq.u32 %p0, %warp, 0; @%p0 bar.sync 1, 64; @!%p0 bar.sync 1, 64";
    kernel.reports(("bar.sync 1, 64", apart), Diverged, "other warps wait for this aligned barrier");
    kernel.reports(("bar.sync 1, 64", "bar.arrive 1, 96; bar.arrive 1, 96"), Barrier, "second arrival");
}

#[test]
fn barriers_reduce_and_excuse_warps_that_exit() {
    let body = "st.u32 [%out], 0; setp.ge.u32 %p0, %t, 64; @%p0 ret;
        setp.eq.u32 %p0, %t, 40; bar.red.or.pred %p1, 0, %p0; selp.u32 %r0, 40, 1, %p1; st.u32 [%out], %r0;";
    kernel(96, body).gives(|thread| if thread < 64 { 40 } else { 0 });
    kernel(96, &body.replace("%t, 40", "%t, 70")).gives(|thread| (thread < 64).into());
}

#[test]
fn atomics_do_not_race() {
    let body = "@%first st.shared.u32 [%smem], 0; bar.sync 0; atom.shared.add.u32 %r1, [%smem], %t; bar.sync 1;
        ld.shared.u32 %r0, [%smem]; st.u32 [%out], %r0;";
    kernel(64, body).gives(|_| 2016);
    kernel(64, &body.replace("add.u32", "max.s32")).gives(|_| 63);
    kernel(64, body).reports(("bar.sync 0;", ""), Race, "atom.shared");
}

#[test]
fn accesses_are_in_bounds_and_aligned() {
    let kernel = kernel(64, EXCHANGE);
    kernel.reports(("[%out]", "[%out+4]"), OutOfBounds, "offset 256 of an allocation of 256 bytes");
    kernel.reports(("[%out]", "[%out+-4]"), OutOfBounds, "offset -4");
    kernel.reports(("[%out]", "[%rd1+1]"), OutOfBounds, "no allocation");
    kernel.reports(("[%out]", "[%out+2]"), Misaligned, "multiple of 4");
    kernel.reports(("[%r2]", "[%bar+64]"), OutOfBounds, "shared offset 32832");
    kernel.reports(("[%r2]", "[%smem+-4]"), OutOfBounds, "shared offset -4");
    kernel.reports(("u32 %r0, [%r2]", "v2.u32 {%r0, %r3}, [%r2]"), Misaligned, "multiple of 8");
}

#[test]
fn what_is_not_known_is_refused() {
    let kernel = kernel(64, EXCHANGE);
    kernel.reports(("xor.b32", "sad.u32"), Unsupported, "unknown instruction\n  at line 14");
    kernel.reports(("mad.lo", "mad.lo.cc"), Unsupported, "`cc`");
    kernel.reports(("%r1, 128", "%r1, 128, 1"), Unsupported, "extra operand");
    kernel.reports(("%r1, 128", "%pm0, 128"), Unsupported, "`%pm0`");
    kernel.reports(("bar.sync 1, 64", "bra NOWHERE"), Unsupported, "`NOWHERE`");
    kernel.reports(("bar.sync 1, 64", "trap"), Trap, "`trap`");
}

#[test]
fn an_endless_loop_is_reported() {
    let fault = kernel(32, "AGAIN: bra AGAIN;").run(0).unwrap_err();
    assert!(fault.kind() == Deadlock && fault.to_string().contains("`bra AGAIN`"), "{fault}");
}

#[test]
fn seeds_choose_different_orders() {
    let body = "@%first st.shared.u32 [%smem], 0; bar.sync 0; atom.shared.add.u32 %r0, [%smem], 1; st.u32 [%out], %r0;";
    let order = |seed| kernel(128, body).run(seed).unwrap().0;
    assert_eq!(order(1), order(1));
    assert!((0..32).map(order).collect::<std::collections::HashSet<_>>().len() > 8);
}

#[test]
fn a_programmatic_launch_awaits_the_one_before() {
    let body = "griddepcontrol.launch_dependents; @%first griddepcontrol.wait; bar.sync 0; st.u32 [%out], 1;";
    kernel(64, body).gives(|_| 1);
    kernel(64, body).reports(("bar.sync 0;", ""), Race, "before `griddepcontrol.wait`");
}

#[test]
fn reductions_need_a_barrier_before_they_are_read() {
    let body = "setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u32 [%smem], 5; bar.sync 0; red.shared.add.u32 [%smem], 1;
        bar.sync 1; ld.shared.u32 %r0, [%smem]; st.global.u32 [%out], %r0;";
    let kernel = kernel(128, body);
    kernel.gives(|_| 133);
    kernel.reports(("bar.sync 1;", ""), Race, "red.shared");
}
