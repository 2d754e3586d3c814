//! The source of dense, ragged and paged keys, which TMA loads unless they are [`converted`].

use fmha_params::Span;
use fmha_params::attention::sm90::mla::KEYS;
use fmha_params::attention::{Args, AttentionCall};
use fmha_params::kv::Storage;
use fmha_params::kv::tma::Maps;
use fmha_params::pipeline::layout::ROW_BYTES;

use super::config::QK_DIM;
use super::source::KvSource;
use super::stage::{Filler, Side, Stage};
use super::thread::Thread;
use super::{converted, copied};
use crate::kv::tma::{BlockLoader, sharing_ctas};
use crate::math::scores;
use crate::pipeline::work::SharedWork;
use crate::ptx::{pdl, warp};

const IS_CONVERTED: bool = cfg!(converted);

crate::entry!(|maps: &Maps, args: Args| super::run(Dense { maps, args: &args }));

#[derive(Clone, Copy)]
struct Dense<'a> {
    maps: &'a Maps,
    args: &'a Args,
}

impl KvSource for Dense<'_> {
    /// TMA needs only the one that announces its bytes.
    const LOAD_ARRIVALS: u32 = if IS_CONVERTED { copied::LOAD_ARRIVALS } else { 1 };

    /// The blocks that need none.
    type Masks = Span;

    fn maps(&self) -> &Maps {
        self.maps
    }

    fn call(&self) -> &impl AttentionCall {
        self.args
    }

    fn load(self, work: SharedWork, index: u32, filler: Filler) {
        let (Self { maps, args }, shift, stage) = (self, u32::from(self.has_own_values()), filler.stage());
        let loader = if index & shift == 1 {
            BlockLoader::values(maps, args)
        } else {
            BlockLoader::keys(maps, args, shift == 0)
        };
        let block = work.read().blocks.start + (index >> shift);
        pdl::wait();
        if IS_CONVERTED {
            return converted::load(args, if index & shift == 1 { args.v } else { args.k }, work, block, filler);
        }
        let found = loader.find_block::<KEYS>(&work.read(), block);
        for side in [Side::LEFT, Side::RIGHT] {
            let loaded = filler.acquire(side);
            if index > 0 && shift == 0 && args.schedule.reads_keys_once && side == Side::LEFT {
                filler.wait_for_item_before();
            }
            loaded.expect_if(warp::lane() == 0, side.slabs().len() * KEYS * ROW_BYTES);
            loader.starting_at(side.slabs().start).copy(&work.read(), block, found, stage.half(side), loaded);
            if QK_DIM > 512 && side == Side::RIGHT {
                warp::sync();
                loader.starting_at(8).copy(&work.read(), block, found, stage.rotary(), loaded);
            }
            warp::sync();
        }
    }

    fn wait_for_keys(self, stage: Stage, side: Side) {
        if IS_CONVERTED {
            copied::wait_for_keys(stage, side, self.has_fp8())
        } else {
            stage.wait_until_ready(side, false)
        }
    }

    fn has_fp8(self) -> bool {
        IS_CONVERTED && converted::has_fp8(self.args)
    }

    fn announce_no_keys(self, filler: Filler, side: Side) {
        if IS_CONVERTED {
            copied::announce_no_keys(filler, side);
        }
    }

    fn dequantise(self, stage: Stage, side: Side, thread: Thread) {
        converted::dequantise(stage, side, thread);
    }

    fn masks(self, work: SharedWork) -> Span {
        warp::uniform_span(scores::unmasked_blocks(
            self.args,
            &work.read(),
            self.args.schedule.tokens_of_subtile(0),
            KEYS,
        ))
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
