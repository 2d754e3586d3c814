//! From C descriptions to Rust operations.

use fmha::{AlibiSlopes, Bias, Compress, NormRope, Quantise, RowTransform};
use fmha::{Append, Arch, DType, Format, Keys, Mask, Merge, Pool, Problem, Queries, Selection, SinkBias};

use crate::descriptions::*;
use crate::status::{Result, invalid};

/// The choice with this number. `choices` are in the order of their constants.
fn choose<T: Copy>(field: &str, number: u32, choices: &[T]) -> Result<T> {
    choices.get(number as usize).copied().ok_or_else(|| invalid(format!("`{field}` cannot be {number}")))
}

fn dtype(number: u32) -> Result<DType> {
    choose("dtype", number, &[DType::Bf16, DType::F16])
}

fn queries(batch: usize, len: usize, is_ragged: bool, total: usize) -> Queries {
    if is_ragged { Queries::Ragged { batch, total, max_len: len } } else { Queries::Dense { batch, len } }
}

fn format(number: u32) -> Result<Format> {
    use Format::*;
    let formats = [Plain, Fp8, Fp8V4, Fp8V32, Fp8Index, Fp4Index, Fp8V41, Fp4V41, Fp8V41Interleaved, Fp4V41Interleaved];
    choose("format", number, &formats)
}

fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

impl FmhaCache {
    fn pool(self, selection: Selection) -> Result<Pool> {
        Ok(Pool::new(format(self.format)?, self.pages, self.page_size, selection))
    }

    fn listed(self) -> Selection {
        Selection::Listed { topk: self.topk, lens: self.topk_lens }
    }

    fn logical_if_paged(self) -> Selection {
        let logical = |max_pages| Selection::Logical { topk: self.topk, lens: self.topk_lens, max_pages };
        given(self.max_pages).map_or(self.listed(), logical)
    }
}

impl FmhaAttention {
    pub(crate) fn problem(&self) -> Result<Problem> {
        self.refuse_stray_fields()?;
        let queries = queries(self.batch, self.q_len, self.ragged_q, self.q_total);
        let fp8_queries = self.dtype == FMHA_DTYPE_E4M3;
        let dtype = if fp8_queries { DType::Bf16 } else { dtype(self.dtype)? };
        let default = Problem::new(dtype, self.heads, self.head_dim, queries, self.source()?);
        let sparse = matches!(default.keys, Keys::Gathered { .. });
        let biases = [None, Some(SinkBias::PerHead), Some(SinkBias::Shared)];
        let slopes = [None, Some(AlibiSlopes::PerHead), Some(AlibiSlopes::PerSequence)];
        Ok(default
            .kv_heads(given(self.kv_heads).unwrap_or(default.kv_heads))
            .v_dim(given(self.v_dim).unwrap_or(default.v_dim))
            .kv_lens(self.kv_lens)
            .page_indices((self.keys == FMHA_KEYS_PAGE_LISTS).then_some(self.page_indices))
            .k_as_v(self.k_as_v || sparse)
            .q_rope(self.q_rope)
            .k_rope(self.k_rope)
            .transposed_v(self.transposed_v)
            .format(if sparse { Format::Plain } else { format(self.cache.format)? })
            .fp8_queries(fp8_queries)
            .mask(self.visible()?)
            .chunk(given(self.chunk))
            .key_ranges(self.key_ranges)
            .bias(self.bias(default.dtype)?)
            .alibi_slopes(choose("alibi_slopes", self.alibi_slopes, &slopes)?)
            .scale(given(self.scale).unwrap_or(default.scale))
            .softcap(given(self.softcap))
            .sink(self.sink)
            .sink_bias(choose("sink_bias", self.sink_bias, &biases)?)
            .unnormalised(self.unnormalised)
            .row_max(self.row_max)
            .inverse_rope(given(self.inverse_rope))
            .splits(given(self.splits))
            .batch_invariant(self.batch_invariant)
            .max_sms(given(self.max_sms))
            .clear_padding(self.clear_padding)
            .reuse_schedule(self.reuse_schedule)
            .arch(self.force_sm80.then_some(Arch::Sm80)))
    }

