//! `fmha norm-rope`, `fmha append` and `fmha compress`.

mod check;
mod infer;
mod operation;

use anyhow::{Context, Result, bail, ensure};
use fmha::Operand::{self, *};

use crate::arguments::{CompressFlags, NormRopeFlags, PoolFlags, RowFlags};
use crate::case::{CaseFile, Named};
use crate::result_file::Output;
use crate::{Verdict, run};
use infer::Header;
use operation::Operation;

pub fn norm_rope(flags: &NormRopeFlags) -> Result<Verdict> {
    command(&flags.rows, &[X, Positions, RopeTable, Weight], |header| header.norm_rope(flags).map(Operation::NormRope))
}

pub fn append(flags: &PoolFlags) -> Result<Verdict> {
    let inputs = [K, NewK, Slots, V, NewV, KRope, NewKRope, KScale, VScale, Positions, RopeTable, Weight];
    command(&flags.rows, &inputs, |header| header.append(flags).map(Operation::Append))
}

pub fn compress(flags: &CompressFlags) -> Result<Verdict> {
    let inputs = [EntryPool, Kv, Gate, Bias, State, KvLens, PageTable, RopeTable, StateSlots, CuSeqlensQ, Weight];
    command(&flags.pool.rows, &inputs, |header| header.compress(flags).map(Operation::Compress))
}

fn command(flags: &RowFlags, known: &[Operand], infer: impl Fn(&Header) -> Result<Operation>) -> Result<Verdict> {
    let output = Output::new(flags.output.as_deref(), Some(&flags.case))?;
    let (operation, inputs) = read(flags, known, infer).with_context(|| flags.case.display().to_string())?;

    let device = run::plan(&flags.device, |device| operation.plan(device))?.map(|plan| plan.device().clone());
    let results = operation.run(device.as_ref(), &inputs)?;
    let verdict =
        if flags.check { check::check(operation, device.as_ref(), inputs, &results)? } else { Verdict::Right };
    output.finish(&results)?;
    Ok(verdict)
}

/// Reads the data only once the shapes agree with each other and with the limits.
fn read(
    flags: &RowFlags,
    known: &[Operand],
    infer: impl Fn(&Header) -> Result<Operation>,
) -> Result<(Operation, Named)> {
    let file = CaseFile::open(&flags.case, known)?;
    let header = Header(&file.declared);
    let operation = infer(&header)?;
    let mut layouts = operation.layouts()?;
    layouts.retain(|layout| known.contains(&layout.operand()));
    if let Some(unused) = file.declared.keys().find(|&&operand| layouts.iter().all(|it| it.operand() != operand)) {
        bail!("tensor `{unused}` has no part in a call with these other tensors");
    }
    for layout in &layouts {
        let (operand, due) = (layout.operand(), layout.shape());
        let found = header.shape(operand)?;
        ensure!(found == due, "tensor `{operand}` has the shape {found:?}, and the other tensors ask for {due:?}");
    }
    let (mut named, mut inputs) = (file.read()?, Named::new());
    for layout in layouts {
        let operand = layout.operand();
        let tensor = named.remove(&operand).context("it is missing").and_then(|tensor| tensor.convert(layout.dtype()));
        inputs.insert(operand, tensor.with_context(|| format!("tensor `{operand}`"))?);
    }
    Ok((operation, inputs))
}
