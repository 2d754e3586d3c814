//! Scalar instructions at the edges of their definitions.

use fmha_sim::Arch;

use crate::Kernel;

/// Runs each program, which leaves its result in `%r0`.
fn check(cases: &[(&str, u32)]) {
    for (program, expected) in cases {
        let body = format!("{program}; st.global.u32 [%out], %r0;");
        Kernel { arch: Arch::Sm100, threads: 1, ctas: 1, body: &body }.gives(|_| *expected);
    }
}

#[test]
fn integers() {
    check(&[
        ("div.s32 %r0, -7, 2", -3i32 as u32),
        ("div.u32 %r0, -7, 2", 0x7FFF_FFFC),
        ("rem.s32 %r0, -7, 2", u32::MAX),
        ("mul.hi.u32 %r0, -1, -1", 0xFFFF_FFFE),
        ("mul.hi.s32 %r0, -1, -1", 0),
        ("mul.hi.u64 %rd0, -1, -1; cvt.u32.u64 %r0, %rd0", 0xFFFF_FFFE),
        ("mad.wide.s32 %rd0, -2, 3, 1; mov.b64 {_, %r0}, %rd0", u32::MAX),
        ("dp2a.lo.u32.u32 %r0, 0x80000003, 0x7F7F0205, 1", 0x1_0010),
        ("min.u32 %r0, -1, 5", 5),
        ("min.s32 %r0, -1, 5", u32::MAX),
        ("max.u64 %rd0, -1, 5; cvt.u32.u64 %r0, %rd0", u32::MAX),
        ("min.relu.s32 %r0, -1, 5", 0),
        ("add.u16 %h0, 0xFFFF, 2; cvt.u32.u16 %r0, %h0", 1),
        ("cvt.s32.s8 %r0, 0x180", 0xFFFF_FF80),
        ("setp.lt.u32 %p0, -1, 0; setp.lt.s32 %p1, -1, 0; xor.pred %p2, %p0, %p1; selp.u32 %r0, 3, 4, %p2", 3),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.u32 %r0, -1, 99", 0),
        ("shr.s32 %r0, -8, 99", u32::MAX),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r0, 7, 9, 40", 9),
        ("bfe.u32 %r0, 0xABCD, 4, 8", 0xBC),
        ("bfe.s32 %r0, 0xABCD, 4, 8", 0xFFFF_FFBC),
        ("bfi.b32 %r0, 0xFFF, 0x10001, 4, 8", 0x10FF1),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8741", 0xFF77_4411),
        ("clz.b32 %r0, 0x100", 23),
        ("popc.b32 %r0, -2", 31),
        ("brev.b32 %r0, 6", 0x6000_0000),
        ("mov.b16 %h0, 1; mov.b16 %h1, -2; mov.b32 %r0, {%h0, %h1}", 0xFFFE_0001),
    ]);
}

#[test]
fn floats() {
    check(&[
        ("max.f32 %r0, 0f7FC00000, 0fBF800000", 0xBF80_0000),
        ("max.f32 %r0, 0f80000000, 0f00000000", 0),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x8000_0000),
        ("max.f32 %r0, 0f3F800000, 0fFF800000, 0f40000000", 0x4000_0000),
        ("sub.f32 %r0, 0fFF800000, 0fFF800000", 0x7FFF_FFFF),
        // (1 + 2^-23)^2 - (1 + 2^-22) is 2^-46 only if the product is not rounded.
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 0x2880_0000),
        ("add.rm.f32 %r0, 0f4B400000, 0f3F400000", 0x4B40_0000),
        ("ex2.approx.f32 %r0, 0fC3000000", 0x0020_0000),
        ("ex2.approx.ftz.f32 %r0, 0fC3000000", 0),
        ("rsqrt.approx.ftz.f32 %r0, 0f40800000", 0x3F00_0000),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 0, %p0", 0),
        ("setp.neu.f32 %p0, 0f7FC00000, 0f00000000; selp.u32 %r0, 1, 0, %p0", 1),
        (
            "mov.b64 %rd0, {0f3F800000, 0f40000000}; fma.rn.f32x2 %rd0, %rd0, %rd0, %rd0; mov.b64 {_, %r0}, %rd0",
            0x40C0_0000,
        ),
        ("mul.rn.bf16x2 %r0, 0x40003F80, 0x4040C000", 0x40C0_C000),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3F80_3F82),
        ("cvt.rn.f16x2.f32 %r0, 0f47800000, 0fBF800000", 0x7C00_BC00),
        // 1.0625 ties to 1, and minus infinity saturates. 1.5 of the least steps tie to 2.
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 0f3F880000, 0fFF800000; cvt.u32.u16 %r0, %h0", 0x38FE),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 0f3B400000, 0fFFC00000; cvt.u32.u16 %r0, %h0", 0x027F),
        ("cvt.rzi.s32.f32 %r0, 0fC0200000", -2i32 as u32),
        ("cvt.rzi.u32.f32 %r0, 0fC0200000", 0),
        ("cvt.rni.s32.f32 %r0, 0f7F800000", i32::MAX as u32),
        ("cvt.rpi.f32.f32 %r0, 0f40200000", 0x4040_0000),
        ("cvt.rn.f32.u32 %r0, -1", 0x4F80_0000),
    ]);
}

#[test]
fn fresh_state_is_poison() {
    check(&["mov.b32 %r0, %r1", "ld.shared.u32 %r0, [%smem]", "ld.u32 %r0, [%out]"].map(|it| (it, 0x7FFF_7FFF)));
}
