//! What the examples use in place of a model, and to check their results.

use std::hash::{DefaultHasher, Hash, Hasher};

use fmha::{Operand, Problem, Tensors, bf16, reference};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// `len` values in -2..2 that depend only on `seed`.
pub fn activations(seed: impl Hash, len: usize) -> Vec<bf16> {
    let value = |index| {
        let mut hasher = DefaultHasher::new();
        (&seed, index).hash(&mut hasher);
        bf16::from_f32(f32::from(hasher.finish() as i16) / 16384.0)
    };
    (0..len).map(value).collect()
}

/// Fails unless `out` is what the reference makes of `inputs`.
pub fn check(problem: &Problem, inputs: Tensors, out: &[bf16]) -> Result {
    let comparison = reference::attention(problem, inputs)?.compare(Operand::Out, out)?;
    if comparison.passed() { Ok(()) } else { Err(comparison.to_string().into()) }
}
