//! Hopper's asynchronous matrix product: 64 x 16 times 16 x N, by the 128 threads of a warpgroup together.

use fmha_params::pipeline::layout::Descriptor;

/// The `N / 2` accumulator registers of one thread.
///
/// # Safety
/// From a product until the [`wait`] that covers it, nothing else may touch its accumulator or its A registers.
pub trait Accumulator: Sized {
    /// `A B`, with A in shared memory. `TA` and `TB` are 1 for an MN-major operand.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn product<const TA: u32, const TB: u32>(a: Descriptor, b: Descriptor) -> Self;

    /// Adds `A B`, with A in shared memory.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn add_product<const TA: u32, const TB: u32>(&mut self, a: Descriptor, b: Descriptor);

    /// `A B`, with A in registers.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn register_product<const TB: u32>(a: [u32; 4], b: Descriptor) -> Self;

    /// Adds `A B`, or with `keep` false replaces itself by it, with A in registers.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn add_register_product<const TB: u32>(&mut self, a: [u32; 4], b: Descriptor, keep: bool);
}

macro_rules! instruction {
    ($n:literal, [$first:literal $($i:literal)*], $operands:literal) => {
        concat!(
            "wgmma.mma_async.sync.aligned.m64n", $n, "k16.f32.", env!("FMHA_ELEMENT"), ".", env!("FMHA_ELEMENT"),
            " {{{0}", $(",{", $i, "}",)* "}}, ", $operands
        )
    };
}

/// Implements [`Accumulator`] for each width, whose registers are those of the width before it and the ones listed.
macro_rules! accumulators {
    ([$($have:literal)*]) => {};
    ([$($have:literal)*] $n:literal: [$($more:literal)*] $($rest:tt)*) => {
        accumulators!(@implement $n [$($have)* $($more)*]);
        accumulators!([$($have)* $($more)*] $($rest)*);
    };
    (@implement $n:literal [$($i:literal)*]) => {
        impl Accumulator for [f32; $n / 2] {
            unsafe fn product<const TA: u32, const TB: u32>(a: Descriptor, b: Descriptor) -> Self {
                let mut d = [0.0; $n / 2];
                // SAFETY: the caller's promise.
                unsafe {
                    ordered!(
                        instruction!($n, [$($i)*], "{a}, {b}, 0, 1, 1, {ta}, {tb};"),
                        $(out(reg32) d[$i],)* a = in(reg64) a.bits(), b = in(reg64) b.bits(), ta = const TA, tb = const TB
                    )
                };
                d
            }

            unsafe fn add_product<const TA: u32, const TB: u32>(&mut self, a: Descriptor, b: Descriptor) {
                // SAFETY: the caller's promise.
                unsafe {
                    ordered!(
                        instruction!($n, [$($i)*], "{a}, {b}, 1, 1, 1, {ta}, {tb};"),
                        $(inout(reg32) self[$i],)* a = in(reg64) a.bits(), b = in(reg64) b.bits(), ta = const TA, tb = const TB
                    )
                }
            }

            unsafe fn register_product<const TB: u32>(a: [u32; 4], b: Descriptor) -> Self {
                let mut d = [0.0; $n / 2];
                // SAFETY: the caller's promise.
                unsafe {
                    ordered!(
                        instruction!($n, [$($i)*], "{{{a0}, {a1}, {a2}, {a3}}}, {b}, 0, 1, 1, {tb};"),
                        $(out(reg32) d[$i],)* a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2],
                        a3 = in(reg32) a[3], b = in(reg64) b.bits(), tb = const TB
                    )
                };
                d
            }

            unsafe fn add_register_product<const TB: u32>(&mut self, a: [u32; 4], b: Descriptor, keep: bool) {
                // SAFETY: the caller's promise.
                unsafe {
                    ordered!(
                        concat!(
                            "{{ .reg .pred p; setp.ne.u32 p, {keep}, 0; ",
                            instruction!($n, [$($i)*], "{{{a0}, {a1}, {a2}, {a3}}}, {b}, p, 1, 1, {tb}; }}")
                        ),
                        $(inout(reg32) self[$i],)* a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2],
                        a3 = in(reg32) a[3], b = in(reg64) b.bits(), keep = in(reg32) u32::from(keep), tb = const TB
                    )
                }
            }
        }
    };
}

accumulators!([]
    8: [0 1 2 3]
    16: [4 5 6 7]
    32: [8 9 10 11 12 13 14 15]
    64: [16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31]
    80: [32 33 34 35 36 37 38 39]
    96: [40 41 42 43 44 45 46 47]
    128: [48 49 50 51 52 53 54 55 56 57 58 59 60 61 62 63]
    160: [64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79]
    176: [80 81 82 83 84 85 86 87]
    192: [88 89 90 91 92 93 94 95]
    256: [96 97 98 99 100 101 102 103 104 105 106 107 108 109 110 111 112 113 114 115 116 117 118 119 120 121 122 123
          124 125 126 127]
);

/// Goes between other uses of registers and a product that uses them.
pub fn fence() {
    // SAFETY: it only orders accesses.
    unsafe { ordered!("wgmma.fence.sync.aligned;") }
}

/// Closes a batch of products.
pub fn commit() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("wgmma.commit_group.sync.aligned;") }
}

/// Waits until only the newest `PENDING` batches may still be running.
pub fn wait<const PENDING: u32>() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("wgmma.wait_group.sync.aligned {};", const PENDING) }
}
