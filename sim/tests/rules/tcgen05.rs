//! The rules of tensor memory and `tcgen05`. Layouts are checked by the calibration.

use fmha_sim::Arch;
use fmha_sim::FaultKind::*;

use crate::Kernel;

/// Multiplies matrices of ones, with A in tensor memory.
const PRODUCT: Kernel = Kernel {
    arch: Arch::Sm100,
    threads: 128,
    ctas: 1,
    body: "
    setp.eq.u32 %p0, %warp, 0; @%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%bar+8], 64;
    @%first mbarrier.init.shared.b64 [%bar], 1;
    mov.b32 %r9, 0x3F803F80; mad.lo.u32 %r8, %t, 16, %smem; st.shared.v4.b32 [%r8], {%r9, %r9, %r9, %r9};
    fence.proxy.async; SYNC
    ld.shared.u32 %r1, [%bar+8]; mad.lo.u32 %r2, %warp, 0x200000, %r1;
    tcgen05.st.sync.aligned.32x32b.x8.b32 [%r2+32], {%r9, %r9, %r9, %r9, %r9, %r9, %r9, %r9};
    tcgen05.wait::st.sync.aligned; tcgen05.fence::before_thread_sync; SYNC
    bfe.u32 %r7, %smem, 4, 14; cvt.u64.u32 %rd0, %r7; or.b64 %rd0, %rd0, 0xC000401000010000;
    setp.ne.u32 %p1, %r98, 0; @%p1 bra READ; tcgen05.fence::after_thread_sync;
    tcgen05.mma.cta_group::1.kind::f16 [%r1], [%r1+32], %rd0, 0x08040490, 0;
    tcgen05.mma.cta_group::1.kind::f16 [%r1], [%r1+32], %rd0, 0x08040490, 1;
    tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%bar];
    READ: WAIT(%bar, 0) tcgen05.fence::after_thread_sync; tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [%r2+15];
    tcgen05.wait::ld.sync.aligned; st.global.u32 [%out], %r0; SYNC
    @%p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 64;",
};

fn one_cta() -> String {
    PRODUCT.body.replace("SYNC", "bar.sync 0;")
}

#[track_caller]
fn reports(edit: (&str, &str), kind: fmha_sim::FaultKind, words: &str) {
    Kernel { body: &one_cta(), ..PRODUCT }.reports(edit, kind, words);
}

#[test]
fn products_accumulate() {
    Kernel { body: &one_cta(), ..PRODUCT }.gives(|_| 32f32.to_bits());
}

#[test]
fn a_pair_works_for_both_ctas() {
    let body = (PRODUCT.body.replace("SYNC", "barrier.cluster.arrive; barrier.cluster.wait;"))
        .replace("cta_group::1", "cta_group::2")
        .replace("0x0804", "0x1004")
        .replace("cluster.b64 [%bar]", "cluster.multicast::cluster.b64 [%bar], 3");
    let pair = Kernel { body: &body, ctas: 2, ..PRODUCT };
    pair.gives(|_| 32f32.to_bits());
    pair.reports(("[%bar], 3", "[%bar], 1"), Deadlock, "waiting for parity 0");
    pair.reports(("_sync; barrier.cluster.arrive; barrier.cluster.wait;", "_sync; bar.sync 0;"), Race, "tensor memory");
    pair.reports(("commit.cta_group::2", "commit.cta_group::1"), Unsupported, "mixes");
    pair.reports(("%p0, %warp, 0", "%p0, %warp, 0; setp.lt.u32 %p0, %r98, 32"), Deadlock, "waiting for the peer CTA");
    Kernel { ctas: 1, ..pair }.reports(("", ""), Launch, "even size");
}

#[test]
fn asynchronous_accesses_must_be_awaited() {
    reports(("tcgen05.wait::st.sync.aligned;", ""), Race, "tcgen05.st");
    reports(("WAIT(%bar, 0)", ""), Race, "tcgen05.mma");
    reports(("tcgen05.wait::ld.sync.aligned;", ""), Race, "tcgen05.dealloc");
    reports(("tcgen05.commit", "st.shared.u32 [%smem], 0; tcgen05.commit"), Race, "earlier read");
    // Only MMAs of one shape on one accumulator keep their order.
    reports(("0x08040490, 1", "0x08080490, 1"), Race, "0x08080490");
}

#[test]
fn every_fence_is_needed() {
    reports(("tcgen05.fence::before_thread_sync;", ""), MissingFence, "before_thread_sync");
    reports(("READ; tcgen05.fence::after_thread_sync;", "READ;"), MissingFence, "after_thread_sync");
    reports(("tcgen05.fence::after_thread_sync; tcgen05.ld", "tcgen05.ld"), MissingFence, "after_thread_sync");
    reports(("fence.proxy.async;", ""), MissingFence, "fence.proxy.async");
}

#[test]
fn warps_keep_to_their_lanes_and_columns() {
    reports(("{%r0}, [%r2+15]", "{%r0}, [%r1+15]"), TensorMemory, "not 0..32");
    reports(("[%r2+15]", "[%r2+-1]"), TensorMemory, "not within the allocations");
    reports(("f16 [%r1]", "f16 [%r1+0x100000]"), TensorMemory, "cannot start at lane 16");
    reports(("[%r2+15]", "[%r8]"), Diverged, "disagree");
}

#[test]
fn allocations_are_legal_and_freed() {
    reports(("@%p0 tcgen05.dealloc", "ret; tcgen05.dealloc"), TensorMemory, "exits with columns [448..512]");
    reports(("%r1, 64", "%r1, 32"), TensorMemory, "not one of the allocations");
    reports(("[%bar+8], 64", "[%bar+8], 48"), TensorMemory, "power of two");
    let relinquish = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; setp";
    reports(("setp", relinquish), TensorMemory, "relinquished");
}

#[test]
fn descriptors_are_legal() {
    reports(("0xC000401000010000", "0xC000001000010000"), Descriptor, "bit 46");
    reports(("0xC000401000010000", "0xA000401000010000"), Descriptor, "swizzle mode 5");
    reports(("0x08040490", "0x080404D0"), Descriptor, "not a dense product");
    reports(("0x08040490", "0x06040490"), Descriptor, "M = 96");
    reports(("0x08040490", "0x08020490"), Descriptor, "N = 8");
    reports(("0x08040490", "0x08048490"), Descriptor, "K-major");
}
