//! From tensors as people save them to a problem with its inputs.

mod contents;
mod file;
pub mod index_topk;
mod infer;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fmha::Operand::{self, *};
use fmha::{DType, Layout, Problem};

use crate::arguments::Run;
use crate::tensor::Tensor;
pub use file::CaseFile;
use infer::Outline;

pub type Named = BTreeMap<Operand, Tensor>;

pub struct Case {
    pub problem: Problem,
    /// In the types and shapes of the problem's layouts.
    pub inputs: Named,
    /// The shape of `q` without its channels, with only the dimensions that the file has, and tokens before heads.
    rows: Vec<usize>,
    /// Where in that the file has heads before tokens.
    heads_first: Option<usize>,
}

impl Case {
    pub fn read(path: &Path, arguments: &Run) -> Result<Self> {
        let file = CaseFile::open(path, file::INPUTS)?;
        let tensors = file.declared.iter().map(|(&operand, info)| (operand, (info.dtype, info.shape.clone())));
        Self::load(&Outline { tensors: tensors.collect(), arguments }, || file.read())
    }

    pub fn new(named: Named, arguments: &Run) -> Result<Self> {
        let tensors = named.iter().map(|(&operand, tensor)| (operand, (tensor.dtype, tensor.shape.clone())));
        Self::load(&Outline { tensors: tensors.collect(), arguments }, || Ok(named))
    }

    /// Calls `read` only once the shapes agree with each other and with the limits.
    fn load(outline: &Outline, read: impl FnOnce() -> Result<Named>) -> Result<Self> {
        let mut problem = outline.problem()?;
        let layouts: Vec<_> = problem.layouts()?.into_iter().filter(|layout| !layout.is_written()).collect();
        let is_used = |operand| layouts.iter().any(|layout| layout.operand() == operand);
        if let Some(unused) = outline.tensors.keys().find(|&&operand| !is_used(operand)) {
            bail!("tensor `{unused}` has no part in a problem with these other tensors");
        }
        layouts.iter().try_for_each(|layout| check_shape(outline, layout))?;

        let (mut named, mut inputs) = (read()?, Named::new());
        for layout in layouts {
            let operand = layout.operand();
            let tensor = fit(named.remove(&operand), outline.heads_first(operand), &layout);
            inputs.insert(operand, tensor.with_context(|| format!("tensor `{operand}`"))?);
        }
        contents::check(&mut problem, &inputs)?;
        let mut rows = outline.shape(Q)?;
        rows.pop();
        Ok(Self { problem, inputs, rows, heads_first: outline.heads_first(Q) })
    }

    /// Gives a result the dimensions that `q` has in the file, in their order.
    pub fn as_in_file(&self, operand: Operand, result: Tensor) -> Tensor {
        let shape = self.rows.iter().copied().chain((operand == Out).then_some(self.problem.v_dim)).collect();
        self.heads_first.into_iter().fold(Tensor { shape, ..result }, Tensor::swap)
    }

    /// The index in the file's `q` of row `token * heads + head`.
    pub fn index(&self, mut row: usize) -> Vec<usize> {
        let mut index = self.rows.clone();
        index.iter_mut().rev().for_each(|at| (*at, row) = (row % *at, row / *at));
        self.heads_first.into_iter().for_each(|heads| index.swap(heads, heads + 1));
        index
    }
}

/// One scale may stand for all heads, and none for 1.
fn is_scale(layout: &Layout) -> bool {
    matches!(layout.operand(), QScale | KScale | VScale)
}

/// Dimensions of one element may be left out or added.
fn check_shape(outline: &Outline, layout: &Layout) -> Result<()> {
    let (operand, significant) = (layout.operand(), |extent: &&usize| **extent != 1);
    if is_scale(layout) && outline.shape(operand).unwrap_or_default().iter().all(|&extent| extent == 1) {
        return Ok(());
    }
    let mut due = layout.shape().to_vec();
    let fits = outline.shape(operand)?.iter().filter(significant).eq(due.iter().filter(significant));
    if let (Some(_), Some(heads)) = (outline.heads_first(operand), due.len().checked_sub(3)) {
        due.swap(heads, heads + 1);
    }
    let found = &outline.tensors[&operand].1;
    ensure!(fits, "tensor `{operand}` has the shape {found:?}, and the other tensors ask for {due:?}");
    Ok(())
}

/// Gives a tensor the type and shape of its layout.
fn fit(tensor: Option<Tensor>, heads_first: Option<usize>, layout: &Layout) -> Result<Tensor> {
    let tensor = tensor.unwrap_or_else(|| Tensor::from_floats(DType::F32, &[], [1.0])).convert(layout.dtype())?;
    let mut tensor = heads_first.into_iter().fold(tensor, Tensor::swap);
    if is_scale(layout) && tensor.bytes.len() == size_of::<f32>() {
        tensor.bytes = tensor.bytes.repeat(layout.elements());
    }
    Ok(Tensor { shape: layout.shape().to_vec(), ..tensor })
}
