//! Copying as a role of its own, beside tensor cores that read shared memory by themselves.

use super::{BlockCopier, rows};
use crate::kv::dense::KeyPlace;
use crate::pipeline::ring::{Consumer, Ring};
use crate::pipeline::throttle::Throttle;
use crate::pipeline::tile::Tile;
use crate::pipeline::work::SharedWork;
use crate::ptx::{copy, shared, warp};

impl<const WARPS: u32> BlockCopier<'_, WARPS> {
    /// The whole role: fills `ring` with every block of every tile. Each warp arrives for itself on both rings.
    ///
    /// A block is finished only once `AHEAD` later ones have been started, so the ring needs that many stages beyond
    /// those that its readers hold at once.
    pub fn run<const AHEAD: u32, const KEYS: u32, const DIM: u32>(
        self,
        mut works: Consumer<SharedWork>,
        ring: Ring<Tile<KEYS, DIM>>,
        throttle: Option<Throttle>,
    ) {
        let (mut starting, mut finishing) = (ring.producer(), ring.producer());
        loop {
            let work = works.take();
            if work.is_end() {
                return;
            }
            for block in work.blocks.start..work.blocks.end + AHEAD {
                if block < work.blocks.end {
                    self.start(&work, block, starting.acquire().0);
                    let (share, lane) = (KEYS / WARPS, warp::lane());
                    KeyPlace::prefetch(
                        self.args,
                        &work,
                        (block + 1) * KEYS + self.warp * share + lane * share.div_ceil(32),
                    );
                    if let (Some(throttle), 0) = (throttle, self.warp) {
                        throttle.reach(&work, block);
                    }
                }
                copy::commit();
                if block >= work.blocks.start + AHEAD {
                    let (tile, full) = finishing.acquire();
                    copy::wait::<AHEAD>();
                    self.finish(&work, block - AHEAD, tile);
                    shared::fence_for_async();
                    warp::sync();
                    full.arrive_if(warp::lane() == 0);
                }
            }
        }
    }

    /// The whole role where TMA brings e4m3 rows to the stages, and says so on `landed`.
    pub fn dequantise_all<const KEYS: u32, const DIM: u32>(
        self,
        mut works: Consumer<SharedWork>,
        ring: Ring<Tile<KEYS, DIM>>,
        landed: Ring<Tile<KEYS, DIM>>,
    ) {
        let (mut landed, mut stages) = (landed.consumer(), ring.consumer());
        loop {
            let blocks = warp::uniform(works.take().blocks.len());
            if blocks == 0 {
                return;
            }
            for _ in 0..blocks {
                rows::dequantise::<WARPS, _, _>(landed.wait().buffer, self.warp, true);
                shared::fence_for_async();
                warp::sync();
                stages.take_unawaited().full().arrive_if(warp::lane() == 0);
                warp::sync();
            }
        }
    }
}
