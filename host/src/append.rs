//! Writes new keys and values into a paged cache.

use fmha_params::kv::{self, Storage};
use fmha_params::ops::append::AppendArgs;
use fmha_params::ops::row::Known;
use fmha_params::ops::row_grid::RowGrid;
use fmha_params::table::Family;

use crate::Operand::{self, K, KRope, KScale, NewK, NewKRope, NewV, Positions, Slots, V, VScale};
use crate::error::require;
use crate::lowering::{Lowering, OneLaunch, Operation, Target, operation_methods};
use crate::problem::{ROPE_DIM, check_dtype, check_format, check_head_dims, check_heads, check_rope, dim_beside};
use crate::rows::{self, RowLaunch};
use crate::setters::setters;
use crate::tensors::{Operands, Tensor};
use crate::{Arch, DType, Format, Layout, Result, RowTransform, limits};

/// Writes new keys and values into a paged cache or a sparse pool, quantising them to its [`Format`].
///
/// | Tensor | Shape |
/// |---|---|
/// | `new_k`, `new_v` | `[tokens, kv_heads, dim]` |
/// | `slots` | `[tokens]`, i32 or [i64](Self::slots_dtype()): `page * page_size + row`. One outside the cache is skipped |
/// | `k`, `v`, written | `[pages, page_size, kv_heads, dim]`, or the bytes of a row in place of `dim` |
/// | `k_scale`, `v_scale` | `[kv_heads]`, f32, for [`Format::Fp8`]: values are divided by them, and saturate |
/// | `new_k_rope`, and `k_rope`, written, with [`k_rope`](Self::k_rope()) | as `new_k` and `k`, with 64 channels |
/// | `positions`, with a [`transform`](Self::transform()) | `[tokens]`, i32 |
///
/// Strides give head-major pages. K and V may interleave in one buffer, through
/// [`Tensors::in_buffer_of`](crate::Tensors::in_buffer_of).
///
/// A slot that is named twice holds an unspecified mix of the two rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("reshape_and_cache"))]
pub struct Append {
    /// The type of the new rows: bf16 or f16.
    pub dtype: DType,
    /// New rows.
    pub tokens: usize,
    /// Heads of `k` and `v`.
    pub kv_heads: usize,
    /// Channels of `k`.
    pub head_dim: usize,
    /// Pages in the cache.
    pub pages: usize,
    /// Rows in a page.
    pub page_size: usize,
    /// Channels of `v`.
    pub v_dim: usize,
    /// Whether there is no V.
    pub k_as_v: bool,
    /// Whether the rotary channels have tensors of their own.
    pub k_rope: bool,
    /// The format of the cache.
    pub format: Format,
    /// The type of `slots`.
    pub slots_dtype: DType,
    /// What is done to the rows on their way, if anything.
    pub transform: Option<RowTransform>,
    /// Whether the scales of [`Format::Fp8Index`] are rounded up to a power of two.
    pub pow2_scale: bool,
    /// The architecture whose kernels run, if not the device's own.
    pub arch: Option<Arch>,
}

impl Append {
    /// Appends `[tokens, kv_heads, head_dim]` to a 16-bit cache of `pages` pages with `page_size` rows each.
    pub fn new(dtype: DType, tokens: usize, kv_heads: usize, head_dim: usize, pages: usize, page_size: usize) -> Self {
        let v_dim = if head_dim == 576 { 512 } else { head_dim };
        Self {
            dtype,
            tokens,
            kv_heads,
            head_dim,
            pages,
            page_size,
            v_dim,
            k_as_v: false,
            k_rope: false,
            format: Format::Plain,
            slots_dtype: DType::I32,
            transform: None,
            pow2_scale: true,
            arch: None,
        }
    }

    setters! {
        /// The channels of `v`, as for [`Problem::v_dim`](crate::Problem::v_dim()).
        v_dim: usize,
        /// Appends to `k` alone. A pool of records always does.
        k_as_v: bool,
        /// Of 576 channels, `new_k` and `k` hold the 512 latent ones, and `new_k_rope` and `k_rope` the 64 rotary ones, as
        /// for [`Problem::k_rope`](crate::Problem::k_rope()). It needs `k_as_v`, and goes with no records or transform.
        #[doc(alias("MLA", "concat_and_cache_mla"))]
        k_rope: bool,
        /// The format of the cache. A pool of records has one head.
        format: Format,
        /// The type of `slots`: i32, which is the default, or i64. All 64 bits count: none outside the cache wraps into it.
        #[doc(alias("slot_mapping"))]
        slots_dtype: DType,
        /// Writes the bytes that [`NormRope`](crate::NormRope) and then a plain append would, in one launch. The rows are
        /// bf16, the cache is bf16 or a pool of records, and there is no V.
        transform: Option<RowTransform>,
        /// Without it, the scale of an index key of 132 bytes is its largest magnitude over 448.
        pow2_scale: bool,
        /// Runs this architecture's kernels.
        arch: Option<Arch>,
    }

    operation_methods!();

