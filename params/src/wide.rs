//! Threads and shared memory of the Hopper kernels for values of 512 channels.

use crate::gathered::Gathering;
use crate::layout::tile_bytes;
use crate::sm90::SHARED_LIMIT;
use crate::variant::Footprint;

/// Query rows in a tile, and keys in a block.
pub const KEYS: u32 = 64;
/// Channels of Q that are kept in registers. Products reach only 156 of the scorer's, and the scores take 32.
pub const REGISTER_CHANNELS: u32 = 448;
/// A stage: 512 channels, and a slab for 64 more that the weights take over.
pub const STAGE_BYTES: u32 = tile_bytes(KEYS, 576);
/// What goes with a stage: its barriers, which of its keys exist, and each row's rescale factor.
pub const NOTE_BYTES: u32 = 64 + 4 * KEYS;
/// The maximum and the sum of each row of a tile.
pub const TOTALS_BYTES: u32 = 8 * KEYS;
/// Slots in the queue of work.
pub const WORK_SLOTS: u32 = 8;
/// A slot: a barrier and the work.
pub const WORK_SLOT_BYTES: u32 = 72;

/// Offsets into shared memory.
#[derive(Clone, Copy, Debug)]
pub struct SharedPlan {
    /// How many stages the ring has that Q, K and V all pass through. They come first.
    pub stages: u32,
    /// The channels of Q that are not in registers.
    pub query_rest: u32,
    /// The stages' notes.
    pub notes: u32,
    /// The totals of two tiles.
    pub totals: u32,
    /// Where the walk through the schedule stands.
    pub walk: u32,
    /// The queue of work.
    pub works: u32,
}

impl SharedPlan {
    /// The plan for Q and K of `qk_dim` channels.
    pub const fn new(qk_dim: u32) -> Self {
        let rest_bytes = tile_bytes(KEYS, qk_dim - REGISTER_CHANNELS);
        let stages = (SHARED_LIMIT - rest_bytes) / STAGE_BYTES;
        let query_rest = stages * STAGE_BYTES;
        let notes = query_rest + rest_bytes;
        let totals = notes + stages * NOTE_BYTES;
        let walk = totals + 2 * TOTALS_BYTES;
        Self { stages, query_rest, notes, totals, walk, works: walk + 16 }
    }
}

/// A warpgroup for the scores, and one for each half of the output.
pub const fn footprint(qk_dim: u32) -> Footprint {
    let shared_bytes = SharedPlan::new(qk_dim).works + WORK_SLOTS * WORK_SLOT_BYTES;
    assert!(shared_bytes <= SHARED_LIMIT);
    Footprint { threads: 3 * 128, shared_bytes, ctas_per_sm: 1 }
}

/// What the kernel for gathered keys of `qk_dim` channels can do.
pub const fn gathering(qk_dim: u32) -> Gathering {
    let [plain, fp8] = if SharedPlan::new(qk_dim).stages > 2 { [2300, 2500] } else { [3000, 3400] };
    Gathering {
        qk_dim,
        rows: 64,
        keys: KEYS,
        cluster: 1,
        packs_tokens: true,
        takes_maps: true,
        plain_clocks: Some(plain),
        fp8_clocks: Some(fp8),
        tile_clocks: 3000,
    }
}
