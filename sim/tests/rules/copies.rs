//! mbarriers, `cp.async`, TMA and clusters.

use fmha_sim::Arch;
use fmha_sim::FaultKind::*;

use crate::Kernel;

/// Word `column` of a row of the matrix.
fn word(row: u32, column: u32) -> u32 {
    (64 * row + 2 * column) * 0x1_0001 + 0x1_0000
}

/// Word `at` of a swizzled box that starts at `first_row`, with zeros for the rows that the matrix lacks.
fn swizzled(first_row: i32, at: u32) -> u32 {
    let row = u32::try_from(first_row + at as i32 / 32).ok().filter(|row| *row < 64);
    row.map_or(0, |row| word(row, (at % 32) ^ (at / 32 * 4)))
}

/// Loads a box, reads it, and then loads another over it.
const LOAD: Kernel = Kernel { arch: Arch::Sm90, threads: 256, ctas: 1, body: "
    @%first mbarrier.init.shared::cta.b64 [%bar], 1; bar.sync 0;
    @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], 1024;
    @%first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%smem], [%map, {0, 16}], [%bar];
    WAIT(%bar, 0) mad.lo.u32 %r1, %t, 4, %smem; ld.shared.u32 %r0, [%r1]; st.global.u32 [%out], %r0;
    bar.sync 1; @!%first ret;
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], 1024;
    cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%smem], [%map, {0, 24}], [%bar];
    WAIT(%bar, 1)" };

#[test]
fn tma_swizzles_and_fills_with_zeros() {
    for row in [16, -3, 60, -100] {
        Kernel { body: &LOAD.body.replace("{0, 16}", &format!("{{0, {row}}}")), ..LOAD }.gives(|at| swizzled(row, at));
    }
    let shifted = |at: u32| if (at % 32) ^ (at / 32 * 4) < 4 { 0 } else { swizzled(0, at) - 0x8_0008 };
    Kernel { body: &LOAD.body.replace("{0, 16}", "{-8, 0}"), ..LOAD }.gives(shifted);
}

#[test]
fn a_load_must_be_awaited_and_its_buffer_free() {
    LOAD.reports(("WAIT(%bar, 0)", ""), Race, "cp.async.bulk.tensor");
    LOAD.reports(("WAIT(%bar, 1)", ""), Race, "exits without having awaited");
    LOAD.reports(("bar.sync 1;", "bar.sync 1; ld.shared.u32 %r7, [%r1];"), Race, "`ld.shared.u32 %r7, [%r1]`");
    LOAD.reports(("bar.sync 1;", "st.shared.u32 [%r1], 0; bar.sync 1;"), MissingFence, "fence.proxy.async");
}

#[test]
fn mbarriers_count_arrivals_and_bytes() {
    LOAD.reports(("[%bar], 1024", "[%bar], 1040"), Deadlock, "lacking 0 of 1 arrivals and 16 bytes");
    LOAD.reports(("[%bar], 1024", "[%bar], 1008"), Deadlock, "-16 bytes");
    LOAD.reports(("[%bar], 1;", "[%bar], 2;"), Deadlock, "waiting for parity 0 of the mbarrier at shared offset 32768");
    LOAD.reports(("[%bar], 1;", "[%bar], 0;"), Barrier, "cannot count 0");
    LOAD.reports(("WAIT(%bar, 0)", "WAIT(%bar, 2)"), Barrier, "neither 0 nor 1");
    LOAD.reports(("WAIT(%bar, 0)", "WAIT(%bar+8, 0)"), Barrier, "no mbarrier is initialised");
    LOAD.reports(("bar.sync 0;", ""), Barrier, "initialis");
    LOAD.reports(("bar.sync 1;", "bar.sync 1; st.shared.u32 [%bar], 0;"), Barrier, "holds an mbarrier");
    LOAD.reports(("bar.sync 1;", "bar.sync 1; mbarrier.arrive.shared.b64 _, [%bar], 2;"), Barrier, "too many");
}

#[test]
fn each_phase_is_awaited_before_the_next_arrival() {
    let body = "@!%first bra END; mbarrier.init.shared.b64 [%bar], 1; mbarrier.arrive.shared.b64 _, [%bar];
        WAIT(%bar, 0) mbarrier.arrive.shared.b64 _, [%bar]; END: st.u32 [%out], 1;";
    for arch in [Arch::Sm90, Arch::Sm100] {
        let kernel = Kernel { arch, body, ..LOAD };
        kernel.gives(|_| 1);
        kernel.reports(("WAIT(%bar, 0)", ""), Barrier, "nobody has awaited");
    }
}

