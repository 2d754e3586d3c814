//! The right results, and how far others are from them.

use std::fmt;

use super::math::dot;
use super::memory::filled;
use crate::{DType, Error, Operand, Result, TensorFault};

/// The right results of an operation, packed. A row is one head of one token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Expected {
    /// `[rows, width]`.
    pub out: Vec<f64>,
    /// `[rows]`.
    pub lse: Vec<f64>,
    /// `[rows]`, for attention.
    pub row_max: Vec<f64>,
    /// `[rows]`, for attention.
    pub row_sum: Vec<f64>,
    /// `[rows]`: false for ragged rows outside every sequence, which are neither written nor compared, unless the
    /// problem has [`clear_padding`](crate::Problem::clear_padding()).
    pub written: Vec<bool>,
    /// The channels in a row of `out`.
    pub width: usize,
    /// The type of the inputs, which sets the tolerance.
    pub dtype: DType,
    /// Whether the rows have met only one rounding, which tightens it.
    is_rounded_once: bool,
    /// Whether the weights may have been rounded to e4m3, which widens it.
    pub(super) has_fp8_products: bool,
}

impl Expected {
    /// Rows that see no key.
    pub(super) fn new(dtype: DType, rows: usize, width: usize) -> Result<Self> {
        Ok(Self {
            out: filled(0.0, rows * width)?,
            lse: filled(f64::NEG_INFINITY, rows)?,
            row_max: filled(f64::NEG_INFINITY, rows)?,
            row_sum: filled(0.0, rows)?,
            written: filled(true, rows)?,
            width,
            dtype,
            is_rounded_once: false,
            has_fp8_products: false,
        })
    }

    /// Rows of zeros, for the result of a [`RowTransform`](crate::RowTransform).
    pub(super) fn of_rows(rows: usize, width: usize) -> Result<Self> {
        Ok(Self { is_rounded_once: true, ..Self::new(DType::Bf16, rows, width)? })
    }

    /// Compares every row of a packed result with this one, and reports the worst.
    ///
    /// | Tensor | Error | Tolerance |
    /// |---|---|---|
    /// | `out` | `\|found - right\| / \|right\|`, in L2 | 1e-2 for bf16, 2e-3 for f16, 6e-2 for FP8 products; 4e-3 for the rows of `norm_rope` and `compress` |
    /// | `lse`, `row_max` | `\|found - right\|` | `1e-3 + 1e-5 \|right\|` |
    /// | `row_sum` | `\|found - right\| / right` | that of `lse` |
    ///
    /// A row of zeros must be exact. Underflow in `out`, which no result can avoid, is no error. Where the right value is
    /// NaN or infinite, the result must be the same, and the rest of the row is judged without it. Any other NaN fails.
    /// A row with a NaN among its scores has no maximum, so its `row_max` is not compared.
    pub fn compare<T: Copy + Into<f64>>(&self, operand: Operand, found: &[T]) -> Result<Comparison> {
        let (right, width) = match operand {
            Operand::Out => (&self.out, self.width),
            Operand::Lse => (&self.lse, 1),
            Operand::RowMax => (&self.row_max, 1),
            Operand::RowSum => (&self.row_sum, 1),
            _ => return Err(TensorFault::Unexpected.of(operand)),
        };
        if found.len() != right.len() {
            return Err(Error::Invalid(format!("`{operand}` has {} elements, not {}", right.len(), found.len())));
        }
        let mut worst = Comparison { operand, row: 0, error: 0.0, tolerance: 0.0, cosine: 1.0 };
        let mut worst_share = -1.0;
        for (row, (found, right)) in found.chunks(width).zip(right.chunks(width)).enumerate() {
            if !self.written[row] || (operand == Operand::RowMax && self.lse[row].is_nan()) {
                continue;
            }
            let (found, right): (Vec<_>, Vec<_>) =
                found.iter().zip(right).map(|(&found, &right)| comparable(found.into(), right)).unzip();
            let (error, tolerance) = self.measure(operand, row, &found, &right);
            let share = if error.is_nan() { f64::INFINITY } else { error / tolerance };
            if share > worst_share {
                (worst_share, worst) = (share, Comparison { row, error, tolerance, ..worst });
            }
            if operand == Operand::Out && found != right {
                // A row of zeros gives NaN, which `min` passes over: it has no direction, and its error speaks for it.
                worst.cosine = worst.cosine.min(dot(&found, &right) / (norm(&found) * norm(&right)));
            }
        }
        Ok(worst)
    }

    /// One row's error and tolerance.
    fn measure(&self, operand: Operand, row: usize, found: &[f64], right: &[f64]) -> (f64, f64) {
        let logarithmic = |value: f64| 1e-3 + if value.is_finite() { 1e-5 * value.abs() } else { 0.0 };
        let (error, tolerance) = match operand {
            Operand::Out => self.measure_out(found, right),
            Operand::RowSum => ((found[0] - right[0]).abs() / right[0], logarithmic(self.lse[row])),
            _ => ((found[0] - right[0]).abs(), logarithmic(right[0])),
        };
        (if found == right { 0.0 } else { error }, tolerance)
    }

    fn measure_out(&self, found: &[f64], right: &[f64]) -> (f64, f64) {
        // Half of f16's least step; for bf16, the least normal number, below which GPUs flush to zero.
        let (underflow, tolerance) = match self.dtype {
            DType::F16 => (0.5_f64.powi(25), 2e-3),
            _ if self.has_fp8_products => (f32::MIN_POSITIVE.into(), 6e-2),
            _ => (f32::MIN_POSITIVE.into(), if self.is_rounded_once { 4e-3 } else { 1e-2 }),
        };
        let differences = found.iter().zip(right).map(|(found, right)| (found - right).abs());
        let differences: Vec<_> = differences.map(|by| if by <= underflow { 0.0 } else { by - underflow }).collect();
        let distance = norm(&differences);
        (if distance == 0.0 { 0.0 } else { distance / norm(right) }, tolerance)
    }
}

/// An element that is rightly NaN or infinite counts as 0 on both sides.
fn comparable(found: f64, right: f64) -> (f64, f64) {
    let agree = (found == right && right.is_infinite()) || (found.is_nan() && right.is_nan());
    if agree { (0.0, 0.0) } else { (found, right) }
}

fn norm(values: &[f64]) -> f64 {
    dot(values, values).sqrt()
}

/// The row of a result that comes nearest to its tolerance, or goes furthest past it.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Comparison {
    /// The tensor that was compared.
    pub operand: Operand,
    /// The row: `token * heads + head`.
    pub row: usize,
    /// Its error.
    pub error: f64,
    /// What its error may be.
    pub tolerance: f64,
    /// The least cosine between a row of `out` and its right value, over all rows; 1 for other tensors.
    pub cosine: f64,
}

impl Comparison {
    /// Whether every row is within its tolerance.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operand, row, error, tolerance, .. } = self;
        let verdict = if self.passed() { "within" } else { "past" };
        write!(f, "{operand}: the worst row, {row}, is off by {error:.2e}, {verdict} the tolerance of {tolerance:.2e}")
    }
}
