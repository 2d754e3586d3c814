//! The operation that a file's header and the flags describe.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use fmha::Operand::{self, *};
use fmha::{Append, Compress, DType, Format, NormRope, Quantise, Queries, RowTransform};
use safetensors::tensor::TensorInfo;

use crate::arguments::{CompressFlags, NormRopeFlags, PoolFlags, RowFlags};
use crate::tensor::{is_bytes, stored, type_name};

pub struct Header<'a>(pub &'a BTreeMap<Operand, TensorInfo>);

impl Header<'_> {
    pub fn norm_rope(&self, NormRopeFlags { rows, quantise }: &NormRopeFlags) -> Result<NormRope> {
        self.dtype(&[X], &[DType::Bf16])?;
        let (batch, [tokens, heads, dim]) = match *self.shape(X)? {
            [batch, tokens, heads, dim] => (Some(batch), [tokens, heads, dim]),
            _ => (None, self.dims(X, ["tokens", "H", "D"])?),
        };
        Ok(NormRope::new(tokens, heads, dim, self.transform(rows)?)
            .batch(batch)
            .quantise(quantise.as_deref().map(|name| if name == "fp4" { Quantise::Fp4 } else { Quantise::Fp8 }))
            .pow2_scale(!rows.no_pow2_scale)
            .arch(rows.device.arch()))
    }

    pub fn append(&self, flags: &PoolFlags) -> Result<Append> {
        let [tokens, kv_heads, dim] = self.dims(NewK, ["tokens", "Hkv", "D"])?;
        let [pages, page_size, ..] = self.dims(K, ["pages", "P", "Hkv", "D"])?;
        let (format, rows) = (self.format(K, flags)?, &flags.rows);
        let alike = &[NewK, NewV, NewKRope, K, V, KRope][..if format == Format::Plain { 6 } else { 3 }];
        let rope = if self.has(NewKRope) { self.dims(NewKRope, ["tokens", "Hkv", "64"])?[2] } else { 0 };
        let dim = dim.saturating_add(rope);
        let mut append =
            Append::new(self.dtype(alike, &[DType::Bf16, DType::F16])?, tokens, kv_heads, dim, pages, page_size);
        if self.has(NewV) {
            append.v_dim = self.dims(NewV, ["tokens", "Hkv", "D"])?[2];
        }
        if self.info(Slots)?.dtype == stored(DType::I64) {
            append.slots_dtype = DType::I64;
        }
        let is_steered = rows.eps.is_some() || rows.no_norm || rows.hadamard;
        ensure!(self.has(Positions) || !is_steered, "--eps, --no-norm and --hadamard need the tensor `positions`");
        Ok(append
            .k_as_v(!self.has(NewV))
            .k_rope(self.has(NewKRope))
            .format(format)
            .transform(self.has(Positions).then(|| self.transform(rows)).transpose()?)
            .pow2_scale(!rows.no_pow2_scale)
            .arch(rows.device.arch()))
    }

    pub fn compress(
        &self,
        &CompressFlags { pool: ref flags, compress_ratio: ratio }: &CompressFlags,
    ) -> Result<Compress> {
        let (tokens, columns) = if self.has(CuSeqlensQ) {
            let ([total, columns], [offsets]) = (self.dims(Kv, ["total", "C"])?, self.dims(CuSeqlensQ, ["B+1"])?);
            (Queries::Ragged { batch: offsets.saturating_sub(1), total, max_len: total }, columns)
        } else {
            let [batch, len, columns] = self.dims(Kv, ["B", "T", "C"])?;
            (Queries::Dense { batch, len }, columns)
        };
        let [pages, page_size, ..] = self.dims(EntryPool, ["pages", "P", "1", "D"])?;
        let [_, max_pages] = self.dims(PageTable, ["B", "max_pages"])?;
        let [rings, ring_rows, _] = self.dims(State, ["rings", "R", "2C"])?;
        let (format, rows) = (self.format(EntryPool, flags)?, &flags.rows);
        if format == Format::Plain {
            self.dtype(&[EntryPool], &[DType::Bf16])?;
        }
        let (dtype, dim) =
            (self.dtype(&[Kv, Gate], &[DType::F32, DType::Bf16])?, if ratio == 4 { columns / 2 } else { columns });
        Ok(Compress::new(dtype, tokens, dim, ratio, self.transform(rows)?, [pages, page_size, max_pages])
            .format(format)
            .pow2_scale(!rows.no_pow2_scale)
            .rings(rings)
            .ring_rows(ring_rows)
            .state_slots(self.has(StateSlots))
            .arch(rows.device.arch()))
    }

    pub fn shape(&self, operand: Operand) -> Result<&[usize]> {
        Ok(&self.info(operand)?.shape)
    }

    fn has(&self, operand: Operand) -> bool {
        self.0.contains_key(&operand)
    }

    fn info(&self, operand: Operand) -> Result<&TensorInfo> {
        self.0.get(&operand).with_context(|| format!("tensor `{operand}` is missing"))
    }

    fn dims<const N: usize>(&self, operand: Operand, names: [&str; N]) -> Result<[usize; N]> {
        let shape = self.shape(operand)?;
        shape
            .try_into()
            .ok()
            .with_context(|| format!("tensor `{operand}` must be [{}], not {shape:?}", names.join(",")))
    }

    /// The type of the first of `operands`. Those of the others that are there must have it too.
    fn dtype(&self, operands: &[Operand], allowed: &[DType]) -> Result<DType> {
        let (first, found) = (operands[0], self.info(operands[0])?.dtype);
        let Some(&dtype) = allowed.iter().find(|&&dtype| stored(dtype) == found) else {
            let names: Vec<_> = allowed.iter().map(DType::to_string).collect();
            bail!("tensor `{first}` must be {}, not {}", names.join(" or "), type_name(found));
        };
        match operands.iter().find(|other| self.0.get(other).is_some_and(|info| info.dtype != found)) {
            Some(other) => bail!("tensor `{other}` must be {dtype}, as `{first}` is"),
            None => Ok(dtype),
        }
    }

    fn transform(&self, flags: &RowFlags) -> Result<RowTransform> {
        let default = RowTransform::new(self.dims(RopeTable, ["rows", "64"])?[0]);
        Ok(default
            .eps(flags.eps.or(default.eps).filter(|_| !flags.no_norm))
            .weight(self.has(Weight))
            .hadamard(flags.hadamard))
    }

    fn format(&self, pool: Operand, flags: &PoolFlags) -> Result<Format> {
        let TensorInfo { dtype, shape, .. } = self.info(pool)?;
        // Rows of 288 bytes are FP8 if the new ones have as many channels.
        let channels = self.0.get(&NewK).and_then(|new| new.shape.last());
        let record = shape.last().filter(|&bytes| Some(bytes) != channels).copied().and_then(Format::from_record_bytes);
        let format = if is_bytes(*dtype) { record.unwrap_or(Format::Fp8) } else { Format::Plain };
        match flags.interleaved {
            true => format.interleaved().context("--interleaved is for records of 528 or 288 bytes"),
            false => Ok(format),
        }
    }
}
