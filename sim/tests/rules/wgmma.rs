//! The rules of `wgmma` and `setmaxnreg`. Layouts are checked by the calibration.

use fmha_sim::Arch;
use fmha_sim::FaultKind::*;

use crate::Kernel;

/// Multiplies matrices of ones twice, the second time with A in registers.
const PRODUCT: Kernel = Kernel {
    arch: Arch::Sm90,
    threads: 128,
    ctas: 1,
    body: "
    mov.b32 %r9, 0x3F803F80; mad.lo.u32 %r8, %t, 16, %smem; st.shared.v4.b32 [%r8], {%r9, %r9, %r9, %r9};
    fence.proxy.async; bar.sync 0;
    shr.u32 %r7, %smem, 4; cvt.u64.u32 %rd0, %r7; or.b64 %rd0, %rd0, 0xC000001000010000;
    mov.b32 %r4, %r9; add.u32 %r5, %r9, 0; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r0, %r1, %r2, %r3}, %rd0, %rd0, 0, 1, 1, 0, 0;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r0, %r1, %r2, %r3}, {%r4, %r5, %r4, %r5}, %rd0, 1, 1, 1, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    st.global.u32 [%out], %r3; st.shared.u32 [%r8], 0;",
};

#[test]
fn products_accumulate() {
    PRODUCT.gives(|_| 32f32.to_bits());
    Kernel { body: &PRODUCT.body.replace("%rd0, 1, 1, 1, 0", "%rd0, 1, -1, 1, 0"), ..PRODUCT }.gives(|_| 0);
}

#[test]
fn e4m3_products_are_twice_as_deep() {
    let body = PRODUCT.body.replace("0x3F803F80", "0x38383838").replace("k16.f32.bf16.bf16", "k32.f32.e4m3.e4m3");
    let body = body.replace("0, 1, 1, 0, 0;", "0, 1, 1;").replace("1, 1, 1, 0;", "1, 1, 1;");
    Kernel { body: &body, ..PRODUCT }.gives(|_| 64f32.to_bits());
    Kernel { body: &body, ..PRODUCT }.reports(("k32", "k16"), Unsupported, "unknown");
}

#[test]
fn e4m3_products_keep_14_bits() {
    // Every fourth code is 256, and the others are 3: 8 products of 2^16, and 24 of 9 that count as 8.
    let body = PRODUCT.body.replace("0x3F803F80", "0x44444478").replace("k16.f32.bf16.bf16", "k32.f32.e4m3.e4m3");
    let body = body.replace("0, 1, 1, 0, 0;", "0, 1, 1;");
    Kernel { body: &body.replace("1, 1, 1, 0;", "0, 1, 1;"), ..PRODUCT }.gives(|_| 524_480f32.to_bits());
    // Beside that sum they count for nothing, and the new one loses a bit.
    Kernel { body: &body.replace("1, 1, 1, 0;", "1, 1, 1;"), ..PRODUCT }.gives(|_| 1_048_704f32.to_bits());
}

#[test]
fn registers_and_operands_are_lent_until_the_wait() {
    let commit = "wgmma.commit_group.sync.aligned;";
    PRODUCT.reports(("aligned 0", "aligned 1"), Race, "whose accumulator it is");
    PRODUCT.reports((commit, ""), Race, "whose accumulator it is");
    PRODUCT.reports((commit, "mov.b32 %r20, %r1; st.u32 [%out], %r20;"), Race, "whose accumulator it is");
    PRODUCT.reports((commit, "add.u32 %r5, %r5, 1;"), Race, "whose A it is");
    PRODUCT.reports((commit, "st.shared.u32 [%r8], 0;"), Race, "earlier read");
}

#[test]
fn both_fences_are_needed() {
    PRODUCT.reports(("fence.proxy.async;", ""), MissingFence, "fence.proxy.async");
    PRODUCT.reports(("wgmma.fence.sync.aligned;", ""), MissingFence, "wgmma.fence");
    PRODUCT.reports(("fence.sync.aligned;", "fence.sync.aligned; add.u32 %r5, %r9, 0;"), MissingFence, "wgmma.fence");
    PRODUCT.reports(("bar.sync 0;", ""), Race, "st.shared.v4");
}

#[test]
fn descriptors_and_shapes_are_legal_and_agreed() {
    PRODUCT.reports(("0xC000001000010000", "0xC000401000010000"), Descriptor, "reserved");
    PRODUCT.reports(("0xC000001000010000", "0xC000001000010008"), Descriptor, "inside a swizzle pattern");
    PRODUCT.reports(("0xC000001000010000", "0xC000100000010000"), OutOfBounds, "lie outside");
    PRODUCT.reports(("m64n8k16", "m64n12k16"), Descriptor, "N = 12");
    PRODUCT.reports(("cvt.u64", "mad.lo.u32 %r7, %warp, 16, %r7; cvt.u64"), Diverged, "warpgroup disagree");
    Kernel { threads: 96, ..PRODUCT }.reports(("", ""), Diverged, "whole warpgroup");
}

/// Three warpgroups start with 168 registers each.
const SPLIT: Kernel = Kernel {
    arch: Arch::Sm90,
    threads: 384,
    ctas: 1,
    body: "
    setp.lt.u32 %p0, %t, 128;
    @%p0 setmaxnreg.dec.sync.aligned.u32 24; @!%p0 setmaxnreg.inc.sync.aligned.u32 240; st.u32 [%out], 1;",
};

#[test]
fn a_register_split_must_fit_the_pool() {
    SPLIT.gives(|_| 1);
    SPLIT.reports(("u32 24;", "u32 32;"), Registers, "waiting for 240 registers, having 168");
    SPLIT.reports(("u32 240", "u32 160"), Registers, "has 168");
    SPLIT.reports(("u32 240", "u32 236"), Registers, "cannot have 236");
    SPLIT.reports(("%t, 128", "%t, 64"), Diverged, "another warp of the warpgroup");
}