    fn has_v(&self) -> bool {
        !self.k_as_v && self.format.record().is_none()
    }

    /// The new rows, the cache and the scale of K and of the second cache, each with its channels. An absent one has 0.
    pub(crate) fn caches(&self) -> [([Operand; 3], usize); 2] {
        let second = match self.k_rope {
            true => ([NewKRope, KRope, KScale], ROPE_DIM),
            false => ([NewV, V, VScale], if self.has_v() { self.v_dim } else { 0 }),
        };
        [([NewK, K, KScale], dim_beside(self.k_rope, self.head_dim)), second]
    }

    /// As a launch of the kernel that has the norm, RoPE and the encoders of all records.
    fn lower_rows(&self, target: Target) -> Box<dyn Lowering> {
        let &Self { tokens, kv_heads, head_dim: dim, pages, page_size, format, transform, pow2_scale, .. } = self;
        let in_pool = move |pool: &_| rows::in_pool(format, page_size as u32, pow2_scale, pool);
        let (cache, known) = (rows::slots(pages, page_size), in_pool(&Tensor::ABSENT).known(target.arch.into()));
        let launch =
            RowLaunch { shape: [1, tokens, kv_heads], dim, transform, cache, by_tokens: known == Some(Known::Window) };
        launch.lower(target, move |tensors| (tensors[NewK].flat_rows(), in_pool(&tensors[K])))
    }
}

impl Operation for Append {
    fn checked_layouts(&self) -> Result<Vec<Layout>> {
        let &Self { dtype, tokens, kv_heads, head_dim, pages, page_size, v_dim, format, slots_dtype, .. } = self;
        check_dtype(dtype)?;
        check_heads(kv_heads)?;
        check_head_dims(head_dim, v_dim)?;
        check_format(format, dtype, head_dim)?;
        check_rope(false, self.k_rope, head_dim, self.k_as_v)?;
        let is_plain = format.record().is_none() && self.transform.is_none();
        require(!self.k_rope || is_plain, "k_rope goes with no records, norm or RoPE")?;
        require(format.record().is_none() || kv_heads == 1, "a pool of records has one head")?;
        rows::check_pow2_scale(self.pow2_scale, format.is_index_key())?;
        require(
            matches!(slots_dtype, DType::I32 | DType::I64),
            format_args!("slots must be i32 or i64, not {slots_dtype}"),
        )?;
        require(page_size > 0, "a page must hold at least one key")?;
        limits::check_product("slots in a cache", pages.max(1), page_size, limits::INDEX)?;
        limits::check_product("new rows (tokens times heads)", tokens, kv_heads, limits::ROWS)?;

        let mut layouts = vec![Layout::packed(Slots, slots_dtype, &[tokens])];
        if let Some(transform) = self.transform {
            require(dtype == DType::Bf16, format_args!("the norm and RoPE take rows of bf16, not {dtype}"))?;
            require(
                format != Format::Fp8 && !self.has_v(),
                "the norm and RoPE go with a bf16 cache or records, and no V",
            )?;
            layouts.extend(transform.checked_layouts(head_dim)?);
            layouts.push(Layout::packed(Positions, DType::I32, &[tokens]));
        }
        for ([new, cache, scale], dim) in self.caches().into_iter().filter(|&(_, dim)| dim > 0) {
            layouts.push(Layout::vectors(new, dtype, &[tokens, kv_heads, dim]));
            layouts.push(Layout::cache(cache, format, dtype, &[pages, page_size, kv_heads, dim]).written());
            layouts.extend(
                (format == Format::Fp8 && cache != KRope).then(|| Layout::packed(scale, DType::F32, &[kv_heads])),
            );
        }
        Ok(layouts)
    }

    fn forced_arch(&self) -> Option<Arch> {
        self.arch
    }

    fn is_empty(&self) -> bool {
        self.tokens == 0 || self.pages == 0
    }

    fn lower(&self, target: Target) -> Result<Box<dyn Lowering>> {
        if self.transform.is_some() || self.format.record().is_some() {
            return Ok(self.lower_rows(target));
        }
        let storage = if self.format == Format::Fp8 { Storage::Fp8 } else { Storage::Plain };
        // The limits keep these within 32 bits.
        let [tokens, heads, pages, page_size] =
            [self.tokens, self.kv_heads, self.pages, self.page_size].map(|size| size as u32);
        let parts = self.caches();
        let grid = RowGrid::new(tokens, heads, parts[0].1 as u32);
        let arguments = move |tensors: &Operands| {
            let caches = parts.map(|([_, cache, scale], dim)| kv::Operand {
                rows: tensors[cache].rows(),
                scale: tensors[scale].per_head(),
                dim: dim as u32,
                storage,
            });
            let new = parts.map(|([new, ..], _)| tensors[new].flat_rows());
            AppendArgs { new, caches, slots: rows::slot_list(&tensors[Slots]), grid, page_size, pages }
        };
        Ok(Box::new(OneLaunch { variant: target.variant(Family::Append, self.dtype), ctas: grid.ctas(), arguments }))
    }
}
