//! Where a key of a dense, ragged or paged cache lies.

use fmha_params::attention::Args;
use fmha_params::divide;
use fmha_params::pipeline::Work;
use fmha_params::tensor::Memory;

use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::global;

/// Where a key lies in K and V.
#[derive(Clone, Copy)]
pub struct KeyPlace {
    /// Its page, or its index in the batch. A page number comes from the device, and may be any value.
    pub outer: u32,
    /// Its index in the token dimension.
    pub token: u32,
}

impl KeyPlace {
    /// The place of `key`, which must lie below `work.seen.end`, as that bounds the page table.
    pub fn of(args: &Args, work: &Work, key: u32) -> Self {
        Self::read(args, work, key, ThisWarp::ON_TIME)
    }

    /// The same, reading the page table through `memory`.
    pub fn read(args: &Args, work: &Work, key: u32, memory: impl Memory) -> Self {
        let pages = &args.pages;
        if pages.table == 0 {
            return Self { outer: work.kv_outer, token: work.key_offset + key };
        }
        let (page, token) = divide(key, pages.size);
        // SAFETY: the table has room for all the keys that a sequence can have.
        Self { outer: unsafe { memory.read_as(table_row(args, work) + 4 * u64::from(page)) }, token }
    }

    /// Brings near the entry of the page table that [`of`](Self::of) will read for `key`, if there is one.
    pub fn prefetch(args: &Args, work: &Work, key: u32) {
        if args.pages.table != 0 && !work.seen.is_empty() {
            let (page, _) = divide(key.min(work.seen.end - 1), args.pages.size);
            global::prefetch_near(table_row(args, work) + 4 * u64::from(page));
        }
    }
}

fn table_row(args: &Args, work: &Work) -> u64 {
    args.pages.table + u64::from(work.kv_outer) * args.pages.table_stride + 4 * u64::from(work.key_offset)
}
