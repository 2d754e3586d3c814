//! The source of gathered keys, which the loaders' threads copy.

mod fp8;
mod rows;

use fmha_params::args::{Args, Maps};
use fmha_params::gathered::{Block, Format, Gathered};
use fmha_params::schedule::Work;
use fmha_params::variant::Element;

use super::KEYS;
use super::half::Output;
use super::scorer::Scores;
use super::stage::{Filler, Side, Stage};
use super::thread::Thread;
use crate::fragment::Quad;
use crate::ptx::tma::Reuse;
use crate::ptx::{copy, global, grid, shared, warp};
use crate::schedule::SharedWork;
use crate::source::gather::Lookup;
use crate::{rope, scores};
use rows::Rows;

pub const QK_DIM: u32 = crate::VARIANT.family.gathering().unwrap().qk_dim;

/// Each lane arrives when its copies are done, and one more for the notes.
pub const LOAD_ARRIVALS: u32 = 32 + 1;

/// The FP8 formats go with bf16 alone.
const READS_FP8: bool = matches!(crate::VARIANT.element, Element::Bf16);

crate::entry!(|maps: &Maps, gathered: Gathered| super::run(Call { maps, gathered: &gathered }));

/// The kernel's parameters.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub maps: &'a Maps,
    gathered: &'a Gathered,
}

impl<'a> Call<'a> {
    pub fn args(self) -> &'a Args {
        &self.gathered.args
    }

    /// What the schedule is made from.
    pub fn scheduled(self) -> &'a Gathered {
        self.gathered
    }

    pub fn ctas(self) -> u32 {
        1
    }

    pub fn has_own_values(self) -> bool {
        false
    }

    /// Whether any block may have to be widened.
    pub fn has_fp8(self) -> bool {
        READS_FP8 && self.gathered.pools.iter().any(|pool| pool.format != Format::Plain)
    }
}

/// Brings the lists of a tile's first 32 blocks into L2. A lookup would otherwise be the first of two trips to DRAM.
pub fn prefetch_lists(call: Call, work: &Work) {
    let index = work.blocks.start + warp::lane();
    let Block { is_extra, entries } = Gathered::block(work, index, KEYS);
    if index < work.blocks.end && !entries.is_empty() {
        for entry in [entries.start, entries.end - 1] {
            global::prefetch(Lookup::address(call.gathered, &call.gathered.pool(is_extra), work, entry));
        }
    }
    warp::sync();
}

/// Loads block `index` of those that a tile visits.
pub fn load(call: Call, work: SharedWork, index: u32, filler: Filler) {
    let (call, work) = (call.gathered, work.read());
    let block = Gathered::block(&work, work.blocks.start + index, KEYS);
    let (pool, own_rows) = (call.pool(warp::any(block.is_extra)), rows::rows_of(warp::lane()));
    let is_fp8 = READS_FP8 && warp::any(pool.format != Format::Plain);
    let reuse = Reuse::of_keys(call.args.schedule.reads_keys_once);
    grid::wait_for_earlier_kernels();
    let lookups = own_rows.map(|row| Lookup::fetch(call, &pool, &work, block.entries, row));
    // Both lookups are in flight before either is used.
    warp::sync();
    let rows = Rows::new([0, 1].map(|i| lookups[i].place(call, &pool, block.entries, own_rows[i])), reuse);
    let scales = rows.places.map(|place| fp8::fetch_scales(place, is_fp8));
    let mut side = Side::LEFT;
    while side.0 < 2 {
        let loaded = filler.acquire(side);
        if side == Side::LEFT {
            filler.note_present(rows.present);
        }
        if is_fp8 {
            fp8::copy(&rows, scales, filler.stage(), side)
        } else {
            rows.copy_plain(filler.stage(), side)
        }
        copy::arrive_when_done(loaded);
        filler.note_format(side, is_fp8);
        warp::sync();
        loaded.arrive_if(warp::lane() == 0);
        side.0 = warp::uniform(side.0 + 1);
    }
}

/// Does for a side of an item that is no block what [`load`] does, but for the last arrival.
pub fn announce_no_keys(filler: Filler, side: Side) {
    filler.note_format(side, false);
    filler.loaded(side).arrive_if(true);
}

/// Makes a half's side of a stage 16-bit, an item before the scorer needs it.
pub fn widen(call: Call, stage: Stage, side: Side, thread: Thread) {
    if call.has_fp8() {
        stage.wait_until_loaded(side);
        fp8::widen(stage, side, thread);
        stage.mark_widened(side);
    }
}

/// Waits for a side of a block. Threads have written it, and the tensor cores will read it through another proxy.
pub fn wait_for_keys(call: Call, stage: Stage, side: Side) {
    stage.wait_until_ready(side, call.has_fp8());
    shared::fence_for_async();
}

/// The scorer keeps nothing of a tile's mask: each block brings its own.
pub struct Masks;

impl Masks {
    pub fn new(_call: Call, _work: SharedWork) -> Self {
        Self
    }

    pub fn is_plain(&self, call: Call, _block: u32, keys: Stage) -> bool {
        let [first, second] = keys.present();
        !warp::any((first & second != u32::MAX) | (call.args().schedule.tile_tokens > 1))
    }
}

/// Hides the scores of rows that do not exist and, where a tile has several tokens, of those that a token does not see.
pub fn mask(call: Call, scores: &mut Scores, work: SharedWork, block: u32, keys: Stage, thread: Thread) {
    // The bits are in the order of `rows_of`.
    let present = keys.present().map(|bits| bits >> (thread.in_quad() * 8));
    for i in 0..scores.len() {
        let bit = 1 << (i % 2 * 4 + i / 4 % 4);
        scores[i] = if present[i / 16] & bit != 0 { scores[i] } else { f32::NEG_INFINITY };
    }
    if call.args().schedule.tile_tokens > 1 {
        let work = work.read();
        let block = Gathered::block(&work, block, KEYS);
        let visible = super::rows(call, thread).map(|row| call.gathered.visible(&work, block.is_extra, row.token));
        scores::mask::<Quad, _, _>(scores, block.entries.start, visible);
    }
}

/// Rotates the last channels back, if the call asks for that.
pub fn conclude(call: Call, output: &mut Output, work: SharedWork, side: Side, thread: Thread) {
    if side == Side::RIGHT && call.gathered.rope.positions.exists() {
        let tokens = super::rows(call, thread).map(|row| row.token);
        rope::rotate_last_slab(output, call.gathered, &work.read(), tokens);
    }
}
