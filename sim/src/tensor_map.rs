//! Tensor maps: the driver's checks, and an encoding of our own in the same 128 bytes.

use crate::fault::{Result, ensure};

/// The element type of a tensor map. Copies depend only on its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum DataType {
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
}

/// How 16-byte pieces are permuted in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swizzle {
    /// Not at all.
    None,
    /// Within 32 bytes.
    B32,
    /// Within 64 bytes.
    B64,
    /// Within 128 bytes.
    B128,
}

impl Swizzle {
    /// The width in bytes of the rows that are permuted.
    pub(crate) fn span(self) -> u32 {
        16 << self as u32
    }

    /// Where the byte at a shared address really lies: bits from 4 up are flipped by as many bits from 7 up.
    pub(crate) fn apply(self, address: u32) -> u32 {
        address ^ (address >> 3 & (self.span() - 16))
    }
}

/// The arguments of `cuTensorMapEncodeTiled`, with element strides of 1, no interleave and zero fill.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap<'a> {
    /// The element type.
    pub data_type: DataType,
    /// The address of the first element.
    pub address: u64,
    /// Extents in elements, innermost first.
    pub dims: &'a [u64],
    /// Strides in bytes of every dimension but the first.
    pub strides: &'a [u64],
    /// Extents of the box that one instruction copies.
    pub box_dims: &'a [u32],
    /// The box's layout in shared memory.
    pub swizzle: Swizzle,
}

const MAGIC: u64 = u64::from_le_bytes(*b"tensrmap");

/// A tensor map as the copy engine reads it.
pub(crate) struct Tensor {
    pub address: u64,
    pub rank: usize,
    pub dims: [u64; 5],
    /// In bytes. The first is the size of an element.
    pub strides: [u64; 5],
    pub box_dims: [u32; 5],
    pub swizzle: Swizzle,
}

impl Tensor {
    pub fn decode(bytes: &[u8; 128]) -> Result<Self> {
        let word = |at: usize| u64::from_le_bytes(bytes.as_chunks().0[at]);
        ensure!(word(0) == MAGIC, TensorMap, "the operand does not point to an encoded tensor map");
        Ok(Self {
            address: word(1),
            rank: word(2) as u8 as usize,
            dims: std::array::from_fn(|axis| word(3 + axis) >> 16),
            strides: std::array::from_fn(|axis| word(8 + axis)),
            box_dims: std::array::from_fn(|axis| word(3 + axis) as u16 as u32),
            swizzle: [Swizzle::None, Swizzle::B32, Swizzle::B64, Swizzle::B128][(word(2) >> 8) as usize % 4],
        })
    }
}

impl TensorMap<'_> {
    /// Checks the map as the driver does, and returns the opaque bytes that a kernel takes.
    pub fn encode(&self) -> Result<[u8; 128]> {
        self.check()?;
        let mut words = [0; 16];
        words[0] = MAGIC;
        words[1] = self.address;
        words[2] = self.dims.len() as u64 | (self.swizzle as u64) << 8;
        for (axis, (dim, box_dim)) in self.dims.iter().zip(self.box_dims).enumerate() {
            words[3 + axis] = dim << 16 | u64::from(*box_dim);
        }
        words[8] = self.element_bytes();
        words[9..9 + self.strides.len()].copy_from_slice(self.strides);
        Ok(std::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8]))
    }

    fn element_bytes(&self) -> u64 {
        match self.data_type {
            DataType::U8 => 1,
            DataType::U16 | DataType::F16 | DataType::Bf16 => 2,
            DataType::U32 | DataType::F32 => 4,
            DataType::U64 => 8,
        }
    }

    fn check(&self) -> Result {
        let Self { address, dims, strides, box_dims, swizzle, .. } = *self;
        let rank = dims.len();
        ensure!((1..=5).contains(&rank), TensorMap, "rank {rank} is not in 1..=5");
        ensure!(
            strides.len() + 1 == rank && box_dims.len() == rank,
            TensorMap,
            "rank {rank} needs as many box extents, and one stride fewer"
        );
        ensure!(address.is_multiple_of(16), TensorMap, "address {address:#x} is not aligned to 16 bytes");
        ensure!(dims.iter().all(|dim| (1..=1 << 32).contains(dim)), TensorMap, "extents {dims:?} are not in 1..=2^32");
        ensure!(
            strides.iter().all(|stride| stride.is_multiple_of(16) && *stride < 1 << 40),
            TensorMap,
            "strides {strides:?} are not multiples of 16 under 2^40"
        );
        ensure!(box_dims.iter().all(|dim| (1..=256).contains(dim)), TensorMap, "box {box_dims:?} is not in 1..=256");
        let row = u64::from(box_dims[0]) * self.element_bytes();
        ensure!(row.is_multiple_of(16), TensorMap, "the box's rows of {row} bytes are not a multiple of 16");
        ensure!(
            swizzle == Swizzle::None || row <= swizzle.span().into(),
            TensorMap,
            "the box's rows of {row} bytes are wider than swizzle {swizzle:?}"
        );
        Ok(())
    }
}
