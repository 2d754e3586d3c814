//! The source of dense, ragged and paged keys. The first warp of each half loads by TMA.

use fmha_params::Span;
use fmha_params::args::{Args, Maps, Storage};
use fmha_params::layout::ROW_BYTES;
pub use fmha_params::schedule::Work;
use fmha_params::schedule::{Order, Walk};
use fmha_params::scoring::Units;

use super::scorer::Scores;
use super::stage::{Arrivals, Side, Stage};
use super::{HAS_TAIL, KEYS, works};
use crate::epilogue::{Row, Target};
use crate::fragment::Quad;
use crate::ptx::tma::{Map, Reuse};
use crate::ptx::{cta, warp};
use crate::ring::Held;
pub use crate::schedule::SharedWork;
use crate::schedule::{ThisWarp, start_walk};
use crate::scores;
use crate::softmax::Totals;
use crate::source::tma::{BlockLoader, panel_box};

pub const QK_DIM: u32 = crate::VARIANT.family.tiling().unwrap().qk_dim;

/// TMA writes through the proxy that the tensor cores read through.
pub const LOADS_NEED_FENCE: bool = false;

crate::entry!(|maps: &Maps, args: Args| super::run(Call { maps, args: &args }));

/// The kernel's parameters.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    maps: &'a Maps,
    args: &'a Args,
}

impl<'a> Call<'a> {
    /// How many CTAs share the loads of K and V.
    pub fn ctas(self) -> u32 {
        if crate::VARIANT.family.shares_loads() && self.args.schedule.order == Order::Paired { 2 } else { 1 }
    }

    /// Whether a block is two items, K and then V.
    pub fn has_own_values(self) -> bool {
        self.args.v.storage != Storage::SameAsKeys
    }

    pub fn units(self) -> &'a Units {
        &self.args.units
    }

    fn rows(self) -> [Row; 2] {
        Quad::rows().map(|row| Row::new(&self.args.schedule, 0, cta::thread() / 32 % 4 * 16 + row))
    }
}

/// The right half loads the ninth slab too, and must first know that the left one has done with the weights in it.
pub fn arrivals(call: Call) -> Arrivals {
    let (tail, readers) = (u32::from(HAS_TAIL), 4 * call.ctas());
    Arrivals { full: [1, 1 + tail], empty: [readers, readers + 4 * tail] }
}

pub struct Schedule(Walk);

impl Schedule {
    pub fn new(call: Call) -> Self {
        Self(start_walk(call.args, KEYS))
    }

    pub fn next(&mut self, call: Call) -> Work {
        self.0.next(call.args, ThisWarp)
    }
}

/// A half's place among the items that it has yet to load.
pub struct Loader<'a> {
    call: Call<'a>,
    side: Side,
    tile: u32,
    item: u32,
}

impl<'a> Loader<'a> {
    pub fn new(call: Call<'a>, side: Side) -> Self {
        Map::new(&call.maps.q).warm();
        Map::new(&call.maps.k.run).warm();
        Self { call, side, tile: 0, item: 0 }
    }

    /// Gives a stage back for this warp, and loads the next item into it once all its readers have.
    pub fn refill(&mut self, stage: Stage) {
        warp::sync();
        Held { buffer: (), empty: stage.empty(self.side) }.release_to(self.call.ctas());
        if HAS_TAIL {
            stage.empty(Side::RIGHT).arrive_if((self.side == Side::LEFT) & (warp::lane() == 0));
        }
        if warp::index().is_multiple_of(4) {
            stage.wait_until_empty(self.side);
        }
        self.fill(stage);
    }

    /// Loads the next item, if there is one.
    pub fn fill(&mut self, stage: Stage) {
        if !warp::index().is_multiple_of(4) {
            return;
        }
        let blocks = works::wait(self.tile);
        if blocks.is_empty() {
            return;
        }
        let (work, shift) = (works::of(self.tile).read(), u32::from(self.call.has_own_values()));
        if self.item == 0 {
            self.load_query(&work, stage);
        } else {
            self.load_block(&work, blocks.start + ((self.item - 1) >> shift), (self.item - 1) & shift == 1, stage);
        }
        warp::sync();
        let is_last = self.item == blocks.len() << shift;
        (self.tile, self.item) = if is_last { (self.tile + 1, 0) } else { (self.tile, self.item + 1) };
    }

    fn has_tail(&self) -> bool {
        HAS_TAIL && self.side == Side::RIGHT
    }

    fn load_query(&self, work: &Work, stage: Stage) {
        let (Call { maps, args }, full, lane) = (self.call, stage.full(self.side), warp::lane());
        let slab_bytes = args.schedule.panel_tokens * args.schedule.tile_heads * ROW_BYTES;
        full.expect_if(lane == 0, 4 * slab_bytes);
        full.expect_if(self.has_tail() & (lane == 0), slab_bytes);
        if lane < 4 + u32::from(self.has_tail()) {
            let slab = self.side.first_slab() + lane;
            Map::new(&maps.q).load(panel_box(args, work, 0, slab), stage.tile().slab_row(slab, 0), full, Reuse::Never);
        }
    }

    fn load_block(&self, work: &Work, block: u32, is_values: bool, stage: Stage) {
        let (Call { maps, args }, full) = (self.call, stage.full(self.side));
        let loader = if is_values {
            BlockLoader::values(maps, args)
        } else {
            BlockLoader::keys(maps, args, !self.call.has_own_values())
        };
        loader.starting_at(self.side.first_slab()).load(work, block, stage.half(self.side), full);
        if self.has_tail() {
            loader.starting_at(8).load(work, block, stage.ninth_slab(), full);
        }
    }
}

/// What the scorer keeps of a tile's mask.
pub struct Masks {
    unmasked: Span,
}

impl Masks {
    pub fn new(call: Call, work: SharedWork) -> Self {
        let blocks = work.read().view.unmasked_blocks(Span::new(0, call.args.schedule.panel_tokens), KEYS);
        Self { unmasked: Span { start: warp::uniform(blocks.start), end: warp::uniform(blocks.end) } }
    }

    /// Makes a block's dot products ready for the softmax.
    pub fn apply(&self, call: Call, scores: &mut Scores, work: SharedWork, block: u32, _keys: Stage) {
        if call.args.units.explicit {
            core::hint::cold_path();
            let work = work.read();
            let heads = call.rows().map(|row| work.head + row.head);
            scores::score::<Quad, _, _>(scores, call.args, block * KEYS, work.kv_head, heads);
        }
        if !self.unmasked.contains(block) {
            let view = work.read().view;
            scores::mask::<Quad, _, _>(scores, block * KEYS, call.rows().map(|row| view.keys(row.token)));
        }
    }
}

/// Concludes the thread's two rows.
pub fn targets(call: Call, work: SharedWork, totals: [Totals; 2], leader: bool) -> [Target; 2] {
    let (work, rows) = (work.read(), call.rows());
    [0, 1].map(|row| Target::of_work(call.args, &work, rows[row], totals[row], leader))
}
