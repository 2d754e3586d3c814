//! What an operation asks of one tensor, and the check of an address and strides against it.

use super::{MAX_RANK, Strides, Tensor};
use crate::{DType, Format, Operand, TensorFault};

/// What vector loads and tensor maps need of addresses and strides.
const VECTOR_BYTES: u64 = 16;
/// A tensor map's strides are below this.
const STRIDE_LIMIT: u64 = 1 << 40;

/// The type and shape of one tensor of an operation.
///
/// Tensors are packed, last dimension first, unless a run gives strides:
///
/// | Tensors | Free strides | Alignment of address and strides |
/// |---|---|---|
/// | queries, keys, values, outputs, `x`, `kv`, `gate`, `state` | all but the last | 16 bytes |
/// | pools of records | that of the pages | 16 bytes; 4 for index keys of 132 or 68 bytes |
/// | page tables, indices, `key_ranges`, `alibi_slopes`, attention's `bias`, the indexer's weights and result | all but the last | an element |
/// | `partial_lse` | that of the parts | an element |
/// | `rope_table`, `weight`, a compressor's `bias`, the workspace | none | 16 bytes |
/// | all others | none | an element |
///
/// A tensor with no elements may be left out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    operand: Operand,
    dtype: DType,
    shape: [usize; MAX_RANK],
    rank: usize,
    /// The leading dimensions that take any aligned stride.
    strided: usize,
    alignment: u64,
    written: bool,
    optional: bool,
}

impl Layout {
    /// Which tensor this describes.
    pub fn operand(&self) -> Operand {
        self.operand
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The number of its elements, or `usize::MAX` if there are more.
    pub fn elements(&self) -> usize {
        self.shape().iter().fold(1, |product, &extent| product.saturating_mul(extent))
    }

    /// Whether the operation writes it.
    pub fn is_written(&self) -> bool {
        self.written
    }

    /// Whether a run may leave it out.
    pub fn is_optional(&self) -> bool {
        self.optional || self.elements() == 0
    }

    /// A tensor with no free stride.
    pub(crate) fn packed(operand: Operand, dtype: DType, extents: &[usize]) -> Self {
        let (mut shape, rank, alignment) = ([1; MAX_RANK], extents.len(), dtype.size() as u64);
        shape[..rank].copy_from_slice(extents);
        Self { operand, dtype, shape, rank, strided: 0, alignment, written: false, optional: false }
    }

    /// A tensor whose first stride is free.
    pub(crate) fn slabs(operand: Operand, dtype: DType, shape: &[usize]) -> Self {
        Self { strided: 1, ..Self::packed(operand, dtype, shape) }
    }

    /// A tensor whose strides are free but for the last.
    pub(crate) fn rows(operand: Operand, dtype: DType, shape: &[usize]) -> Self {
        Self { strided: shape.len() - 1, ..Self::packed(operand, dtype, shape) }
    }

    /// Rows that are loaded 16 bytes at a time.
    pub(crate) fn vectors(operand: Operand, dtype: DType, shape: &[usize]) -> Self {
        Self::rows(operand, dtype, shape).aligned()
    }

    /// Keys or values of `shape` channels, stored in `format`.
    pub(crate) fn cache(operand: Operand, format: Format, dtype: DType, shape: &[usize]) -> Self {
        match format.record() {
            Some((_, bytes)) => Self {
                // Packed pages of index keys are aligned no further, unless their rows are a multiple of 4.
                alignment: if format.is_index_key() { 4 } else { VECTOR_BYTES },
                ..Self::slabs(operand, DType::U8, &[shape[0], shape[1], 1, bytes])
            },
            None => Self::vectors(operand, if format == Format::Fp8 { DType::U8 } else { dtype }, shape),
        }
    }

    pub(crate) fn aligned(self) -> Self {
        Self { alignment: VECTOR_BYTES, ..self }
    }

    pub(crate) fn written(self) -> Self {
        Self { written: true, ..self }
    }

    pub(crate) fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// The same for the host, where any alignment will do.
    pub(crate) fn unaligned(self) -> Self {
        Self { alignment: 1, ..self }
    }

    /// Checks a tensor that starts at `address`, with `strides` in elements or else packed.
    #[inline]
    pub(super) fn place(&self, address: u64, strides: Option<Strides>) -> Result<Tensor, TensorFault> {
        if let Some(given) = strides.filter(|given| given.rank != self.rank) {
            return Err(TensorFault::Rank { expected: self.rank, found: given.rank });
        }
        if self.elements() == 0 {
            return Ok(Tensor::ABSENT);
        }
        if address == 0 {
            return Err(TensorFault::Missing);
        }
        if !address.is_multiple_of(self.alignment) {
            return Err(TensorFault::Misaligned { address, alignment: self.alignment });
        }
        let tensor = self.measure(address, strides)?;
        if self.written && self.overlaps_itself(&tensor) {
            return Err(TensorFault::Overlap(self.operand));
        }
        Ok(tensor)
    }

    /// Checks each stride, and adds up the bytes that the tensor spans.
    fn measure(&self, address: u64, given: Option<Strides>) -> Result<Tensor, TensorFault> {
        let size = self.dtype.size() as u64;
        let mut tensor = Tensor { address, strides: [0; MAX_RANK], span: size };
        let mut packed = size;
        for dimension in (0..self.rank).rev() {
            let extent = self.shape[dimension] as u64;
            let free = dimension < self.strided;
            let bytes = match given {
                // The stride of a single element means nothing, and frameworks leave anything there.
                _ if extent == 1 && free => packed.min(STRIDE_LIMIT / 2).next_multiple_of(self.alignment),
                Some(given) if extent > 1 => (given.elements[dimension] as u64).saturating_mul(size),
                _ => packed,
            };
            if bytes >= STRIDE_LIMIT {
                return Err(TensorFault::Unaddressable);
            }
            if !free && bytes != packed {
                return Err(TensorFault::NotContiguous { dimension });
            }
            if free && !bytes.is_multiple_of(self.alignment) {
                return Err(TensorFault::MisalignedStride { dimension, bytes, alignment: self.alignment });
            }
            tensor.strides[dimension] = bytes;
            tensor.span = tensor.span.saturating_add(bytes.saturating_mul(extent - 1));
            packed = packed.saturating_mul(extent);
        }
        // A span that saturated fails here, since the address is not 0.
        address.checked_add(tensor.span).map(|_| tensor).ok_or(TensorFault::Unaddressable)
    }

    /// Elements are apart if each stride steps over everything that the smaller strides span.
    fn overlaps_itself(&self, tensor: &Tensor) -> bool {
        let mut dimensions: [_; MAX_RANK] = std::array::from_fn(|d| (tensor.strides[d], self.shape[d] as u64));
        dimensions.sort_unstable();
        let mut span = self.dtype.size() as u64;
        dimensions.into_iter().filter(|&(_, extent)| extent > 1).any(|(stride, extent)| {
            let overlaps = stride < span;
            span += stride * (extent - 1);
            overlaps
        })
    }
}
