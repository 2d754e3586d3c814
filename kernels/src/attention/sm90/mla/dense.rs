//! The source of dense, ragged and paged keys, which TMA loads.

use fmha_params::Span;
use fmha_params::attention::sm90::mla::KEYS;
use fmha_params::attention::{Args, AttentionCall};
use fmha_params::kv::Storage;
use fmha_params::kv::tma::Maps;

use super::config::QK_DIM;
use super::source::KvSource;
use super::stage::{Filler, Side, Stage};
use crate::kv::tma::{BlockLoader, sharing_ctas};
use crate::math::scores;
use crate::pipeline::tile::Tile;
use crate::pipeline::work::SharedWork;
use crate::ptx::{pdl, warp};

crate::entry!(|maps: &Maps, args: Args| super::run(Dense { maps, args: &args }));

#[derive(Clone, Copy)]
struct Dense<'a> {
    maps: &'a Maps,
    args: &'a Args,
}

impl KvSource for Dense<'_> {
    /// The one that announces TMA's bytes.
    const LOAD_ARRIVALS: u32 = 1;

    /// The blocks that need none.
    type Masks = Span;

    fn maps(&self) -> &Maps {
        self.maps
    }

    fn call(&self) -> &impl AttentionCall {
        self.args
    }

    fn load(self, work: SharedWork, index: u32, filler: Filler) {
        let (Self { maps, args }, shift, tile) = (self, u32::from(self.has_own_values()), filler.stage().tile());
        let loader = if index & shift == 1 {
            BlockLoader::values(maps, args)
        } else {
            BlockLoader::keys(maps, args, shift == 0)
        };
        let block = work.read().blocks.start + (index >> shift);
        let (left, right): (Tile<KEYS, 256>, Tile<KEYS, { QK_DIM - 256 }>) = (tile.slabs(0), tile.slabs(4));
        pdl::wait();
        loader.load_when(&work.read(), block, || (left, filler.acquire(Side::LEFT)));
        warp::sync();
        loader.starting_at(4).load_when(&work.read(), block, || (right, filler.acquire(Side::RIGHT)));
    }

    fn wait_for_keys(self, stage: Stage, side: Side) {
        stage.wait_until_ready(side, false);
    }

    fn masks(self, work: SharedWork) -> Span {
        warp::uniform_span(scores::unmasked_blocks(self.args, &work.read(), self.args.schedule.tokens_of_subtile(0), KEYS))
    }

    fn is_unmasked(self, unmasked: &Span, block: u32, _keys: Stage) -> bool {
        unmasked.contains(block)
    }

    fn ctas(self) -> u32 {
        sharing_ctas(self.args)
    }

    fn has_own_values(self) -> bool {
        self.args.v.storage != Storage::SameAsKeys
    }
}
