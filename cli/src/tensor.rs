//! A packed tensor in host memory, in any type that a file may have.

use anyhow::{Result, bail, ensure};
use fmha::{DType, bf16, f16};
use safetensors::Dtype;

#[derive(Debug, Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// The name that files have for one of the library's types.
pub fn stored(dtype: DType) -> Dtype {
    match dtype {
        DType::Bf16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
        DType::F32 => Dtype::F32,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::Bool => Dtype::BOOL,
        _ => Dtype::U8,
    }
}

/// Whether it is a type in which people keep FP8 caches.
pub fn is_bytes(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F8_E4M3 | Dtype::U8 | Dtype::I8)
}

pub fn type_name(dtype: Dtype) -> String {
    dtype.to_string().to_lowercase()
}

impl Tensor {
    /// Rounds `values` to bf16, f16 or f32.
    pub fn from_floats(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let values = values.into_iter();
        let bytes = match dtype {
            DType::Bf16 => values.flat_map(|value| bf16::from_f64(value).to_le_bytes()).collect(),
            DType::F16 => values.flat_map(|value| f16::from_f64(value).to_le_bytes()).collect(),
            _ => values.flat_map(|value| (value as f32).to_le_bytes()).collect(),
        };
        Self { dtype: stored(dtype), shape: shape.to_vec(), bytes }
    }

    pub fn floats(&self) -> Result<Vec<f64>> {
        Ok(match self.dtype {
            Dtype::BF16 => self.decode(|bits| bf16::from_le_bytes(bits).to_f64()),
            Dtype::F16 => self.decode(|bits| f16::from_le_bytes(bits).to_f64()),
            Dtype::F32 => self.decode(|bits| f32::from_le_bytes(bits).into()),
            Dtype::F64 => self.decode(f64::from_le_bytes),
            other => bail!("it must be bf16, f16, f32 or f64, not {}", type_name(other)),
        })
    }

    /// What does not fit i32 saturates, so that it stays out of every range.
    pub fn ints(&self) -> Result<Vec<i32>> {
        let narrow = |value: i128| value.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        macro_rules! widths {
            ($($dtype:ident $type:ty),*) => {
                match self.dtype {
                    $(Dtype::$dtype => Ok(self.decode(|bits| narrow(<$type>::from_le_bytes(bits).into()))),)*
                    other => bail!("it must hold integers, not {}", type_name(other)),
                }
            };
        }
        widths!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64)
    }

    fn decode<T, const N: usize>(&self, element: impl Fn([u8; N]) -> T) -> Vec<T> {
        self.bytes.as_chunks().0.iter().map(|&bits| element(bits)).collect()
    }

    pub fn convert(self, to: DType) -> Result<Self> {
        match to {
            _ if self.dtype == stored(to) => Ok(self),
            DType::U8 => {
                ensure!(is_bytes(self.dtype), "it must be f8_e4m3 or bytes, as `k` is, not {}", type_name(self.dtype));
                Ok(self)
            }
            DType::I32 => {
                let bytes = self.ints()?.into_iter().flat_map(i32::to_le_bytes).collect();
                Ok(Self { dtype: Dtype::I32, bytes, ..self })
            }
            _ => {
                let values = self.floats()?;
                let rounded = Self::from_floats(to, &self.shape, values.iter().copied());
                let mut pairs = values.into_iter().zip(rounded.floats()?);
                if let Some((value, _)) = pairs.find(|(value, rounded)| value.is_finite() && rounded.is_infinite()) {
                    bail!("it holds {value:e}, which is too large for {to}");
                }
                Ok(rounded)
            }
        }
    }

    /// Exchanges a dimension with the next.
    pub fn swap(mut self, dimension: usize) -> Self {
        let [rows, columns] = [dimension, dimension + 1].map(|dimension| self.shape[dimension]);
        self.shape.swap(dimension, dimension + 1);
        if self.bytes.is_empty() {
            return self;
        }
        let cell = self.shape[dimension + 2..].iter().product::<usize>() * self.dtype.bitsize() / 8;
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for matrix in self.bytes.chunks(rows * columns * cell) {
            for (row, column) in (0..columns).flat_map(|column| (0..rows).map(move |row| (row, column))) {
                bytes.extend_from_slice(&matrix[(row * columns + column) * cell..][..cell]);
            }
        }
        Self { bytes, ..self }
    }
}
