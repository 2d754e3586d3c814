//! [`wgmma`](super::wgmma) for e4m3: 64 x 32 times 32 x 64, x 72 or x 128. What lies in shared memory, as B always
//! does, is K-major.
//!
//! A's four registers are the upper left, lower left, upper right and lower right of a warp's 16 rows. Lane `l` holds
//! the four columns from `4 * (l % 4)` on of row `l / 4`.

use fmha_params::pipeline::layout::Descriptor;

macro_rules! product {
    ($direction:ident $d:ident, $a:ident, $b:ident, $keep:literal) => {
        product!($direction $d, $a, $b, $keep, ["",])
    };
    ($direction:ident $d:ident, $a:ident, $b:ident, $keep:literal, $setup:tt) => {
        product!($direction $d, $a, $b, $keep, $setup, 64: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31)
    };
    ($direction:ident $d:ident, $a:ident, $b:ident, $keep:literal, [$setup:literal, $($more:tt)*], $n:literal: $($i:literal)*) => {
        ordered!(
            concat!(
                "{{ .reg .pred p; ", $setup, "wgmma.mma_async.sync.aligned.m64n", $n, "k32.f32.e4m3.e4m3 {{{0}",
                $(",{", $i, "}",)* "}}, {{{a0}, {a1}, {a2}, {a3}}}, {b}, ", $keep, ", 1, 1; }}"
            ),
            $direction(reg32) $d[0], $($direction(reg32) $d[$i],)* $($more)* a0 = in(reg32) $a[0], a1 = in(reg32) $a[1],
            a2 = in(reg32) $a[2], a3 = in(reg32) $a[3], b = in(reg64) $b.bits()
        )
    };
}

/// Starts `A B`.
///
/// # Safety
/// As for an [`Accumulator`](super::wgmma::Accumulator).
pub unsafe fn product(a: [u32; 4], b: Descriptor) -> [f32; 32] {
    let mut d = [0.0; 32];
    // SAFETY: the caller's promise.
    unsafe { product!(out d, a, b, 0) };
    d
}

/// Starts to add `A B` to `d`.
///
/// # Safety
/// Likewise.
pub unsafe fn add_product(d: &mut [f32; 32], a: [u32; 4], b: Descriptor) {
    // SAFETY: the caller's promise.
    unsafe { product!(inout d, a, b, 1) }
}

/// Starts an `A B` that is 72 wide, with a step for each part of `a`.
///
/// # Safety
/// Likewise.
pub unsafe fn product_of_72<const STEPS: usize>(a: [[u32; 4]; STEPS], b: impl Fn(u32) -> Descriptor) -> [f32; 36] {
    let mut d = [0.0; 36];
    for (step, a) in (0..STEPS).map(|step| (step, a[step])) {
        let b = b(step as u32);
        macro_rules! start {
            ($direction:ident, $keep:literal) => {
                product!(
                    $direction d, a, b, $keep, ["",], 72:
                    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35
                )
            };
        }
        // SAFETY: the caller's promise.
        unsafe { if step == 0 { start!(out, 0) } else { start!(inout, 1) } }
    }
    d
}

/// Starts to add `A B` to `d`, or with `keep` false to put it in its place.
///
/// # Safety
/// Likewise.
pub unsafe fn add_product_if(d: &mut [f32; 32], a: [u32; 4], b: Descriptor, keep: bool) {
    // SAFETY: the caller's promise.
    unsafe { product!(inout d, a, b, "p", ["setp.ne.u32 p, {keep}, 0; ", keep = in(reg32) u32::from(keep),]) }
}

/// Like [`add_product_if`], with A in shared memory.
///
/// # Safety
/// Likewise.
pub unsafe fn add_narrow_shared_product_if(d: &mut [f32; 32], a: Descriptor, b: Descriptor, keep: bool) {
    macro_rules! start {
        ($($i:literal)*) => {
            ordered!(
                concat!(
                    "{{ .reg .pred p; setp.ne.u32 p, {keep}, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {{{0}",
                    $(",{", $i, "}",)* "}}, {a}, {b}, p, 1, 1; }}"
                ),
                inout(reg32) d[0], $(inout(reg32) d[$i],)* a = in(reg64) a.bits(), b = in(reg64) b.bits(),
                keep = in(reg32) u32::from(keep)
            )
        };
    }
    // SAFETY: the caller's promise.
    unsafe { start!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31) }
}

macro_rules! shared_product {
    ($direction:ident $d:ident, $a:ident, $b:ident, $keep:literal) => {
        shared_product!(
            $direction $d, $a, $b, $keep, 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
            32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63
        )
    };
    ($direction:ident $d:ident, $a:ident, $b:ident, $keep:literal, $($i:literal)*) => {
        ordered!(
            concat!(
                "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {{{0}", $(",{", $i, "}",)*
                "}}, {a}, {b}, ", $keep, ", 1, 1;"
            ),
            $direction(reg32) $d[0], $($direction(reg32) $d[$i],)* a = in(reg64) $a.bits(), b = in(reg64) $b.bits()
        )
    };
}

/// Starts an `A B` that is 128 wide, with A in shared memory.
///
/// # Safety
/// Likewise.
pub unsafe fn shared_product(a: Descriptor, b: Descriptor) -> [f32; 64] {
    let mut d = [0.0; 64];
    // SAFETY: the caller's promise.
    unsafe { shared_product!(out d, a, b, 0) };
    d
}

/// Starts to add that to `d`.
///
/// # Safety
/// Likewise.
pub unsafe fn add_shared_product(d: &mut [f32; 64], a: Descriptor, b: Descriptor) {
    // SAFETY: the caller's promise.
    unsafe { shared_product!(inout d, a, b, 1) }
}
