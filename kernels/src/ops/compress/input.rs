//! Loads four channels of `kv` or `gate` with one instruction, whether they are `f32` or bf16.

use fmha_params::ops::compress::{CHANNELS, CompressArgs};

use crate::ptx::math;

/// The offset in a row of the inputs of the 16 bytes that hold the channels from `column` on.
///
/// In bf16 two lanes load the same bytes. Narrower loads would be a second instruction into the registers of the rings'
/// `f32`, which would wait for the first.
pub fn offset(args: &CompressArgs, column: u32) -> u64 {
    u64::from(if args.is_bf16 { 2 * (column & !CHANNELS) } else { 4 * column })
}

/// Those channels, out of those bytes.
pub fn widen(is_bf16: bool, column: u32, words: [u32; 4]) -> [f32; 4] {
    let pairs = [0, 1].map(|i| if column & CHANNELS == 0 { words[i] } else { words[2 + i] });
    let widened: [f32; 4] = math::unpack_all(&pairs);
    core::array::from_fn(|i| if is_bf16 { widened[i] } else { f32::from_bits(words[i]) })
}
