//! Reads a case file in two steps, so that what its header declares can be refused before any of it is allocated.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fmha::Operand::{self, *};
use safetensors::tensor::{Metadata, TensorInfo};

use crate::tensor::Tensor;

/// The format's own limit.
const HEADER_BYTES: u64 = 100_000_000;

/// Those of attention.
#[rustfmt::skip]
pub const INPUTS: &[Operand] = &[
    Q, K, V, Sink, SinkBias, KvLens, PageTable, CuSeqlensQ, CuSeqlensK, QScale, KScale, VScale,
    QRope, KRope, PageOffsets, PageIndices, LastPageLens,
    Indices, TopkLens, ExtraK, ExtraIndices, ExtraTopkLens, ExtraPageTable, Positions, RopeTable,
    KeyRanges, Bias, AlibiSlopes,
];

pub struct CaseFile {
    file: File,
    pub declared: BTreeMap<Operand, TensorInfo>,
}

impl CaseFile {
    /// Reads the header, which may declare any of `inputs`.
    pub fn open(path: &Path, inputs: &[Operand]) -> Result<Self> {
        let mut file = File::open(path)?;
        let header = header(&mut file).context("it is no valid safetensors file")?;
        let mut declared = BTreeMap::new();
        for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            let operand = operand(&name, inputs)?;
            ensure!(declared.insert(operand, info.clone()).is_none(), "`{name}` is a second tensor for `{operand}`");
        }
        Ok(Self { file, declared })
    }

    /// Reads the tensors, front to back so that the file may be a pipe.
    pub fn read(mut self) -> Result<BTreeMap<Operand, Tensor>> {
        let mut declared: Vec<_> = self.declared.into_iter().collect();
        declared.sort_by_key(|(_, info)| info.data_offsets);
        let mut tensors = BTreeMap::new();
        for (operand, TensorInfo { dtype, shape, data_offsets: (start, end) }) in declared {
            let bytes = take(&mut self.file, (end - start) as u64).with_context(|| format!("tensor `{operand}`"))?;
            tensors.insert(operand, Tensor { dtype, shape, bytes });
        }
        ensure!(self.file.read(&mut [0])? == 0, "it has more data than its header declares");
        Ok(tensors)
    }
}

fn header(file: &mut File) -> Result<Metadata> {
    let length = u64::from_le_bytes(take(file, 8)?.as_chunks().0[0]);
    ensure!(length <= HEADER_BYTES, "its header would be {length} bytes long");
    Ok(serde_json::from_slice(&take(file, length)?)?)
}

/// The next `count` bytes. Memory grows only with what is really there.
fn take(file: &mut File, count: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let found = file.take(count).read_to_end(&mut bytes)? as u64;
    ensure!(found == count, "the file is cut short: {count} bytes were due, and {found} are left");
    Ok(bytes)
}

fn operand(name: &str, inputs: &[Operand]) -> Result<Operand> {
    let operand = match name.to_lowercase().as_str() {
        "query" => Some(Q),
        "key" => Some(K),
        "value" => Some(V),
        other => Operand::from_name(other),
    };
    let Some(operand) = operand.filter(|operand| inputs.contains(operand)) else {
        let known: Vec<_> = inputs.iter().map(|operand| operand.name()).collect();
        bail!("unknown tensor `{name}`; the inputs are {}", known.join(", "));
    };
    Ok(operand)
}
