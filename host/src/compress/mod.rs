//! Pools tokens into the compressed entries of DeepSeek-V4.

mod description;
mod launch;

pub use description::Compress;

use crate::Operand::{Bias, CuSeqlensQ, EntryPool, Gate, Kv, KvLens, PageTable, State, StateSlots};
use crate::error::require;
use crate::lowering::{Lowering, Operation, Target, operation_methods};
use crate::problem::{check_format, check_page_table};
use crate::{Arch, DType, Format, Layout, Queries, Result, limits, rows};

impl Compress {
    operation_methods!();

    fn check(&self) -> Result<()> {
        let &Self { dtype, ratio, format, page_size, ring_rows, .. } = self;
        require(
            matches!(dtype, DType::F32 | DType::Bf16),
            format_args!("kv and gate must be f32 or bf16, not {dtype}"),
        )?;
        require(matches!(ratio, 4 | 128), format_args!("the compression ratio must be 4 or 128, not {ratio}"))?;
        require(format != Format::Fp8, "a pool of entries is bf16, or has records of 584, 132, 68, 528 or 288 bytes")?;
        check_format(format, DType::Bf16, self.head_dim)?;
        rows::check_pow2_scale(self.pow2_scale, format.is_index_key())?;
        let least = self.terms() - 1;
        require(
            ring_rows >= least,
            format_args!("at ratio {ratio} a ring needs at least {least} rows, not {ring_rows}"),
        )?;
        check_page_table(page_size, self.max_pages)?;
        limits::check_product("slots in a pool", self.pages.max(1), page_size, limits::INDEX)?;
        limits::check("rings", self.rings, limits::INDEX)?;
        limits::check_product("values in a ring", ring_rows, 2 * self.columns(), limits::INDEX)?;
        limits::check("sequences", self.tokens.batch(), limits::INDEX)?;
        limits::check("tokens", self.tokens.tokens(), limits::ROWS)?;
        limits::check("entries that one call may complete", self.rooms().0, limits::KEYS)
    }
}

impl Operation for Compress {
    fn checked_layouts(&self) -> Result<Vec<Layout>> {
        let mut layouts = self.transform.checked_layouts(self.head_dim)?;
        self.check()?;
        let (batch, columns) = (self.tokens.batch(), self.columns());
        let shape = match self.tokens {
            Queries::Dense { len, .. } => vec![batch, len, columns],
            Queries::Ragged { total, .. } => vec![total, columns],
        };
        layouts.extend([Kv, Gate].map(|input| Layout::vectors(input, self.dtype, &shape)));
        layouts.extend([
            Layout::packed(Bias, DType::F32, &[self.ratio, columns]).aligned(),
            Layout::packed(KvLens, DType::I32, &[batch]),
            Layout::rows(PageTable, DType::I32, &[batch, self.max_pages]),
            Layout::vectors(State, DType::F32, &[self.rings, self.ring_rows, 2 * columns]).written(),
            Layout::cache(EntryPool, self.format, DType::Bf16, &[self.pages, self.page_size, 1, self.head_dim])
                .written(),
        ]);
        layouts.extend(self.tokens.are_ragged().then(|| Layout::packed(CuSeqlensQ, DType::I32, &[batch + 1])));
        layouts.extend(self.state_slots.then(|| Layout::packed(StateSlots, DType::I32, &[batch])));
        Ok(layouts)
    }

    fn forced_arch(&self) -> Option<Arch> {
        self.arch
    }

    fn is_empty(&self) -> bool {
        self.rooms().0 == 0 || self.rings == 0
    }

    fn lower(&self, target: Target) -> Result<Box<dyn Lowering>> {
        Ok(Box::new(launch::Launches::new(*self, target)))
    }
}
