//! The types and shapes of the tensors of a call.

use fmha::{DType, Format, Layout, Operand, TensorFault};

use crate::error::{Result, fault, invalid, wrong_type};

/// A tensor's name, the name of its torch type, and its shape.
pub type Spec = (String, String, Vec<usize>);

pub struct Shapes(Vec<Given>);

struct Given {
    operand: Operand,
    dtype: String,
    shape: Vec<usize>,
}

pub fn operand(name: &str) -> Result<Operand> {
    Operand::from_name(name).ok_or_else(|| invalid(format!("there is no tensor `{name}`")))
}

fn torch_names(dtype: DType) -> &'static [&'static str] {
    match dtype {
        DType::Bf16 => &["torch.bfloat16"],
        DType::F16 => &["torch.float16"],
        DType::F32 => &["torch.float32"],
        DType::I32 => &["torch.int32", "torch.uint32"],
        DType::I64 => &["torch.int64"],
        DType::U8 => &["torch.float8_e4m3fn", "torch.uint8"],
        DType::Bool => &["torch.bool"],
        _ => &[],
    }
}

impl Given {
    fn holds(&self, dtype: DType) -> bool {
        torch_names(dtype).contains(&self.dtype.as_str())
    }

    /// The first of `allowed` that the tensor holds.
    fn dtype_among(&self, allowed: &[DType]) -> Result<DType> {
        allowed.iter().copied().find(|&dtype| self.holds(dtype)).ok_or_else(|| {
            let names: Vec<_> = allowed.iter().flat_map(|&dtype| torch_names(dtype)).copied().collect();
            wrong_type(format!("tensor `{}` must be {}, not {}", self.operand, names.join(" or "), self.dtype))
        })
    }
}

impl Shapes {
    pub fn new(specs: Vec<Spec>) -> Result<Self> {
        let given = |(name, dtype, shape): Spec| Ok(Given { operand: operand(&name)?, dtype, shape });
        specs.into_iter().map(given).collect::<Result<_>>().map(Self)
    }

    pub fn has(&self, operand: Operand) -> bool {
        self.0.iter().any(|given| given.operand == operand)
    }

    fn get(&self, operand: Operand) -> Result<&Given> {
        self.0.iter().find(|given| given.operand == operand).ok_or_else(|| fault(operand, TensorFault::Missing))
    }

    /// The extents of a tensor whose dimensions mean `names`.
    pub fn dims<const N: usize>(&self, operand: Operand, names: [&str; N]) -> Result<[usize; N]> {
        let shape = &self.get(operand)?.shape[..];
        let refuse = |_| invalid(format!("tensor `{operand}` must be [{}], not {shape:?}", names.join(", ")));
        shape.try_into().map_err(refuse)
    }

    pub fn rank(&self, operand: Operand) -> Result<usize> {
        Ok(self.get(operand)?.shape.len())
    }

    pub fn last_dim(&self, operand: Operand) -> Result<usize> {
        Ok(self.get(operand)?.shape.last().copied().unwrap_or(1))
    }

    /// The channels of a tensor and of that of its `rope`, if there is one.
    pub fn head_dim(&self, operand: Operand, rope: Operand) -> Result<usize> {
        Ok(self.last_dim(operand)?.saturating_add(self.last_dim(rope).unwrap_or(0)))
    }

    /// The type of a tensor that must have a 16-bit one.
    pub fn dtype(&self, operand: Operand) -> Result<DType> {
        self.dtype_among(operand, &[DType::Bf16, DType::F16])
    }

    /// The first of `allowed` that a tensor holds.
    pub fn dtype_among(&self, operand: Operand, allowed: &[DType]) -> Result<DType> {
        self.get(operand)?.dtype_among(allowed)
    }

    /// The format of a cache or a pool, for heads of `dim` channels. Rows of 288 bytes are FP8 if those have as many.
    pub fn format_for(&self, operand: Operand, dim: usize) -> Result<Format> {
        let format = self.format(operand)?;
        Ok(if format != Format::Plain && self.last_dim(operand)? == dim { Format::Fp8 } else { format })
    }

    /// The format of a pool.
    pub fn format(&self, operand: Operand) -> Result<Format> {
        Ok(match (self.get(operand)?.holds(DType::U8), self.last_dim(operand)?) {
            (false, _) => Format::Plain,
            (true, bytes) => Format::from_record_bytes(bytes).unwrap_or(Format::Fp8),
        })
    }

    /// Refuses any tensor that the plan does not take as it is.
    pub fn check(&self, layouts: &[Layout]) -> Result<()> {
        for given @ Given { operand, shape, .. } in &self.0 {
            let layout = layouts.iter().find(|layout| layout.operand() == *operand);
            let layout = layout.ok_or_else(|| fault(*operand, TensorFault::Unexpected))?;
            given.dtype_among(&[layout.dtype()])?;
            if shape != layout.shape() {
                return Err(invalid(format!("tensor `{operand}` must have shape {:?}, not {shape:?}", layout.shape())));
            }
        }
        Ok(())
    }
}
