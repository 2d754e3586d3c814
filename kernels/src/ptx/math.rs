//! Arithmetic.

use core::f32::consts::{LN_2, LOG2_E};

use fmha_params::arch::Element;

/// `a * b + c`, rounded once.
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    pure!(reg32: "fma.rn.f32 {}, {}, {}, {};", in(reg32) a, in(reg32) b, in(reg32) c)
}

/// Blackwell's one instruction for two `f32`, on the pairs `a`, `b` and perhaps `c`.
#[cfg(arch = "sm100")]
macro_rules! packed {
    ($instruction:literal, $($name:ident),*) => {{
        let [low, high];
        // SAFETY: it reads and writes registers only.
        unsafe {
            core::arch::asm!(
                concat!(
                    "{{ .reg .b64 a, b, c; ", $("mov.b64 ", stringify!($name), ", {{{}, {}}}; ",)*
                    $instruction, " a", $(", ", stringify!($name),)* "; mov.b64 {{{}, {}}}, a; }}"
                ),
                $(in(reg32) $name[0], in(reg32) $name[1],)* out(reg32) low, out(reg32) high,
                options(pure, nomem, nostack)
            )
        };
        [low, high]
    }};
}

/// [`fma`] for two values.
pub fn fma_two(a: [f32; 2], b: f32, c: f32) -> [f32; 2] {
    let (b, c) = ([b; 2], [c; 2]);
    cfg_select! {
        arch = "sm100" => packed!("fma.rn.f32x2", a, b, c),
        _ => [fma(a[0], b[0], c[0]), fma(a[1], b[1], c[1])],
    }
}

/// Two sums.
pub fn add_two(a: [f32; 2], b: [f32; 2]) -> [f32; 2] {
    cfg_select! {
        arch = "sm100" => packed!("add.rn.f32x2", a, b),
        _ => [a[0] + b[0], a[1] + b[1]],
    }
}

/// [`fma`] for two values, each with operands of its own.
#[cfg(arch = "sm100")]
pub fn fma_each(a: [f32; 2], b: [f32; 2], c: [f32; 2]) -> [f32; 2] {
    packed!("fma.rn.f32x2", a, b, c)
}

/// Two products.
#[cfg(arch = "sm100")]
pub fn mul_two(a: [f32; 2], b: [f32; 2]) -> [f32; 2] {
    packed!("mul.rn.f32x2", a, b)
}

/// The larger value, or NaN if either is.
pub fn max_or_nan(a: f32, b: f32) -> f32 {
    pure!(reg32: "max.NaN.f32 {}, {}, {};", in(reg32) a, in(reg32) b)
}

/// `2^x`, to 2 units in the last place.
pub fn exp2(x: f32) -> f32 {
    pure!(reg32: "ex2.approx.ftz.f32 {}, {};", in(reg32) x)
}

/// `e^x`.
pub fn exp(x: f32) -> f32 {
    exp2(x * LOG2_E)
}

/// The natural logarithm; minus infinity for 0.
pub fn ln(x: f32) -> f32 {
    let binary: f32 = pure!(reg32: "lg2.approx.ftz.f32 {}, {};", in(reg32) x);
    binary * LN_2
}

/// `1 / x`, to 1 unit in the last place.
pub fn reciprocal(x: f32) -> f32 {
    pure!(reg32: "rcp.approx.ftz.f32 {}, {};", in(reg32) x)
}

/// `1 / sqrt(x)`, to 2 units in the last place.
pub fn reciprocal_root(x: f32) -> f32 {
    pure!(reg32: "rsqrt.approx.ftz.f32 {}, {};", in(reg32) x)
}

/// Rounds two values to the kernel's element type, `low` into the low half.
pub fn pack(low: f32, high: f32) -> u32 {
    pure!(reg32: concat!("cvt.rn.", env!("FMHA_ELEMENT"), "x2.f32 {}, {}, {};"), in(reg32) high, in(reg32) low)
}

/// Like [`pack`], to f16.
pub fn pack_f16(low: f32, high: f32) -> u32 {
    pure!(reg32: "cvt.rn.f16x2.f32 {}, {}, {};", in(reg32) high, in(reg32) low)
}

/// Rounds four values to e4m3, the first into the lowest byte. It saturates. Ampere does not have it.
pub fn pack_e4m3([a, b, c, d]: [f32; 4]) -> u32 {
    pure!(
        reg32: "{{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, {2}, {1}; \
            cvt.rn.satfinite.e4m3x2.f32 high, {4}, {3}; mov.b32 {0}, {{low, high}}; }}",
        in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d
    )
}

