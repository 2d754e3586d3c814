//! The tensors of a run, and their checks.

mod borrowed;
mod dtype;
mod layout;
mod loans;
mod memory;
mod operand;
mod overlap;
mod raw;
#[cfg(test)]
mod tests;

use std::ops::{Index, IndexMut};

use fmha_params::tensor::{PerHead, Rows};

pub use borrowed::Tensors;
pub use dtype::{DType, Scalar};
pub(crate) use dtype::{Holds, bytes_of, bytes_of_mut};
pub use layout::Layout;
pub(crate) use loans::{Lender, Loan, Loans};
pub(crate) use memory::Lend;
pub use memory::Memory;
pub use operand::Operand;
pub use raw::RawTensors;

const MAX_RANK: usize = 4;

/// A tensor that fits its [`Layout`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tensor {
    /// Its first element; 0 if it is absent or has no elements.
    pub address: u64,
    /// In bytes and below 2^40, outermost first; 0 past its rank. A dimension of one element has an aligned stride
    /// above 0, whatever the caller gave.
    pub strides: [u64; MAX_RANK],
    /// The bytes from its first element to the end of its last.
    pub span: u64,
}

impl Tensor {
    pub const ABSENT: Self = Self { address: 0, strides: [0; MAX_RANK], span: 0 };

    /// As rows of `[outer, token, head]`.
    pub fn rows(&self) -> Rows {
        let [outer, token, head, _] = self.strides;
        Rows { address: self.address, strides: [outer, token, head] }
    }

    /// As rows of `[token, head]`, with no outer dimension.
    pub fn flat_rows(&self) -> Rows {
        let [token, head, ..] = self.strides;
        Rows { address: self.address, strides: [0, token, head] }
    }

    /// As one `f32` for each head.
    pub fn per_head(&self) -> PerHead {
        PerHead { address: self.address, stride: 4 }
    }
}

/// The checked tensors of a run: `tensors[Operand::Q]`.
#[derive(Debug, Clone)]
pub(crate) struct Operands([Tensor; Operand::COUNT]);

impl Index<Operand> for Operands {
    type Output = Tensor;

    fn index(&self, operand: Operand) -> &Tensor {
        &self.0[operand as usize]
    }
}

impl IndexMut<Operand> for Operands {
    fn index_mut(&mut self, operand: Operand) -> &mut Tensor {
        &mut self.0[operand as usize]
    }
}

/// Strides as the caller gave them. `rank` may be past [`MAX_RANK`], to be refused later.
#[derive(Debug, Clone, Copy)]
struct Strides {
    elements: [usize; MAX_RANK],
    rank: usize,
}

impl Strides {
    fn new(given: &[usize]) -> Self {
        Self { elements: std::array::from_fn(|d| given.get(d).copied().unwrap_or(0)), rank: given.len() }
    }
}