#[test]
fn tma_operands_are_checked() {
    LOAD.reports(("[%smem], [%map", "[%smem+64], [%map"), Misaligned, "multiple of 128");
    LOAD.reports(("[%smem], [%map", "[%smem+33792], [%map"), OutOfBounds, "lie outside");
    LOAD.reports(("{0, 16}", "{4, 16}"), Misaligned, "column 4");
    LOAD.reports(("[%map,", "[%data,"), TensorMap, "does not point");
    let flat = LOAD.body.replacen("tensor.2d", "tensor.1d", 1);
    Kernel { body: &flat, ..LOAD }.reports(("{0, 16}", "{0}"), TensorMap, "rank 2");
}

const STORE: Kernel = Kernel {
    arch: Arch::Sm90,
    threads: 256,
    ctas: 1,
    body: "
    mad.lo.u32 %r1, %t, 4, %smem; st.shared.u32 [%r1], 0; fence.proxy.async.shared::cta; bar.sync 0; @!%first ret;
    cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 60}], [%smem];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
    st.shared.u32 [%smem], 1; ld.global.u32 %r0, [%data+8188]; st.global.u32 [%out], %r0;",
};

#[test]
fn a_store_is_clipped_and_lands_late() {
    let (words, matrix) = STORE.run(0).unwrap();
    assert!(matrix.into_iter().eq((0..4096).map(|at| if at < 60 * 64 { at } else { 0 })));
    assert_eq!(words[0], word(63, 31));
    assert_eq!(Kernel { body: &STORE.body.replace(".read", ""), ..STORE }.run(0).unwrap().0[0], 0);
}

#[test]
fn a_store_needs_its_fence_and_its_wait() {
    STORE.reports(("fence.proxy.async.shared::cta;", ""), MissingFence, "fence.proxy.async");
    STORE.reports(("bar.sync 0;", ""), Race, "cp.async.bulk.tensor");
    STORE.reports(("read 0", "read 1"), Race, "earlier read");
    STORE.reports(("cp.async.bulk.commit_group;", ""), Race, "earlier read");
    STORE.reports(("{0, 60}", "{0, -1}"), TensorMap, "a store starts at");
}

const COPY: Kernel = Kernel {
    arch: Arch::Sm80,
    threads: 64,
    ctas: 1,
    body: "
    @%first mbarrier.init.shared.b64 [%bar], 64; bar.sync 0;
    mad.lo.u32 %r1, %t, 16, %smem; mad.wide.u32 %rd1, %t, 128, %data; and.b32 %r2, %t, 16;
    cp.async.cg.shared.global [%r1], [%rd1], 16, %r2;
    cp.async.commit_group; cp.async.wait_group 0; bar.sync 1;
    xor.b32 %r1, %r1, 512; ld.shared.u32 %r0, [%r1+12]; st.global.u32 [%out], %r0;",
};

#[test]
fn cp_async_fills_with_zeros_and_must_be_awaited() {
    let expected = |thread: u32| if thread & 16 == 0 { 0 } else { word(thread ^ 32, 3) };
    COPY.gives(expected);
    COPY.reports(("wait_group 0", "wait_group 1"), Race, "cp.async.cg");
    COPY.reports(("bar.sync 1;", ""), Race, "cp.async.cg");
    let groups = "cp.async.commit_group; cp.async.wait_group 0; bar.sync 1;";
    let body = COPY.body.replace(groups, "cp.async.mbarrier.arrive.noinc.shared.b64 [%bar]; WAIT(%bar, 0)");
    Kernel { body: &body, ..COPY }.gives(expected);
    Kernel { body: &body, ..COPY }.reports(("[%bar], 64", "[%bar], 65"), Deadlock, "lacking 1 of 65");
}

/// One CTA loads a box for both. Each also writes its rank to the other.
const CLUSTER: Kernel = Kernel {
    arch: Arch::Sm90,
    threads: 256,
    ctas: 2,
    body: "
    @%first mbarrier.init.shared::cta.b64 [%bar], 2; barrier.cluster.arrive; barrier.cluster.wait;
    @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], 1024;
    setp.eq.u32 %p0, %r98, 0; mov.b16 %h0, 3;
    @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [%smem], [%map, {0, 8}], [%bar], %h0;
    xor.b32 %r2, %rank, 1; mapa.shared::cluster.u32 %r3, %smem, %r2; mapa.shared::cluster.u32 %r4, %bar, %r2;
    @%first st.shared::cluster.u32 [%r3+1024], %rank; @%first mbarrier.arrive.shared::cluster.b64 _, [%r4];
    WAIT(%bar, 0) mad.lo.u32 %r1, %t, 4, %smem; ld.shared.u32 %r0, [%r1]; ld.shared.u32 %r5, [%smem+1024];
    add.u32 %r0, %r0, %r5; st.global.u32 [%out], %r0;",
};