/// Four e4m3 codes as two packed pairs of f16. Ampere does not have it.
pub fn e4m3_to_f16(word: u32) -> [u32; 2] {
    [word as u16, (word >> 16) as u16].map(|codes| pure!(reg32: "cvt.rn.f16x2.e4m3x2 {}, {};", in(reg16) codes))
}

/// [`pack`] for neighbouring pairs; `HALF` is half of `N`.
pub fn pack_all<const N: usize, const HALF: usize>(values: &[f32; N]) -> [u32; HALF] {
    const { assert!(N == 2 * HALF) };
    core::array::from_fn(|i| pack(values[2 * i], values[2 * i + 1]))
}

/// The two values of a packed pair, the low one first.
pub fn unpack(pair: u32) -> [f32; 2] {
    match crate::VARIANT.element {
        Element::Bf16 => [pair << 16, pair & 0xFFFF_0000].map(f32::from_bits),
        Element::F16 => unpack_f16(pair),
    }
}

/// [`unpack`] for every pair; `HALF` is half of `N`.
pub fn unpack_all<const N: usize, const HALF: usize>(pairs: &[u32; HALF]) -> [f32; N] {
    const { assert!(N == 2 * HALF) };
    core::array::from_fn(|i| unpack(pairs[i / 2])[i % 2])
}

/// The values of a packed pair of f16, whatever the kernel's element type.
pub fn unpack_f16(pair: u32) -> [f32; 2] {
    [pair as u16, (pair >> 16) as u16].map(|half| pure!(reg32: "cvt.f32.f16 {}, {};", in(reg16) half))
}

/// `a * b + c` for packed pairs of the kernel's element type. It keeps subnormal numbers.
pub fn fma_pairs(a: u32, b: u32, c: u32) -> u32 {
    pure!(reg32: concat!("fma.rn.", env!("FMHA_ELEMENT"), "x2 {}, {}, {}, {};"), in(reg32) a, in(reg32) b, in(reg32) c)
}

/// The magnitudes of a packed pair of the kernel's element type. It runs beside the unit that would mask them.
pub fn abs_pair(pair: u32) -> u32 {
    pure!(reg32: concat!("abs.", env!("FMHA_ELEMENT"), "x2 {}, {};"), in(reg32) pair)
}

/// `a + b` in the lanes with `condition`, and `a` in the others. The compiler would select and then add.
pub fn add_if(condition: bool, mut a: f32, b: f32) -> f32 {
    // SAFETY: it reads and writes registers only.
    unsafe { only_if!(condition, "add.f32 {1}, {1}, {2};", inout(reg32) a, in(reg32) b) };
    a
}

/// `|a| * b + c`, in one instruction. The compiler would clear the sign in another.
pub fn fma_of_size(a: f32, b: f32, c: f32) -> f32 {
    pure!(reg32: "{{ .reg .f32 size; abs.f32 size, {1}; fma.rn.f32 {0}, size, {2}, {3}; }}", in(reg32) a, in(reg32) b, in(reg32) c)
}

/// [`max_or_nan`] for packed pairs of the kernel's element type.
pub fn max_pairs(a: u32, b: u32) -> u32 {
    pure!(reg32: concat!("max.NaN.", env!("FMHA_ELEMENT"), "x2 {}, {}, {};"), in(reg32) a, in(reg32) b)
}

/// Byte `i` of the result is the byte of `words` that digit `i` of `selector` names. Adding 8 gives its sign,
/// eightfold.
pub fn permute_bytes([low, high]: [u32; 2], selector: u32) -> u32 {
    pure!(reg32: "prmt.b32 {}, {}, {}, {};", in(reg32) low, in(reg32) high, in(reg32) selector)
}

/// `a * b + c` in one instruction, which the compiler would rearrange into more.
pub fn multiply_add(a: u32, b: u32, c: u32) -> u32 {
    pure!(reg32: "mad.lo.u32 {}, {}, {}, {};", in(reg32) a, in(reg32) b, in(reg32) c)
}

/// `word >> 16`, on the unit that multiplies.
pub fn high_half(word: u32) -> u32 {
    pure!(reg32: "dp2a.lo.u32.u32 {}, {}, 256, 0;", in(reg32) word)
}