    /// A field that is set and would be ignored means that its `mask` or `keys` was forgotten.
    fn refuse_stray_fields(&self) -> Result {
        let positional = self.keys == FMHA_KEYS_WINDOW_AND_COMPRESSED;
        let beside_list = self.keys == FMHA_KEYS_WINDOW_AND_LISTED;
        let listed = matches!(self.keys, FMHA_KEYS_LISTED | FMHA_KEYS_LOGICAL);
        let segments = self.n_comp | self.swa_len | usize::from(self.segment_causal);
        let fields = [
            ("q_total", self.q_total, self.ragged_q),
            ("k_total", self.k_total, self.keys == FMHA_KEYS_RAGGED),
            ("k_len", self.k_len, self.keys < FMHA_KEYS_PAGED),
            ("cache.page_size", self.cache.page_size, self.keys >= FMHA_KEYS_PAGED),
            ("extra.page_size", self.extra.page_size, listed || positional || beside_list),
            ("page_indices", self.page_indices, self.keys == FMHA_KEYS_PAGE_LISTS),
            ("cache.topk", self.cache.topk, listed),
            ("extra.topk", self.extra.topk, listed || beside_list && self.extra.page_size > 0),
            ("compression_ratio", self.compression_ratio, positional && self.extra.page_size > 0),
            ("window", self.window, positional || beside_list || self.mask == FMHA_MASK_WINDOW),
            ("band_left or band_right", self.band_left | self.band_right, self.mask == FMHA_MASK_BAND),
            ("n_comp, swa_len or segment_causal", segments, self.mask == FMHA_MASK_SEGMENTED),
            ("bias_keys", self.bias_keys, self.bias != FMHA_BIAS_NONE),
        ];
        match fields.into_iter().find(|&(_, value, applies)| value != 0 && !applies) {
            Some((name, ..)) => {
                Err(invalid(format!("{name} is set, and does not apply to these queries, keys and mask")))
            }
            None => Ok(()),
        }
    }

    fn source(&self) -> Result<Keys> {
        let Self { cache, extra, .. } = *self;
        let sparse = |first, second| {
            let extra = given(extra.page_size).map(|_| extra.pool(second)).transpose()?;
            Ok(Keys::Gathered { pool: cache.pool(first)?, extra })
        };
        let window = Selection::Window { len: self.window, max_pages: cache.max_pages };
        match self.keys {
            FMHA_KEYS_DENSE => Ok(Keys::Dense { len: self.k_len }),
            FMHA_KEYS_RAGGED => Ok(Keys::Ragged { total: self.k_total, max_len: self.k_len }),
            FMHA_KEYS_PAGED | FMHA_KEYS_PAGE_LISTS => {
                Ok(Keys::Paged { pages: cache.pages, page_size: cache.page_size, max_pages: cache.max_pages })
            }
            FMHA_KEYS_LISTED => sparse(cache.listed(), extra.listed()),
            FMHA_KEYS_WINDOW_AND_COMPRESSED => {
                sparse(window, Selection::Compressed { ratio: self.compression_ratio, max_pages: extra.max_pages })
            }
            FMHA_KEYS_LOGICAL => sparse(cache.logical_if_paged(), extra.logical_if_paged()),
            FMHA_KEYS_WINDOW_AND_LISTED => sparse(window, extra.logical_if_paged()),
            number => choose("keys", number, &[]),
        }
    }

    fn bias(&self, of_queries: DType) -> Result<Option<Bias>> {
        let dtype = choose("bias", self.bias, &[None, Some(of_queries), Some(DType::F32), Some(DType::Bool)])?;
        let [batch, queries] = if self.ragged_q { [1, self.q_total] } else { [self.batch, self.q_len] };
        let room = self.k_len.max(self.cache.page_size.saturating_mul(self.cache.max_pages));
        Ok(dtype.map(|dtype| Bias::new(dtype, [batch, self.heads, queries, given(self.bias_keys).unwrap_or(room)])))
    }

    fn visible(&self) -> Result<Mask> {
        let band = Mask::Band { left: self.band_left, right: self.band_right };
        let segmented =
            Mask::Segmented { n_comp: self.n_comp, swa_len: given(self.swa_len), causal: self.segment_causal };
        choose("mask", self.mask, &[Mask::None, Mask::Causal, Mask::Window(self.window), band, segmented])
    }
}

