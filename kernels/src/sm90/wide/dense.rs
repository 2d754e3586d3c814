//! The source of dense, ragged and paged keys. The first warp of each half loads by TMA.

use fmha_params::Span;
use fmha_params::args::{Args, Maps, Storage};
use fmha_params::schedule::Order;

use super::half::Output;
use super::scorer::Scores;
use super::stage::{Arrivals, Side, Stage};
use super::works::{Item, Items};
use super::{KEYS, load_query, rows};
use crate::fragment::Quad;
use crate::ptx::tma::Map;
use crate::ptx::warp;
use crate::ring::Held;
use crate::schedule::SharedWork;
use crate::scores;
use crate::source::tma::BlockLoader;

pub const QK_DIM: u32 = crate::VARIANT.family.tiling().unwrap().qk_dim;

/// TMA writes through the proxy that the tensor cores read through.
pub const LOADS_NEED_FENCE: bool = false;

crate::entry!(|maps: &Maps, args: Args| super::run(Call { maps, args: &args }));

/// The kernel's parameters.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub maps: &'a Maps,
    args: &'a Args,
}

impl<'a> Call<'a> {
    pub fn args(self) -> &'a Args {
        self.args
    }

    /// What the schedule is made from.
    pub fn scheduled(self) -> &'a Args {
        self.args
    }

    /// How many CTAs share the loads of K and V.
    pub fn ctas(self) -> u32 {
        if crate::VARIANT.family.shares_loads() && self.args.schedule.order == Order::Paired { 2 } else { 1 }
    }

    /// Whether a block is two items, K and then V.
    pub fn has_own_values(self) -> bool {
        self.args.v.storage != Storage::SameAsKeys
    }

    /// A stage is full after one arrival for each group of slabs, and empty after one from each warp that read it.
    pub fn arrivals(self, side: Side) -> Arrivals {
        Arrivals { full: 1 + u32::from(side.has_tail()), empty: 4 * (self.ctas() + u32::from(side.has_tail())) }
    }
}

/// Loads one half of each item.
pub struct Loader<'a> {
    call: Call<'a>,
    side: Side,
    items: Items,
}

impl<'a> Loader<'a> {
    pub fn new(call: Call<'a>, side: Side) -> Self {
        Map::new(&call.maps.q).warm();
        Map::new(&call.maps.k.run).warm();
        Self { call, side, items: Items::default() }
    }

    /// The next item that this warp must load.
    pub fn prepare(&mut self) -> Option<Item> {
        if is_loading_warp() { self.items.next(self.call) } else { None }
    }

    /// Gives a stage back for this warp. The one that loads waits until all its readers have.
    pub fn release(&self, stage: Stage) {
        warp::sync();
        Held { buffer: (), empty: stage.empty(self.side) }.release_to(self.call.ctas());
        stage.release_tail(self.side);
        if is_loading_warp() {
            stage.wait_until_empty(self.side);
        }
    }

    pub fn fill(&self, item: Option<Item>, stage: Stage) {
        let Some(item) = item else { return };
        let (Call { maps, args }, work, full) = (self.call, item.work.read(), stage.full(self.side));
        if item.index == 0 {
            load_query(self.call, &work, stage, self.side);
        } else {
            let shift = u32::from(self.call.has_own_values());
            let (block, is_values) = (item.first_block + ((item.index - 1) >> shift), (item.index - 1) & shift == 1);
            let loader =
                if is_values { BlockLoader::values(maps, args) } else { BlockLoader::keys(maps, args, shift == 0) };
            loader.starting_at(self.side.first_slab()).load(&work, block, stage.half(self.side), full);
            if self.side.has_tail() {
                loader.starting_at(8).load(&work, block, stage.ninth_slab(), full);
            }
        }
        warp::sync();
    }
}

fn is_loading_warp() -> bool {
    warp::index().is_multiple_of(4)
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

    /// Hides the scores of the keys that a row does not see.
    pub fn apply(&self, call: Call, scores: &mut Scores, work: SharedWork, block: u32, _keys: Stage) {
        if !self.unmasked.contains(block) {
            let view = work.read().view;
            scores::mask::<Quad, _, _>(scores, block * KEYS, rows(call).map(|row| view.keys(row.token)));
        }
    }
}

/// Dense attention does nothing more to a finished output.
pub fn conclude(_call: Call, _output: &mut Output, _work: SharedWork, _side: Side) {}
