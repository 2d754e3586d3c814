//! The source of dense, ragged and paged keys, which TMA loads.

use fmha_params::Span;
use fmha_params::args::{Args, Maps, Storage};
use fmha_params::schedule::{Order, Work};

use super::half::Output;
use super::scorer::Scores;
use super::stage::{Filler, Side, Stage};
use super::thread::Thread;
use super::{KEYS, rows};
use crate::fragment::Quad;
use crate::ptx::{grid, warp};
use crate::schedule::SharedWork;
use crate::scores;
use crate::source::tma::BlockLoader;
use crate::tile::Tile;

pub const QK_DIM: u32 = crate::VARIANT.family.tiling().unwrap().qk_dim;

/// The one that announces TMA's bytes.
pub const LOAD_ARRIVALS: u32 = 1;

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

    pub fn has_fp8(self) -> bool {
        false
    }
}

/// Loads item `index` of those that follow a tile's Q.
pub fn load(call: Call, work: SharedWork, index: u32, filler: Filler) {
    let (Call { maps, args }, shift, tile) = (call, u32::from(call.has_own_values()), filler.stage().tile());
    let loader =
        if index & shift == 1 { BlockLoader::values(maps, args) } else { BlockLoader::keys(maps, args, shift == 0) };
    let block = work.read().blocks.start + (index >> shift);
    let (left, right): (Tile<KEYS, 256>, Tile<KEYS, { QK_DIM - 256 }>) = (tile.slabs(0), tile.slabs(4));
    grid::wait_for_earlier_kernels();
    loader.load_when(&work.read(), block, || (left, filler.acquire(Side::LEFT)));
    warp::sync();
    loader.starting_at(4).load_when(&work.read(), block, || (right, filler.acquire(Side::RIGHT)));
}

/// Waits for a side of a block of K or V.
pub fn wait_for_keys(_call: Call, stage: Stage, side: Side) {
    stage.wait_until_ready(side, false);
}

/// What the scorer keeps of a tile's mask: the blocks that need none.
pub struct Masks(Span);

impl Masks {
    pub fn new(call: Call, work: SharedWork) -> Self {
        let blocks = work.read().view.unmasked_blocks(call.args.schedule.tokens_of_panel(0), KEYS);
        Self(warp::uniform_span(blocks))
    }

    pub fn is_plain(&self, _call: Call, block: u32, _keys: Stage) -> bool {
        self.0.contains(block)
    }
}

/// Hides the scores of the keys that a row does not see.
pub fn mask(call: Call, scores: &mut Scores, work: SharedWork, block: u32, _keys: Stage, thread: Thread) {
    let view = work.read().view;
    scores::mask::<Quad, _, _>(scores, block * KEYS, rows(call, thread).map(|row| view.keys(row.token)));
}

// Only gathered keys have anything to do at these points.
pub fn announce_no_keys(_filler: Filler, _side: Side) {}
pub fn widen(_call: Call, _stage: Stage, _side: Side, _thread: Thread) {}
pub fn prefetch_lists(_call: Call, _work: &Work) {}
pub fn conclude(_call: Call, _output: &mut Output, _work: SharedWork, _side: Side, _thread: Thread) {}