#[test]
fn ctas_of_a_cluster_reach_each_other() {
    CLUSTER.gives(|thread| swizzled(8, thread % 256) + 1 - thread / 256);
    CLUSTER.reports(("barrier.cluster.arrive; barrier.cluster.wait;", "bar.sync 0;"), Barrier, "initialis");
    CLUSTER.reports(("barrier.cluster.arrive;", ""), Barrier, "no arrival");
    CLUSTER.reports(("%h0, 3", "%h0, 1"), Deadlock, "of CTA [1, 0, 0]");
    CLUSTER.reports(("%h0, 3", "%h0, 7"), OutOfBounds, "cluster of 2");
    CLUSTER.reports(("_, [%r4]", "_, [%bar]"), Race, "CTA");
    CLUSTER.reports(("[%smem+1024]", "[%r3+1024]"), OutOfBounds, "not in this CTA's");
}

#[test]
fn an_asynchronous_store_arrives_with_its_bytes() {
    let body = "
    @%first mbarrier.init.shared::cta.b64 [%bar], 1; barrier.cluster.arrive; barrier.cluster.wait;
    @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], 2048; mad.lo.u32 %r1, %t, 8, %smem;
    xor.b32 %r2, %rank, 1; mapa.shared::cluster.u32 %r3, %r1, %r2; mapa.shared::cluster.u32 %r4, %bar, %r2;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%r3], {%t, %rank}, [%r4];
    WAIT(%bar, 0) ld.shared.v2.u32 {%r0, %r5}, [%r1]; add.u32 %r0, %r0, %r5; st.global.u32 [%out], %r0;";
    let kernel = Kernel { body, ..CLUSTER };
    kernel.gives(|thread| thread % 256 + 1 - thread / 256);
    kernel.reports(("WAIT(%bar, 0)", ""), Race, "st.async");
    kernel.reports(("[%bar], 2048", "[%bar], 2056"), Deadlock, "8 bytes");
    kernel.reports(("[%r4];", "[%bar];"), Barrier, "another CTA");
}

#[test]
fn a_cta_must_outlive_its_peers_accesses() {
    for access in ["ld.shared::cluster.u32 %r0, [%r3+2048];", "@%first mbarrier.arrive.shared::cluster.b64 _, [%r4+8];"]
    {
        let second = "@%first mbarrier.init.shared::cta.b64 [%bar+8], 1;";
        let body = format!("{second} {}\n{access} barrier.cluster.arrive; barrier.cluster.wait; ret;", CLUSTER.body);
        let kernel = Kernel { body: &body, ..CLUSTER };
        kernel.run(0).unwrap();
        kernel.reports(("barrier.cluster.arrive; barrier.cluster.wait; ret;", ""), Race, "exit");
    }
}

#[test]
fn relaxed_signals_need_fences() {
    let body = "@%first mbarrier.init.shared.b64 [%bar], 1; bar.sync 0; @!%first bra READ;
        st.shared.u32 [%smem], 7; fence.release.sync_restrict::shared::cta.cluster;
        mbarrier.arrive.relaxed.cluster.shared.b64 _, [%bar];
        READ: mbarrier.try_wait.parity.relaxed.cluster.shared.b64 %p0, [%bar], 0; @!%p0 bra READ;
        fence.acquire.sync_restrict::shared::cluster.cluster; ld.shared.u32 %r0, [%smem]; st.u32 [%out], %r0;";
    let kernel = Kernel { body, ..LOAD };
    kernel.gives(|_| 7);
    kernel.reports(("fence.release", "fence.acquire"), Race, "st.shared");
    kernel.reports(("fence.acquire", "fence.release"), Race, "st.shared");
}

#[test]
fn plain_bytes_are_copied_in_bulk() {
    let body = LOAD.body.replacen(".tensor.2d", "", 1).replace("[%map, {0, 16}]", "[%data+128], 1024");
    let kernel = Kernel { body: &body, ..LOAD };
    kernel.gives(|at| word(1, at));
    kernel.reports(("128], 1024", "128], 1020"), Misaligned, "1020 bytes");
    kernel.reports(("%data+128", "%data+8176"), OutOfBounds, "offset 8176");
}

#[test]
fn a_pairs_loads_may_signal_one_barrier() {
    let body = "
    @%first mbarrier.init.shared::cta.b64 [%bar], 1; barrier.cluster.arrive; barrier.cluster.wait;
    setp.eq.u32 %p0, %r98, 0; @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [%bar], 2048;
    and.b32 %r1, %bar, 0xFEFFFFFF; mul.lo.u32 %r2, %rank, 8;
    @%first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2
        [%smem], [%map, {0, %r2}], [%r1];
    @!%p0 bra READ; WAIT(%bar, 0) READ: barrier.cluster.arrive; barrier.cluster.wait;
    mad.lo.u32 %r1, %t, 4, %smem; ld.shared.u32 %r0, [%r1]; st.global.u32 [%out], %r0;";
    let pair = Kernel { arch: Arch::Sm100, body, ..CLUSTER };
    pair.gives(|thread| swizzled(thread as i32 / 256 * 8, thread % 256));
    pair.reports((".cta_group::2", ""), Barrier, "another CTA");
}
