//! One warp's share of the copies of a block.

use fmha_params::attention::Args;
use fmha_params::kv::{Operand, Storage};
use fmha_params::pipeline::Work;
use fmha_params::tensor::Rows;

use super::{rows, transposed};
use crate::kv::dense::KeyPlace;
use crate::pipeline::tile::Tile;

/// One of the `WARPS` warps that copy blocks of K, or of V, together.
#[derive(Clone, Copy)]
pub struct BlockCopier<'a, const WARPS: u32> {
    pub(super) args: &'a Args,
    operand: &'a Operand,
    may_be_transposed: bool,
    /// This warp's number among them.
    pub(super) warp: u32,
}

impl<'a, const WARPS: u32> BlockCopier<'a, WARPS> {
    /// Copier number `warp` of K, which may be V too.
    pub fn keys(args: &'a Args, warp: u32) -> Self {
        Self { args, operand: &args.k, may_be_transposed: false, warp }
    }

    /// Copier number `warp` of V.
    pub fn values(args: &'a Args, warp: u32) -> Self {
        Self { args, operand: &args.v, may_be_transposed: true, warp }
    }

    /// Starts this warp's copies for `block`. Keys that nobody sees or whose page does not exist become zeros, as do
    /// channels past the operand's last.
    pub fn start<const KEYS: u32, const DIM: u32>(self, work: &Work, block: u32, tile: Tile<KEYS, DIM>) {
        let (operand, warp) = (self.operand, self.warp);
        let tensors = [operand.rows, self.args.rope.k];
        let address = |tensor, row: u32| self.key_address(tensor, work, block * KEYS + row);
        if operand.storage == Storage::Plain {
            rows::start::<WARPS, 2, _, _>(tile, warp, operand.dim, tensors, address);
        } else if operand.storage == Storage::Fp8 || !self.may_be_transposed {
            rows::start::<WARPS, 1, _, _>(tile, warp, operand.dim, tensors, address);
        } else {
            transposed::start::<WARPS, _, _>(tile, warp, self.args, work, block * KEYS);
        }
    }

    /// Turns what this warp's copies for `block` have brought into 16-bit rows. Every lane must have awaited them.
    pub fn finish<const KEYS: u32, const DIM: u32>(self, work: &Work, block: u32, tile: Tile<KEYS, DIM>) {
        if self.operand.storage == Storage::Fp8 {
            rows::dequantise::<WARPS, _, _>(tile, self.warp, false);
        } else if self.may_be_transposed && self.operand.storage != Storage::Plain {
            transposed::finish::<WARPS, _, _>(tile, self.warp, self.args, work, block * KEYS);
        }
    }

    /// Whether the keys of each warp's share of a block of `keys` are 16-bit rows, evenly spaced.
    pub fn is_even(self, keys: u32) -> bool {
        (self.operand.storage == Storage::Plain) & self.args.schedule.run_rows.is_multiple_of(keys / WARPS)
    }

    /// A cheaper [`start`](Self::start), for a block that is wholly seen where [`is_even`](Self::is_even) holds.
    /// It finds the block at once, and starts the copies when the closure is called. They need no finishing.
    pub fn find_even<const KEYS: u32, const DIM: u32>(self, work: Work, block: u32) -> impl FnOnce(Tile<KEYS, DIM>) {
        let operand = self.operand;
        let first = self.stored_at(operand.rows, &work, block * KEYS + self.warp * (KEYS / WARPS));
        move |tile| rows::start_evenly::<WARPS, _, _>(tile, self.warp, operand.dim, first, operand.rows.strides[1])
    }

    /// Where the row of `key` lies in `tensor`, or 0 if it must not be read.
    pub fn key_address(self, tensor: Rows, work: &Work, key: u32) -> u64 {
        if work.seen.is_empty() {
            return 0;
        }
        let address = self.stored_at(tensor, work, key.min(work.seen.end - 1));
        if work.seen.contains(key) { address } else { 0 }
    }

    /// Where the row of a `key` below `work.seen.end` lies, or 0 if its page does not exist.
    fn stored_at(self, tensor: Rows, work: &Work, key: u32) -> u64 {
        let (KeyPlace { outer, token }, pages) = (KeyPlace::of(self.args, work, key), &self.args.pages);
        let address = tensor.at(outer, token, work.kv_head);
        if (pages.table == 0) | (outer < pages.count) { address } else { 0 }
    }
}
