//! The source of sparse KV, which the loaders' threads copy.

mod quantised;
mod v41;

use fmha_params::attention::sm90::mla::KEYS;
use fmha_params::attention::{AttentionCall, SparseArgs};
use fmha_params::kv::Format;
use fmha_params::kv::tma::Maps;
use fmha_params::pipeline::Work;

use super::config::{Output, QK_DIM, READS_FP8, Scores};
use super::copied::{
    self,
    rows::{self, Rows},
};
use super::source::KvSource;
use super::stage::{Filler, Side, Stage};
use super::thread::Thread;
use crate::kv::sparse::Entry;
use crate::math::{mask, rope};
use crate::pipeline::work::SharedWork;
use crate::ptx::tma::Reuse;
use crate::ptx::{pdl, warp};

const READS_V41: bool = crate::VARIANT.family.reads_v41();

crate::entry!(|maps: &Maps, call: SparseArgs| super::run(Sparse { maps, call: &call }));

#[derive(Clone, Copy)]
struct Sparse<'a> {
    maps: &'a Maps,
    call: &'a SparseArgs,
}

impl KvSource for Sparse<'_> {
    const LOAD_ARRIVALS: u32 = copied::LOAD_ARRIVALS;

    /// Each block brings its own.
    type Masks = ();

    fn maps(&self) -> &Maps {
        self.maps
    }

    fn call(&self) -> &impl AttentionCall {
        self.call
    }

    fn as_plain_decode(self) -> Option<SparseArgs> {
        self.call.as_plain_decode(true)
    }

    fn load(self, work: SharedWork, index: u32, filler: Filler) {
        let (call, work) = (self.call, work.read());
        let entry = |row| Entry::in_shared_block(call, &work, work.blocks.start + index, KEYS, row);
        let entries = rows::rows_of(warp::lane()).map(entry);
        let is_fp8 = READS_FP8 && warp::any(entries[0].pool.format != Format::Plain);
        let bits =
            if READS_V41 && warp::any(entries[0].pool.format == Format::V41Fp4) { 4 } else { 8 * u32::from(is_fp8) };
        let reuse = Reuse::of_keys(call.args.schedule.reads_keys_once);
        pdl::wait();
        let mut lookups = entries.map(|entry| entry.read(call, &work));
        // Both lookups are in flight before either is used.
        warp::sync();
        if call.tables.are_logical() {
            core::hint::cold_path();
            lookups = [0, 1].map(|i| entries[i].translate(call, &work, lookups[i]));
        }
        let rows = Rows::new([0, 1].map(|i| entries[i].place(call, lookups[i])), reuse);
        let scales = rows.places.map(|place| if READS_V41 { [0; 2] } else { quantised::fetch_scales(place, is_fp8) });
        copied::fill(filler, bits, |side| {
            let (stage, rows) = (filler.stage(), if READS_V41 { rows.afresh() } else { rows });
            if side == Side::LEFT {
                filler.note_present(rows.present);
            }
            if !is_fp8 {
                rows.copy_plain(stage.half(side), (side == Side::RIGHT, stage.rotary()), [256 * side.0, QK_DIM]);
            } else if READS_V41 {
                v41::start_copies(&rows, bits, stage, side);
            } else {
                quantised::start_copies(&rows, scales, stage, side);
            }
        });
    }

    fn wait_for_keys(self, stage: Stage, side: Side) {
        copied::wait_for_keys(stage, side, self.has_fp8());
    }

    fn masks(self, _work: SharedWork) {}

    fn is_unmasked(self, (): &(), _block: u32, keys: Stage) -> bool {
        let [first, second] = keys.present();
        !warp::any((first & second != u32::MAX) | self.needs_mask())
    }

    fn needs_mask(self) -> bool {
        self.args().schedule.tile_tokens > 1
    }

    fn hide_missing(self, scores: &mut Scores, keys: Stage, thread: Thread) {
        // The bits are in the order of `rows_of`.
        let present = keys.present().map(|bits| bits >> (thread.in_quad() * 8));
        mask::hide_missing(scores, |i| present[i / 16] & 1 << (i % 2 * 4 + i / 4 % 4) != 0);
    }

    fn has_fp8(self) -> bool {
        READS_FP8 && self.call.pools.iter().any(|pool| pool.format != Format::Plain)
    }

    /// Brings the lists of a tile's first 32 blocks into L2. A lookup would otherwise be the first of two trips to
    /// DRAM.
    fn prefetch_lists(self, work: &Work) {
        let index = work.blocks.start + warp::lane();
        let rows = SparseArgs::block(work, index, KEYS).entries.len();
        if index < work.blocks.end && rows != 0 {
            for row in [0, rows - 1] {
                Entry::new(self.call, work, index, KEYS, row).prefetch(self.call, work);
            }
        }
        warp::sync();
    }

    fn announce_no_keys(self, filler: Filler, side: Side) {
        copied::announce_no_keys(filler, side);
    }

    fn dequantise(self, stage: Stage, side: Side, thread: Thread) {
        if READS_V41 { v41::dequantise(stage, side, thread) } else { quantised::dequantise(stage, side, thread) }
    }

    /// Rotates the last channels back, if the call asks for that.
    fn conclude(self, output: &mut Output, work: SharedWork, side: Side, thread: Thread) {
        if side == Side::RIGHT && self.call.rope.positions.exists() {
            let tokens = self.rows(thread).map(|row| row.token);
            rope::rotate_last_slab(output, self.call, &work.read(), tokens);
        }
    }
}
