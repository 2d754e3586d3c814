//! Dense, ragged and paged keys that the loaders' threads copy: an FP8 cache, or pages that are too small for TMA.

use core::array::from_fn;

use fmha_params::attention::Args;
use fmha_params::attention::sm90::mla::KEYS;
use fmha_params::kv::{Operand, Place, Rope, Storage};
use fmha_params::pipeline::layout::SLAB_COLUMNS;
use fmha_params::tensor;

use super::copied::codes::{self, Pieces};
use super::copied::rows::{Rows, SLAB_BYTES, is_stored, rows_of};
use super::stage::{Filler, Side, Stage};
use super::thread::Thread;
use crate::kv::cp_async::BlockCopier;
use crate::kv::rope;
use crate::math::fp8;
use crate::pipeline::tile::Tile;
use crate::pipeline::work::SharedWork;
use crate::ptx::tma::Reuse;
use crate::ptx::warp;

pub fn has_fp8(args: &Args) -> bool {
    args.k.storage == Storage::Fp8
}

/// Loads a `block` of K or of V.
pub fn load(args: &Args, operand: Operand, work: SharedWork, block: u32, filler: Filler) {
    let find = |tensor: tensor::Rows| {
        let place = |row| {
            let channels = BlockCopier::<1>::keys(args, 0).key_address(tensor, &work.read(), block * KEYS + row);
            Place { exists: channels != 0, channels, scales: 0 }
        };
        Rows::new(rows_of(warp::lane()).map(place), Reuse::of_keys(args.schedule.reads_keys_once))
    };
    let rows = find(operand.rows);
    super::copied::fill(filler, 8 * u32::from(has_fp8(args)), |side| {
        start_copies(args, &rows, filler.stage().half(side), 256 * side.0, operand.dim);
        if side == Side::RIGHT && rope::is_apart(args.rope.k) {
            start_copies(args, &find(args.rope.k), filler.stage().rotary(), 0, Rope::CHANNELS);
        } else if side == Side::RIGHT {
            start_copies(args, &rows, filler.stage().rotary(), Rope::FIRST, operand.dim);
        }
    });
}

/// Fills `tile` with the channels from `first` on. Those from `end` on become zeros.
fn start_copies<const WIDTH: u32>(args: &Args, rows: &Rows, tile: Tile<KEYS, WIDTH>, first: u32, end: u32) {
    if !has_fp8(args) {
        return rows.copy_plain(tile, (false, tile.slabs(0)), [first, end]);
    }
    let (to, column) = (codes::landing(tile), first + 16 * (warp::lane() % 4));
    rows.for_each::<4>(|_, offset, source| {
        for slab in 0..WIDTH / SLAB_COLUMNS {
            let source = source.after(column).after(slab * SLAB_COLUMNS).only_if(is_stored(column, slab, end));
            source.copy_to(to + offset + slab * SLAB_BYTES);
        }
    });
}

/// Turns this warp's 16 rows of a side into 16 bits, if they came as FP8.
pub fn dequantise(stage: Stage, side: Side, thread: Thread) {
    let decode = |_, words: [u32; 4]| {
        let pairs = words.map(fp8::dequantise);
        from_fn(|i| pairs[i / 2][i % 2])
    };
    if stage.code_bits(side) != 0 {
        let pieces = Pieces::new(stage.half(side), thread, thread.in_quad());
        pieces.widen::<4, 2>(from_fn(|piece| pieces.load(piece)), 4, decode);
        if side == Side::RIGHT {
            let pieces = pieces.further(stage.rotary().slab_row(0, 0) - stage.half(side).slab_row(0, 0));
            pieces.widen::<1, 2>(from_fn(|piece| pieces.load(piece)), 1, decode);
        }
    }
}
