//! Checked tensors in host memory.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::sync::LazyLock;
use std::{ptr, slice};

use half::f16;

use super::e4m3::from_e4m3;
use crate::tensors::Tensor;
use crate::{DType, Layout, Operand, Result, TensorFault, Tensors};

/// The tensors of one call: `views[Operand::Q]`.
pub(super) struct Views<'a>(Vec<View<'a>>);

impl<'a> Views<'a> {
    /// Checks `tensors` against the layouts that are read.
    pub fn inputs(mut layouts: Vec<Layout>, tensors: &'a mut Tensors<'_>) -> Result<Self> {
        layouts.retain(|layout| !layout.is_written());
        Self::all(layouts, tensors)
    }

    pub fn all(layouts: Vec<Layout>, tensors: &'a mut Tensors<'_>) -> Result<Self> {
        let layouts: Vec<_> = layouts.into_iter().map(Layout::unaligned).collect();
        let (operands, _) = tensors.check(&layouts, |buffer| buffer.lend_to_host())?;
        let view = |&operand| {
            let layout = layouts.iter().find(|layout| layout.operand() == operand);
            let layout = layout.copied().unwrap_or(Layout::packed(operand, DType::U8, &[0]));
            View { layout, tensor: operands[operand], memory: PhantomData }
        };
        Ok(Self(Operand::ALL.iter().map(view).collect()))
    }
}

impl<'a> Index<Operand> for Views<'a> {
    type Output = View<'a>;

    fn index(&self, operand: Operand) -> &View<'a> {
        &self.0[operand as usize]
    }
}

impl<'a> IndexMut<Operand> for Views<'a> {
    fn index_mut(&mut self, operand: Operand) -> &mut View<'a> {
        &mut self.0[operand as usize]
    }
}

/// One tensor. An index may leave out trailing dimensions, which count as 0.
pub(super) struct View<'a> {
    pub layout: Layout,
    tensor: Tensor,
    memory: PhantomData<&'a ()>,
}

impl View<'_> {
    fn offset(&self, index: &[usize]) -> usize {
        index.iter().zip(self.tensor.strides).map(|(at, stride)| at * stride as usize).sum()
    }

    /// The bytes from an element to the end of the tensor.
    pub fn bytes(&self, index: &[usize]) -> &[u8] {
        assert!(self.tensor.span > 0);
        let start = ptr::with_exposed_provenance(self.tensor.address as usize);
        // SAFETY: the span was checked to lie in a host buffer, which is borrowed for the view's lifetime.
        let bytes = unsafe { slice::from_raw_parts(start, self.tensor.span as usize) };
        &bytes[self.offset(index)..]
    }

    pub fn bytes_mut(&mut self, index: &[usize]) -> &mut [u8] {
        assert!(self.tensor.span > 0 && self.layout.is_written());
        let start = ptr::with_exposed_provenance_mut(self.tensor.address as usize);
        // SAFETY: as above, and the buffer of a tensor that is written was checked to be borrowed mutably.
        let bytes = unsafe { slice::from_raw_parts_mut(start, self.tensor.span as usize) };
        &mut bytes[self.offset(index)..]
    }

    pub fn int(&self, index: &[usize]) -> i32 {
        i32::from_le_bytes(self.bytes(index).as_chunks().0[0])
    }

    /// An entry of either i32 or i64.
    pub fn wide_int(&self, index: &[usize]) -> i64 {
        match self.layout.dtype() {
            DType::I64 => i64::from_le_bytes(self.bytes(index).as_chunks().0[0]),
            _ => self.int(index).into(),
        }
    }

    /// An entry that must lie in `range`.
    pub fn int_in(&self, range: std::ops::Range<usize>, index: &[usize]) -> Result<usize> {
        let value = self.int(index);
        usize::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
            let index = index.iter().zip(self.layout.shape()).fold(0, |flat, (at, extent)| flat * extent + at);
            TensorFault::BadValue { index, value }.of(self.layout.operand())
        })
    }

    /// A length, clamped to `0..=limit`.
    pub fn length(&self, limit: usize, index: &[usize]) -> usize {
        (self.int(index).max(0) as usize).min(limit)
    }

    pub fn float(&self, index: &[usize]) -> f64 {
        let mut value = [0.0];
        self.floats(index, &mut value);
        value[0]
    }

    /// An entry of a tensor that may be absent.
    pub fn float_or(&self, absent: f64, index: &[usize]) -> f64 {
        if self.tensor.span == 0 { absent } else { self.float(index) }
    }

    /// Consecutive entries. Bytes are read as e4m3, and a bool as what it adds to a score.
    pub fn floats(&self, index: &[usize], into: &mut [f64]) {
        decode(self.layout.dtype(), self.bytes(index), into);
    }

    /// The same for entries that follow each other in `dimension`.
    pub fn floats_along(&self, dimension: usize, index: &[usize], into: &mut [f64]) {
        let (bytes, stride) = (self.bytes(index), self.tensor.strides[dimension] as usize);
        for (n, value) in into.iter_mut().enumerate() {
            decode(self.layout.dtype(), &bytes[n * stride..], slice::from_mut(value));
        }
    }
}

/// Fills `into` from the start of `bytes`.
#[inline]
pub(super) fn decode(dtype: DType, bytes: &[u8], into: &mut [f64]) {
    fn each<const N: usize>(bytes: &[u8], into: &mut [f64], decode: impl Fn([u8; N]) -> f64) {
        let elements = &bytes.as_chunks().0[..into.len()];
        into.iter_mut().zip(elements).for_each(|(value, &element)| *value = decode(element));
    }
    fn look_up<const N: usize>(bytes: &[u8], into: &mut [f64], table: &[f32]) {
        let index = |bits: [u8; N]| bits.iter().rfold(0, |index, &byte| index << 8 | usize::from(byte));
        each(bytes, into, |bits| table[index(bits)].into());
    }
    static F16: LazyLock<Vec<f32>> = LazyLock::new(|| (0..=u16::MAX).map(|bits| f16::from_bits(bits).into()).collect());
    static E4M3: LazyLock<Vec<f32>> = LazyLock::new(|| (0..=u8::MAX).map(|byte| from_e4m3(byte) as f32).collect());
    match dtype {
        DType::Bf16 => each(bytes, into, |bits| f32::from_bits(u32::from(u16::from_le_bytes(bits)) << 16).into()),
        DType::F16 => look_up::<2>(bytes, into, &F16),
        DType::F32 => each(bytes, into, |bits| f32::from_le_bytes(bits).into()),
        DType::I32 => each(bytes, into, |bits| i32::from_le_bytes(bits).into()),
        DType::I64 => each(bytes, into, |bits| i64::from_le_bytes(bits) as f64),
        DType::Bool => each(bytes, into, |[byte]| if byte == 0 { f64::NEG_INFINITY } else { 0.0 }),
        DType::U8 => look_up::<1>(bytes, into, &E4M3),
    }
}
