//! Normalises and rotates the rows of queries.

use fmha_params::ops::row::Destination;

use crate::Operand::{Out, OutScale, Positions, X};
use crate::error::require;
use crate::lowering::{Lowering, Operation, Target, operation_methods};
use crate::problem::check_heads;
use crate::rows::{self, RowLaunch};
use crate::setters::setters;
use crate::tensors::Operands;
use crate::{Arch, DType, Layout, Operand, Result, RowTransform, limits};

/// Takes each head's row through a [`RowTransform`], and perhaps quantises it for the indexer.
///
/// | Tensor | Shape |
/// |---|---|
/// | `x` | `[tokens, heads, head_dim]`, bf16 |
/// | `positions` | `[tokens]`, i32 |
/// | `rope_table`, `weight` | those of the [`RowTransform`] |
/// | `out` | that of `x`: bf16, or e4m3 codes if it is quantised |
/// | `out_scale`, if it is quantised | `[tokens, heads]`, f32 |
///
/// In [`Plan::run_raw`](crate::Plan::run_raw), an `out` of bf16 may have the address and the strides of `x`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("RMSNorm", "RoPE"))]
pub struct NormRope {
    /// Tokens, in each sequence if there is a `batch`.
    pub tokens: usize,
    /// Rows of a token.
    pub heads: usize,
    /// Channels in a row: 512 or 128.
    pub head_dim: usize,
    /// What is done to a row.
    pub transform: RowTransform,
    /// The extent of a dimension before the tokens, if the tensors have one.
    pub batch: Option<usize>,
    /// How the result is quantised, if at all.
    pub quantise: Option<Quantise>,
    /// Whether `out_scale` is rounded up to a power of two.
    pub pow2_scale: bool,
    /// Whether the rows come from `out`, and there is no `x`.
    pub in_place: bool,
    /// The architecture whose kernels run, if not the device's own.
    pub arch: Option<Arch>,
}

/// How [`NormRope`] quantises rows of 128 channels. Either way the result is e4m3 codes, and an f32 scale for each row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantise {
    /// As [`Format::Fp8Index`](crate::Format::Fp8Index) does.
    Fp8,
    /// The same, after the rounding of [`Format::Fp4Index`](crate::Format::Fp4Index). The scale is always a power of two.
    Fp4,
}

impl NormRope {
    /// Transforms `[tokens, heads, head_dim]`.
    pub fn new(tokens: usize, heads: usize, head_dim: usize, transform: RowTransform) -> Self {
        Self {
            tokens,
            heads,
            head_dim,
            transform,
            batch: None,
            quantise: None,
            pow2_scale: true,
            in_place: false,
            arch: None,
        }
    }

    setters! {
        /// Puts a dimension of so many sequences before the tokens of every tensor.
        batch: Option<usize>,
        /// Quantises the result.
        quantise: Option<Quantise>,
        /// Without it, the scale of [`Quantise::Fp8`] is the row's largest magnitude over 448.
        pow2_scale: bool,
        /// Takes the rows from `out`. They cannot be quantised there.
        in_place: bool,
        /// Runs this architecture's kernels.
        arch: Option<Arch>,
    }

    operation_methods!();

    fn per_token(&self, inner: &[usize]) -> Vec<usize> {
        [self.batch.as_slice(), &[self.tokens], inner].concat()
    }
}

impl Operation for NormRope {
    fn checked_layouts(&self) -> Result<Vec<Layout>> {
        let &Self { heads, head_dim, quantise, .. } = self;
        check_heads(heads)?;
        let mut layouts = self.transform.checked_layouts(head_dim)?;
        require(quantise.is_none() || head_dim == 128, "only rows of 128 channels can be quantised")?;
        require(quantise.is_none() || !self.in_place, "rows cannot be quantised in place")?;
        rows::check_pow2_scale(self.pow2_scale, quantise.is_some())?;
        let tokens = self.batch.unwrap_or(1).saturating_mul(self.tokens);
        limits::check_product("rows (tokens times heads)", tokens, heads, limits::ROWS)?;

        let (shape, out_dtype) = (self.per_token(&[heads, head_dim]), quantise.map_or(DType::Bf16, |_| DType::U8));
        layouts.extend((!self.in_place).then(|| Layout::vectors(X, DType::Bf16, &shape)));
        layouts.push(Layout::packed(Positions, DType::I32, &self.per_token(&[])));
        layouts.push(Layout::vectors(Out, out_dtype, &shape).written());
        layouts.extend(quantise.map(|_| Layout::packed(OutScale, DType::F32, &self.per_token(&[heads])).written()));
        Ok(layouts)
    }

    fn forced_arch(&self) -> Option<Arch> {
        self.arch
    }

    fn is_empty(&self) -> bool {
        self.tokens == 0 || self.batch == Some(0)
    }

    fn lower(&self, target: Target) -> Result<Box<dyn Lowering>> {
        let &Self { tokens, heads, head_dim: dim, transform, batch, in_place, .. } = self;
        let through_fp4 = self.quantise == Some(Quantise::Fp4);
        let pow2_scale = self.pow2_scale || through_fp4;
        let shape = [batch.unwrap_or(1), tokens, heads];
        let launch = RowLaunch { shape, dim, transform: Some(transform), cache: Default::default(), by_tokens: false };
        Ok(launch.lower(target, move |tensors: &Operands| {
            let of =
                |operand: Operand| if batch.is_some() { tensors[operand].rows() } else { tensors[operand].flat_rows() };
            let destination = Destination { pow2_scale, through_fp4, ..rows::in_tensor(of(Out), of(OutScale)) };
            (of(if in_place { Out } else { X }), destination)
        }))
    }
}
