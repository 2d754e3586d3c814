//! Starts a CTA's first keys and values on their way to L2 while the kernel before is still finishing.
//!
//! A short decode spends a third of its time waiting for that kernel and for its own first bytes. Nothing may be read
//! for use that early, but a prefetch cannot be wrong, only useless: so may be one that follows stale lengths.

use fmha_params::args::{Args, Memory, Operand, Storage};
use fmha_params::schedule::{Order, Pieces, Walk, Warp};

use super::KeyPlace;
use crate::ptx::{global, grid, warp};
use crate::schedule::ThisWarp;

/// What all SMs prefetch together is a third of L2.
const BYTES: u32 = 128 * 1024;
const LINE_BYTES: u32 = 128;

/// The whole role, for one warp of a kernel that walks the schedule in blocks of `keys`.
pub fn first_blocks(args: &Args, keys: u32) {
    if args.schedule.order == Order::Tickets {
        return;
    }
    let work = Walk::new(args, keys, grid::cta(), grid::ctas(), Early).next(args, Early);
    let row_bytes = |operand: Operand| match operand.storage {
        Storage::Plain => 2 * operand.dim,
        Storage::Fp8 => operand.dim,
        _ => 0,
    };
    let first = work.seen.start.max(work.blocks.start * keys);
    let most = BYTES / (row_bytes(args.k) + row_bytes(args.v)).max(1);
    let end = work.seen.end.min(work.blocks.end * keys).min(first + most);
    let mut key = first + warp::lane();
    while key < end {
        let place = KeyPlace::read(args, &work, key, Early);
        if args.pages.table == 0 || place.outer < args.pages.count {
            let prefetch = |operand: Operand| {
                let row = operand.rows.at(place.outer, place.token, work.kv_head);
                for line in 0..row_bytes(operand).div_ceil(LINE_BYTES) {
                    global::prefetch(row + u64::from(line * LINE_BYTES));
                }
            };
            prefetch(args.k);
            prefetch(args.v);
        }
        key += 32;
    }
}

/// The calling warp, before the kernels ahead have finished: it reads past L1, and writes nothing.
#[derive(Clone, Copy)]
struct Early;

impl Memory for Early {
    fn read(self, address: u64, index: u32) -> i32 {
        // SAFETY: lengths are clamped before they index anything, so even stale ones stay within the checked tensors.
        unsafe { global::glance(address + 4 * u64::from(index)) as i32 }
    }
}

impl Warp for Early {
    const LANES: u32 = ThisWarp::LANES;

    fn lane(self) -> u32 {
        ThisWarp.lane()
    }

    fn sum(self, value: u32) -> u32 {
        ThisWarp.sum(value)
    }

    fn running_sum(self, value: u32) -> u32 {
        ThisWarp.running_sum(value)
    }

    fn draw_ticket(self, _: u64) -> u32 {
        unreachable!("a walk by tickets is not prefetched")
    }

    fn record(self, _: u64, _: Pieces) {}
}
