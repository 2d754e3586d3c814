//! Copies by `cp.async`, for any pool. Each warp has 32 keys of every block.

use fmha_params::indexer::{BLOCK, IndexArgs, KeyFormat, Keys, Work};

use super::run::Run;
use crate::indexer::topk::pipelines::{FORMAT, KeyBlock, NO_KEY, Thread};
use crate::pipeline::ring::Producer;
use crate::ptx::barrier::Barrier;
use crate::ptx::{Register, copy, shared, warp};

const DATA_BYTES: u32 = FORMAT.data_bytes();

/// Fills a stage with each block of `work`.
pub fn load(args: &IndexArgs, work: &Work, ring: &mut Producer<KeyBlock>) {
    let (keys, thread) = (&args.keys, Thread::this());
    let end = args.tiles.keys(work).min(work.blocks.end * BLOCK);
    // The warp's keys are numbered through, block after block.
    let place = thread.lane() << keys.run_log2;
    let mut first = work.blocks.start;
    while first < work.blocks.end {
        let key = (first + place / 32) * BLOCK + thread.first_key() + place % 32;
        let (run, last) = (Run::find(keys, work.sequence, key, end), work.blocks.end.min(first + (1 << keys.run_log2)));
        let starts = run.addresses(keys).map(|start| if run.exists { start } else { 0 });
        for block in first..last {
            let (stage, full) = ring.acquire();
            let visible = end.saturating_sub(block * BLOCK + thread.first_key());
            Part { keys, thread, starts, first: 32 * (block - first), visible, stage, full }.copy();
        }
        first = last;
    }
    warp::sync();
}

/// A warp's part in filling a stage. A key that does not exist is not copied, and its scale spoils what lies in its place.
struct Part<'a> {
    keys: &'a Keys,
    thread: Thread,
    /// Where the data and the scales of this lane's run start, or 0 if it does not exist.
    starts: [u64; 2],
    /// The number of the warp's first key of this block, among those of all lanes' runs.
    first: u32,
    /// How many keys are visible from that one on.
    visible: u32,
    stage: KeyBlock,
    full: Barrier,
}

impl Part<'_> {
    fn copy(&self) {
        let (to, (exists, from)) = (self.stage.scales(self.thread.0), self.find(self.thread.lane(), self.starts[1], 4));
        if FORMAT == KeyFormat::Bf16 {
            shared::store_if(true, to, if exists { 1f32.to_bits() } else { NO_KEY });
        } else {
            shared::store_if(!exists, to, NO_KEY);
            // SAFETY: the page is one of the pool's, and the row one of the page's.
            unsafe { copy::exactly::<4>(exists, true, to, from) };
        }
        warp::sync();
        if FORMAT != KeyFormat::Bf16 && !self.keys.is_aligned {
            self.copy_data::<4>();
        } else {
            self.copy_data::<16>();
        }
        copy::arrive_when_done(self.full);
    }

    /// Whether the warp's `key` exists, and its address in an array for which each lane has its run's `start`.
    fn find(&self, key: u32, start: u64, stride: u64) -> (bool, u64) {
        let start = warp::address_from_lane(start, (self.first + key) >> self.keys.run_log2);
        ((start != 0) & (key < self.visible), start + u64::from(key & ((1 << self.keys.run_log2) - 1)) * stride)
    }

    /// Each lane copies `BYTES` at a time.
    fn copy_data<const BYTES: u32>(&self) {
        let (lane, lanes, mut first) = (self.thread.lane(), DATA_BYTES / BYTES, 0);
        // Hidden from the compiler, which would unroll the loop.
        first.pin();
        while first < 32 {
            let (key, byte) = (first + lane / lanes, lane % lanes * BYTES);
            let (exists, from) = self.find(key, self.starts[0], self.keys.data.strides[1]);
            let to = self.stage.data(self.thread.first_key() + key, byte);
            // SAFETY: the key exists, and is aligned to so many bytes.
            unsafe { copy::exactly::<BYTES>(exists, true, to, from + u64::from(byte)) };
            first += (32 / lanes).max(1);
        }
        self.full.arrive_if(lane == 0);
    }
}
