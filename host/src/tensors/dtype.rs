//! Element types, at run time and at compile time.

use std::{fmt, slice};

use half::{bf16, f16};

/// The element type of a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// Indices and lengths. A `u32` passes for the `i32` of the same bits.
    I32,
    /// Bytes: FP8 caches and the workspace.
    U8,
    /// The slots of an [`Append`](crate::Append) that asks for them so.
    I64,
    /// A byte that is false if it is 0: a [`Bias`](crate::Bias) that only hides keys.
    Bool,
}

impl DType {
    /// The bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::Bool => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::U8 => "u8",
            Self::I64 => "i64",
            Self::Bool => "bool",
        })
    }
}

/// What a buffer may hold: `bf16`, `f16`, `f32`, `i32` or `i64`; `u32` for `i32`; `u16` for either 16-bit type; `u8` for
/// any type.
pub trait Scalar: Copy + Default + Send + Sync + Sealed + 'static {}

pub trait Sealed {
    const HOLDS: Holds;
}

/// The tensors that a buffer's element type can stand for.
#[derive(Debug, Clone, Copy)]
pub struct Holds {
    pub(crate) name: &'static str,
    pub(crate) dtypes: &'static [DType],
}

macro_rules! scalars {
    ($($type:ident: $($dtype:ident)*;)*) => {$(
        impl Scalar for $type {}
        impl Sealed for $type {
            const HOLDS: Holds = Holds { name: stringify!($type), dtypes: &[$(DType::$dtype),*] };
        }
    )*};
}

scalars! {
    bf16: Bf16;
    f16: F16;
    f32: F32;
    i32: I32;
    u32: I32;
    i64: I64;
    u16: Bf16 F16;
    u8: Bf16 F16 F32 I32 U8 I64 Bool;
}

pub(crate) fn bytes_of<T: Scalar>(values: &[T]) -> &[u8] {
    // SAFETY: no scalar has padding.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

pub(crate) fn bytes_of_mut<T: Scalar>(values: &mut [T]) -> &mut [u8] {
    // SAFETY: no scalar has padding, and any bits are a valid scalar.
    unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}