impl FmhaMerge {
    pub(crate) fn merge(&self) -> Result<Merge> {
        Ok(Merge::new(dtype(self.dtype)?, self.parts, self.tokens, self.heads, self.v_dim).sink(self.sink))
    }
}

impl FmhaAppend {
    pub(crate) fn append(&self) -> Result<Append> {
        let default =
            Append::new(dtype(self.dtype)?, self.tokens, self.kv_heads, self.head_dim, self.pages, self.page_size);
        Ok(default
            .v_dim(given(self.v_dim).unwrap_or(default.v_dim))
            .k_as_v(self.k_as_v)
            .k_rope(self.k_rope)
            .format(format(self.format)?)
            .slots_dtype(if self.i64_slots { DType::I64 } else { DType::I32 })
            .transform(given(self.transform).map(FmhaRowTransform::steps).transpose()?)
            .pow2_scale(!self.no_pow2_scale))
    }
}

impl FmhaRowTransform {
    fn steps(self) -> Result<RowTransform> {
        if self.no_norm && self.eps != 0.0 {
            return Err(invalid("eps is set, and does not apply with no_norm"));
        }
        let default = RowTransform::new(self.rope_rows);
        Ok(default
            .eps(given(self.eps).or(default.eps).filter(|_| !self.no_norm))
            .weight(self.weight)
            .hadamard(self.hadamard))
    }
}

impl FmhaNormRope {
    pub(crate) fn norm_rope(&self) -> Result<NormRope> {
        Ok(NormRope::new(self.tokens, self.heads, self.head_dim, self.transform.steps()?)
            .batch(given(self.batch))
            .quantise(choose("quantise", self.quantise, &[None, Some(Quantise::Fp8), Some(Quantise::Fp4)])?)
            .pow2_scale(!self.no_pow2_scale))
    }
}

impl FmhaCompress {
    pub(crate) fn compress(&self) -> Result<Compress> {
        let &Self { batch, q_len, q_total, pool, .. } = self;
        if pool.topk != 0 || pool.topk_lens || (q_total != 0 && !self.ragged_q) {
            return Err(invalid("pool.topk, pool.topk_lens or q_total is set, and does not apply to these tokens"));
        }
        let tokens = queries(batch, q_len, self.ragged_q, q_total);
        let dtype = choose("dtype", self.dtype, &[DType::Bf16, DType::F16, DType::F32])?;
        let pages = [pool.pages, pool.page_size, pool.max_pages];
        let default =
            Compress::new(dtype, tokens, self.head_dim, self.compression_ratio, self.transform.steps()?, pages);
        Ok(default
            .format(format(pool.format)?)
            .pow2_scale(!self.no_pow2_scale)
            .rings(given(self.rings).unwrap_or(default.rings))
            .ring_rows(given(self.ring_rows).unwrap_or(default.ring_rows))
            .state_slots(self.state_slots))
    }
}

impl FmhaIndexTopk {
    pub(crate) fn index_topk(&self) -> Result<fmha::IndexTopk> {
        let &Self { batch, q_len, q_total, k_len, pages, page_size, max_pages, .. } = self;
        if q_total != 0 && !self.ragged_q {
            return Err(invalid("q_total is set, and does not apply without ragged_q"));
        }
        let queries = queries(batch, q_len, self.ragged_q, q_total);
        let keys = match self.keys {
            FMHA_KEYS_DENSE if pages | page_size | max_pages == 0 => Keys::Dense { len: k_len },
            FMHA_KEYS_PAGED if k_len == 0 => Keys::Paged { pages, page_size, max_pages },
            _ => return Err(invalid("index keys are dense, with only k_len, or paged, without it".to_owned())),
        };
        let default = fmha::IndexTopk::new(format(self.format)?, self.heads, queries, keys, self.topk);
        Ok(default
            .compress_ratio(given(self.compression_ratio).unwrap_or(default.compress_ratio))
            .weights_dtype(if self.bf16_weights { DType::Bf16 } else { DType::F32 })
            .q_scale(self.q_scale)
            .splits(given(self.splits))
            .arch(self.force_sm80.then_some(Arch::Sm80)))
    }
}
