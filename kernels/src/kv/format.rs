//! Reads the scales of a sparse FP8 row, and turns its e4m3 channels into bf16. Where a scale is applied decides the
//! rounding, and is each kernel's choice. NaN codes are read as 480, since looking for them costs decode 3 to 7%.

use fmha_params::kv::Format;

use crate::math::fp8::{self, UNIT};
use crate::ptx::{Register, math};

/// `N` words of a row's scales as they are stored: four biased exponents each in [`Format::V4`], and one `f32` each in
/// [`Format::V32`]. Slabs are counted from the first that they cover.
#[derive(Clone, Copy)]
pub struct Scales<const N: usize>(pub [u32; N]);

impl<const N: usize> Scales<N> {
    /// The scale of a `slab`.
    pub fn of(self, format: Format, slab: u32) -> f32 {
        let bits =
            if format == Format::V32 { self.0[slab as usize / 2] } else { (self.exponent(slab) << 23).max(1 << 22) };
        f32::from_bits(bits)
    }

    /// Its biased exponent, in [`Format::V4`].
    pub fn exponent(self, slab: u32) -> u32 {
        math::permute_bytes([self.0[slab as usize / 4], 0], 0x4440 + slab % 4)
    }

    /// For each word in [`Format::V4`], the top bit of every byte whose scale is not [simple](is_simple).
    pub fn large(self) -> [u32; N] {
        // A byte stands for 256 or more if its top bit is set, and adding 121 to its other bits sets that bit too.
        self.0.map(|word| ((word & 0x7F7F_7F7F) + 0x7979_7979) & word & 0x8080_8080)
    }
}

/// Takes the scale of one slab out of a row's scales, where neither the slab nor the format is a constant.
#[derive(Clone, Copy)]
pub struct ScaleReader {
    /// The bytes from the row's scales to the word that holds it.
    pub offset: u32,
    rotation: u32,
    mask: u32,
}

impl ScaleReader {
    /// The reader of `slab`, in [`Format::V4`] or else in [`Format::V32`].
    pub fn new(is_v4: bool, slab: u32) -> Self {
        let v4 = [slab / 4 * 4, 23 + 32 - slab % 4 * 8, f32::INFINITY.to_bits()];
        let v32 = [slab / 2 * 4, 0, u32::MAX];
        let [offset, rotation, mut mask] = [0, 1, 2].map(|i| core::hint::select_unpredictable(is_v4, v4[i], v32[i]));
        mask.pin();
        Self { offset, rotation, mask }
    }

    /// The scale in that `word`.
    pub fn read(self, word: u32) -> f32 {
        f32::from_bits(word.rotate_left(self.rotation) & self.mask)
    }
}

/// The channels of `words` times `scale`, in their order, as packed pairs; `PAIRS` is twice `N`.
///
/// They are exact where the scale is a power of two, and else correctly rounded. Lanes may diverge inside.
pub fn decode<const N: usize, const PAIRS: usize>(words: [u32; N], scale: f32) -> [u32; PAIRS] {
    if is_simple(scale) {
        return decode_simple(words, scale);
    }
    core::hint::cold_path();
    decode_any(words, scale)
}

/// Whether a scale is 0 or a power of two below 256, so that it can join the multiplication that is needed anyway.
pub fn is_simple(scale: f32) -> bool {
    (scale.to_bits() << 9 == 0) & (scale.to_bits() < 256f32.to_bits())
}

/// A scale as a power of two, by which codes stay exact in bf16, and the rest: a signed mantissa. A subnormal scale
/// counts as 0.
pub fn split(scale: f32) -> [f32; 2] {
    const EXPONENT: u32 = f32::INFINITY.to_bits();
    let power = scale.to_bits() & EXPONENT;
    [f32::from_bits(power), if power == 0 { 1.0 } else { f32::from_bits(scale.to_bits() & !EXPONENT | 1f32.to_bits()) }]
}

/// What [`decode`] has rounded away.
pub fn remainder<const N: usize, const PAIRS: usize>(words: [u32; N], scale: f32) -> [u32; PAIRS] {
    pairs_times(words, UNIT).map(math::unpack).map(|codes| {
        let rounded = math::unpack(math::pack(codes[0] * scale, codes[1] * scale));
        math::pack(math::fma(codes[0], scale, -rounded[0]), math::fma(codes[1], scale, -rounded[1]))
    })
}

/// [`decode`] for a scale that [`is_simple`], with no branch.
pub fn decode_simple<const N: usize, const PAIRS: usize>(words: [u32; N], scale: f32) -> [u32; PAIRS] {
    pairs_times(words, (scale * f32::from_bits(UNIT << 16)).to_bits() >> 16)
}

/// [`decode`] the slow way, with no branch.
pub fn decode_any<const N: usize, const PAIRS: usize>(words: [u32; N], scale: f32) -> [u32; PAIRS] {
    pairs_times(words, UNIT).map(math::unpack).map(|[low, high]| math::pack(low * scale, high * scale))
}

/// The channels of `words` times `factor / UNIT`, likewise.
pub fn pairs_times<const N: usize, const PAIRS: usize>(words: [u32; N], factor: u32) -> [u32; PAIRS] {
    const { assert!(PAIRS == 2 * N) };
    core::array::from_fn(|i| fp8::pair_times(words[i / 2], [[0, 1], [2, 3]][i % 2], factor))
}

/// The UE8M0 scale in one `byte` of `word`, twice over in bf16. The least is subnormal there, and the largest infinite.
pub fn power(word: u32, byte: u32) -> u32 {
    (math::permute_bytes([word, 0], 0x4440 + byte) << 7).max(1 << 6) * 0x1_0001
}
