//! Copies by TMA, a run at a time. The warps take whole blocks in turn, which leaves the scorers the most issue slots.

use fmha_params::indexer::{BLOCK, IndexArgs, KeyFormat, Keys, Work};
use fmha_params::kv::tma::TensorMap;
use fmha_params::pipeline::layout::{ROW_BYTES, SLAB_COLUMNS};

use super::run::Run;
use crate::indexer::topk::pipelines::{FORMAT, KeyBlock, LOADERS, NO_KEY, SHAPE, Thread};
use crate::pipeline::ring::Producer;
use crate::ptx::barrier::Barrier;
use crate::ptx::tma::{Map, Reuse};
use crate::ptx::{copy, shared, warp};

const DATA_BYTES: u32 = FORMAT.data_bytes();
/// The warps that take turns. They are no more than the stages, so one that gets a stage back knows that the same scorers
/// have given back the round before of its next one.
const WARPS: u32 =
    if SHAPE.has_fp8_products() && LOADERS.is_multiple_of(SHAPE.scorers()) { LOADERS } else { SHAPE.scorers() };

/// A warp's turns, which go on from tile to tile.
pub struct Turns {
    /// The CTA's blocks before this warp's next one, from the start of the next tile.
    before: u32,
}

impl Turns {
    /// Those of number `warp`, whose end of the `ring` it moves to its first stage.
    pub fn new(map: &TensorMap, keys: &Keys, warp: u32, ring: &mut Producer<KeyBlock>) -> Self {
        if keys.in_bulk {
            if FORMAT != KeyFormat::Fp4 && warp == 0 {
                Map::new(map).warm();
            }
            ring.skip_over(warp % WARPS);
        }
        Self { before: warp }
    }

    /// Fills a stage with each of this warp's blocks of `work`.
    pub fn load(&mut self, map: &TensorMap, args: &IndexArgs, work: &Work, ring: &mut Producer<KeyBlock>) {
        if self.before >= WARPS {
            return;
        }
        let (keys, lane) = (&args.keys, Thread::this().lane());
        let end = args.tiles.keys(work).min(work.blocks.end * BLOCK);
        // The warp's keys are numbered through, block after block.
        let (place, mut block) = (lane << keys.run_log2, work.blocks.start + self.before);
        while block < work.blocks.end {
            let (own_block, key) = (block + place / BLOCK * WARPS, place % BLOCK);
            let run = Run::find(keys, work.sequence, own_block * BLOCK + key, end);
            let last = work.blocks.end.min(block + (32 << keys.run_log2) / BLOCK * WARPS);
            let copy = RunCopy::new(keys, run, key);
            while block < last {
                let (stage, full) = ring.acquire();
                let is_own = own_block == block;
                if FORMAT == KeyFormat::Bf16 || warp::any(is_own & !run.exists) {
                    mark_keys(
                        keys,
                        stage,
                        lane,
                        warp::ballot(is_own & run.exists) >> warp::ballot(is_own).trailing_zeros(),
                    );
                }
                full.expect_if(lane == 0, warp::sum(if is_own { copy.bytes } else { 0 }));
                if is_own & run.exists {
                    copy.start(map, keys, stage, full);
                }
                warp::sync();
                ring.skip_over(WARPS - 1);
                block += WARPS;
            }
        }
        self.before = block - work.blocks.end;
    }
}

/// Gives the keys that are not copied a scale that spoils what lies in their place, and bf16 keys a scale of 1. A bit
/// says of each run of the block whether it exists.
fn mark_keys(keys: &Keys, stage: KeyBlock, lane: u32, runs: u32) {
    let exists = runs >> ((4 * lane) >> keys.run_log2) & 1 == 1;
    let scale = if exists { 1f32.to_bits() } else { NO_KEY };
    shared::store_words_if(FORMAT == KeyFormat::Bf16 || !exists, stage.scales(4 * lane), [scale; 4]);
    shared::fence_for_async();
    warp::sync();
}

/// The copy of a lane's run.
struct RunCopy {
    run: Run,
    /// Its first key in the block.
    key: u32,
    /// The keys that it has in its page. Only a sequence's one page can end within a run.
    len: u32,
    from: [u64; 2],
    bytes: u32,
}

impl RunCopy {
    fn new(keys: &Keys, run: Run, key: u32) -> Self {
        let len = (keys.page_size.value() - run.row).min(1 << keys.run_log2);
        // A box is filled up with zeros past the end of the page.
        let bytes = match FORMAT {
            KeyFormat::Bf16 => DATA_BYTES << keys.run_log2,
            KeyFormat::Fp8 => (DATA_BYTES << keys.run_log2) + 4 * len,
            KeyFormat::Fp4 => (DATA_BYTES + 4) * len,
        };
        Self { run, key, len, from: run.addresses(keys), bytes: if run.exists { bytes } else { 0 } }
    }

    /// The run must exist.
    fn start(&self, map: &TensorMap, keys: &Keys, stage: KeyBlock, full: Barrier) {
        let reuse = Reuse::of_keys(keys.are_read_once);
        if FORMAT == KeyFormat::Fp4 {
            // SAFETY: the keys lie in a page of the pool, and are aligned.
            unsafe {
                copy::bulk_with_reuse(true, (stage.data(self.key, 0), self.from[0], DATA_BYTES * self.len), full, reuse)
            };
        } else {
            for slab in 0..DATA_BYTES.div_ceil(ROW_BYTES) {
                let (place, to) =
                    ([slab * SLAB_COLUMNS, self.run.row, 0, self.run.page], stage.tile().slab_row(slab, self.key));
                Map::new(map).load(place, to, full, reuse);
            }
        }
        if FORMAT != KeyFormat::Bf16 {
            // SAFETY: so do their scales, which are a multiple of four.
            unsafe { copy::bulk_with_reuse(true, (stage.scales(self.key), self.from[1], 4 * self.len), full, reuse) };
        }
    }
}
