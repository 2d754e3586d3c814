//! Built-in inputs.

use fmha::DType;
use fmha::Operand::{K, Q, V};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::case::Named;
use crate::tensor::Tensor;

/// Two sequences of 128 queries and 256 keys, with 8 heads over 2 KV heads of 128 channels.
pub fn attention() -> Named {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut random = |shape: [usize; 4]| {
        Tensor::from_floats(
            DType::Bf16,
            &shape,
            (0..shape.iter().product()).map(|_: usize| rng.random_range(-2.0..2.0)),
        )
    };
    Named::from([(Q, random([2, 128, 8, 128])), (K, random([2, 256, 2, 128])), (V, random([2, 256, 2, 128]))])
}
