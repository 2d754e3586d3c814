//! The problem that a set of tensors and the flags describe. Only names, types and shapes count here.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use fmha::Operand::{self, *};
use fmha::{DType, Format, Keys, Mask, Pool, Problem, Queries, Selection};
use safetensors::Dtype;

use crate::arguments::{Order, Run};
use crate::tensor::{is_bytes, stored, type_name};

/// A case before its data is read.
pub struct Outline<'a> {
    pub tensors: BTreeMap<Operand, (Dtype, Vec<usize>)>,
    pub arguments: &'a Run,
}

impl Outline<'_> {
    /// The problem, with 0 for the longest ragged sequences and page lists, which only the data can tell.
    pub fn problem(&self) -> Result<Problem> {
        let ([batch, len, heads, head_dim], dtype) = (self.dense(Q)?, self.dtype()?);
        let head_dim = if self.has(QRope) { head_dim.saturating_add(self.last(QRope)?) } else { head_dim };
        let queries = match self.sequences(CuSeqlensQ, Q, batch)? {
            Some(batch) => Queries::Ragged { batch, total: len, max_len: 0 },
            None => Queries::Dense { batch, len },
        };
        let new = |keys| Problem::new(dtype, heads, head_dim, queries, keys);
        let problem = if self.is_sparse() { new(self.sparse()?) } else { self.cached(new)? };

        let Run { options, device, storage, visible, .. } = self.arguments;
        ensure!(
            !storage.interleaved || [K, ExtraK].into_iter().any(|pool| self.interleaved_format(pool).is_some()),
            "--interleaved is for pools with rows of 528 or 288 bytes"
        );
        let bias = self.tensors.get(&SinkBias).map(|(_, shape)| shape.iter().all(|&extent| extent == 1));
        ensure!(bias.is_none() || matches!(problem.mask, Mask::Segmented { .. }), "`sink_bias` needs --n-comp");
        Ok(options
            .apply(problem)
            .fp8_queries(self.has_fp8_queries())
            .q_rope(self.has(QRope))
            .k_rope(self.has(KRope))
            .chunk(visible.chunk)
            .key_ranges(self.has(KeyRanges))
            .bias(self.bias(dtype)?)
            .alibi_slopes(self.alibi_slopes(heads))
            .sink(self.has(Sink))
            .sink_bias(bias.map(|one| if one { fmha::SinkBias::Shared } else { fmha::SinkBias::PerHead }))
            .inverse_rope(self.tensors.get(&RopeTable).and_then(|(_, shape)| shape.first().copied()))
            .clear_padding(self.has(CuSeqlensQ))
            .arch(device.arch()))
    }

    /// The dimension of heads, where the file has it before that of tokens.
    pub fn heads_first(&self, operand: Operand) -> Option<usize> {
        let storage = &self.arguments.storage;
        let is_cache = matches!(operand, K | KRope) || operand == V && !storage.transposed_v;
        let ordered = matches!(operand, Q | QRope) || (!self.is_sparse() && is_cache);
        self.tensors.get(&operand)?.1.len().checked_sub(3).filter(|_| ordered && storage.layout == Order::Bhtd)
    }

    /// A tensor's shape, with tokens before heads.
    pub fn shape(&self, operand: Operand) -> Result<Vec<usize>> {
        let (_, shape) = self.tensors.get(&operand).with_context(|| format!("tensor `{operand}` is missing"))?;
        let mut shape = shape.clone();
        self.heads_first(operand).into_iter().for_each(|heads| shape.swap(heads, heads + 1));
        Ok(shape)
    }

    /// Dimensions that the file leaves out at the front are broadcast. Other floats than those of `q` become f32.
    fn bias(&self, of_queries: DType) -> Result<Option<fmha::Bias>> {
        let Some((dtype, shape)) = self.tensors.get(&Bias) else { return Ok(None) };
        ensure!((1..=4).contains(&shape.len()), "tensor `bias` must have 1 to 4 dimensions, not the shape {shape:?}");
        let extents = std::array::from_fn(|at| (at + shape.len()).checked_sub(4).map_or(1, |at| shape[at]));
        let kept = [DType::Bool, of_queries].into_iter().find(|&kept| stored(kept) == *dtype);
        Ok(Some(fmha::Bias::new(kept.unwrap_or(DType::F32), extents)))
    }

    fn alibi_slopes(&self, heads: usize) -> Option<fmha::AlibiSlopes> {
        let is_shared =
            self.tensors.get(&AlibiSlopes)?.1.iter().fold(1, |all, &extent| extent.saturating_mul(all)) == heads;
        Some(if is_shared { fmha::AlibiSlopes::PerHead } else { fmha::AlibiSlopes::PerSequence })
    }

    fn has(&self, operand: Operand) -> bool {
        self.tensors.contains_key(&operand)
    }

    fn last(&self, operand: Operand) -> Result<usize> {
        self.shape(operand)?.pop().with_context(|| format!("tensor `{operand}` has no dimensions"))
    }

    /// `[batch, tokens, heads, channels]`, with 1 for what the file leaves out.
    fn dense(&self, operand: Operand) -> Result<[usize; 4]> {
        match self.shape(operand)?[..] {
            [batch, tokens, heads, channels] => Ok([batch, tokens, heads, channels]),
            [tokens, heads, channels] => Ok([1, tokens, heads, channels]),
            [tokens, channels] => Ok([1, tokens, 1, channels]),
            ref shape => bail!("tensor `{operand}` must have 2 to 4 dimensions, not the shape {shape:?}"),
        }
    }

    /// The sequences of a ragged tensor, if it is one.
    fn sequences(&self, offsets: Operand, of: Operand, batch: usize) -> Result<Option<usize>> {
        let sequences = || {
            ensure!(batch == 1, "with `{offsets}`, `{of}` has no batch dimension");
            self.last(offsets)?.checked_sub(1).with_context(|| format!("tensor `{offsets}` is empty"))
        };
        self.has(offsets).then(sequences).transpose()
    }

    /// With `--dtype`, a `q` that has no scale is converted like any other.
    fn has_fp8_queries(&self) -> bool {
        let q = self.tensors[&Q].0;
        is_bytes(q) && self.has(QScale) || q == Dtype::F8_E4M3 && self.arguments.storage.dtype.is_none()
    }

    fn dtype(&self) -> Result<DType> {
        if let Some(dtype) = self.arguments.storage.dtype {
            return Ok(dtype.into());
        }
        if self.has_fp8_queries() {
            return Ok(DType::Bf16);
        }
        const ADVICE: &str = "pass --dtype=bf16 or --dtype=f16";
        let q = self.tensors[&Q].0;
        for operand in [Q, K, V, ExtraK, QRope, KRope] {
            let Some(&(dtype, _)) = self.tensors.get(&operand).filter(|it| operand == Q || !is_bytes(it.0)) else {
                continue;
            };
            let name = type_name(dtype);
            ensure!(
                matches!(dtype, Dtype::BF16 | Dtype::F16),
                "tensor `{operand}` is {name}, not bf16 or f16: {ADVICE}"
            );
            ensure!(dtype == q, "tensor `{operand}` is {name} and `q` is {}: {ADVICE}", type_name(q));
        }
        Ok(if q == Dtype::BF16 { DType::Bf16 } else { DType::F16 })
    }

    /// Dense, ragged or paged keys.
    fn cached(&self, new: impl Fn(Keys) -> Problem) -> Result<Problem> {
        let [outer, rows, kv_heads, _] = self.dense(K)?;
        let keys = if self.has(PageTable) {
            Keys::Paged { pages: outer, page_size: rows, max_pages: self.last(PageTable)? }
        } else if self.has(PageIndices) {
            Keys::Paged { pages: outer, page_size: rows, max_pages: 0 }
        } else if self.sequences(CuSeqlensK, K, outer)?.is_some() {
            Keys::Ragged { total: rows, max_len: 0 }
        } else {
            Keys::Dense { len: rows }
        };
        let (dtype, transposed) = (self.tensors[&K].0, self.arguments.storage.transposed_v);
        ensure!(
            !is_bytes(dtype) || dtype == Dtype::F8_E4M3 || self.has(KScale),
            "tensor `k` is {}: an FP8 cache is f8_e4m3, or comes with `k_scale`",
            type_name(dtype)
        );
        let mut problem = new(keys).kv_heads(kv_heads).mask(self.arguments.visible.mask()).k_as_v(!self.has(V));
        if self.has(PageIndices) {
            problem.page_indices = Some(self.shape(PageIndices)?.iter().product());
        }
        if self.has(V) {
            problem.v_dim = self.shape(V)?.into_iter().nth_back(transposed.into()).unwrap_or(0);
        }
        ensure!(self.arguments.visible.compress_ratio.is_none(), "--compress-ratio needs the tensor `extra_k`");
        let format = if is_bytes(dtype) { Format::Fp8 } else { Format::Plain };
        Ok(problem.format(format).transposed_v(transposed).kv_lens(self.has(KvLens)))
    }

    fn is_sparse(&self) -> bool {
        self.has(Indices) || self.has(ExtraK) || self.record_format(K).is_some()
    }

    fn record_format(&self, pool: Operand) -> Option<Format> {
        let bytes = *self.tensors.get(&pool).filter(|(dtype, _)| is_bytes(*dtype))?.1.last()?;
        // Rows of 288 bytes are FP8 if the queries have as many channels.
        Format::from_record_bytes(bytes).filter(|_| self.last(Q).ok() != Some(bytes))
    }

    fn interleaved_format(&self, pool: Operand) -> Option<Format> {
        self.record_format(pool)?.interleaved().filter(|_| self.arguments.storage.interleaved)
    }

    fn sparse(&self) -> Result<Keys> {
        let visible = &self.arguments.visible;
        ensure!(!self.arguments.storage.transposed_v, "sparse keys have no V for --transposed-v");
        let first = if self.has(Indices) {
            ensure!(visible.mask() == Mask::None, "`indices` say which keys are visible, and take no mask");
            self.listed([Indices, TopkLens, PageTable])?
        } else {
            let len = visible.window.context("a sparse pool needs `indices`, or --window and `page_table`")?;
            Selection::Window { len, max_pages: self.last(PageTable)? }
        };
        let second = || match visible.compress_ratio {
            Some(ratio) => Ok(Selection::Compressed { ratio, max_pages: self.last(ExtraPageTable)? }),
            None if self.has(Indices) || self.has(ExtraIndices) => {
                self.listed([ExtraIndices, ExtraTopkLens, ExtraPageTable])
            }
            None => bail!("`extra_k` with no indices needs --compress-ratio"),
        };
        let two_pools = self.has(ExtraK) || visible.compress_ratio.is_some();
        Ok(Keys::Gathered {
            pool: self.pool(K, first)?,
            extra: two_pools.then(|| self.pool(ExtraK, second()?)).transpose()?,
        })
    }

    /// A list that comes with its pool's page table is logical.
    fn listed(&self, [indices, lens, table]: [Operand; 3]) -> Result<Selection> {
        let (topk, lens) = (self.last(indices)?, self.has(lens));
        Ok(match self.has(table) {
            true => Selection::Logical { topk, lens, max_pages: self.last(table)? },
            false => Selection::Listed { topk, lens },
        })
    }

    fn pool(&self, operand: Operand, selection: Selection) -> Result<Pool> {
        let (pages, page_size) = match self.shape(operand)?[..] {
            [pages, rows, 1, _] | [pages, rows, _] => (pages, rows),
            [pages, 1, rows, _] if self.arguments.storage.layout == Order::Bhtd => (pages, rows),
            [slots, _] => (slots, 1),
            ref shape => bail!("the sparse pool `{operand}` must be [pages, P, 1, D], not {shape:?}"),
        };
        let format = self.interleaved_format(operand).or(self.record_format(operand));
        ensure!(
            format.is_some() || !is_bytes(self.tensors[&operand].0),
            "the sparse pool `{operand}` holds bytes, so its rows must have 584, 656, 528 or 288"
        );
        Ok(Pool::new(format.unwrap_or_default(), pages, page_size, selection))
    }
}
