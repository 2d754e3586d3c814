//! What passes between the roles, and where it lies.

use fmha_params::indexer::{BLOCK, IndexArgs, KeyFormat, SELECTORS, Shape, SharedPlan, Work};
use fmha_params::table::Family;

use crate::pipeline::ring::{Consumer, Ring, STAGE_BARRIER_BYTES};
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::{cta, shared, warp};

pub const SHAPE: Shape = match crate::VARIANT.family {
    Family::IndexTopk(shape) => shape,
    _ => unreachable!(),
};
pub const FORMAT: KeyFormat = SHAPE.format;
pub const PLAN: SharedPlan = SHAPE.shared_plan();
pub const LOADERS: u32 = 4;
pub const SCORER_THREADS: u32 = 128 * SHAPE.scorers();

crate::named_barriers! {
    /// The loaders, and then the selectors of each row.
    TEAMS[1 + SELECTORS]: 512;
    /// All but the loaders, once they have set up.
    SET_UP[1]: 32 * SELECTORS + SCORER_THREADS;
    /// They tell the loaders so.
    READY[1]: 32 * (LOADERS + SELECTORS) + SCORER_THREADS;
    /// All scorers, on either side of their change of queries.
    SCORERS[1]: SCORER_THREADS;
    /// Each warpgroup of them, before it starts a product.
    #[cfg(arch = "sm100")]
    WARPGROUPS[2]: 128;
}

const WORK_STAGES: u32 = 4;
const WORK_BARRIERS: u32 = PLAN.control + WORK_STAGES * SharedWork::BYTES;
const SCORE_BARRIERS: u32 = WORK_BARRIERS + WORK_STAGES * STAGE_BARRIER_BYTES;
const KEY_BARRIERS: u32 = SCORE_BARRIERS + SHAPE.score_stages() * STAGE_BARRIER_BYTES;
/// 256 bytes for the tables that widen FP4.
pub const TABLES: u32 = KEY_BARRIERS + SHAPE.max_stages() * STAGE_BARRIER_BYTES;
/// 32 bytes for the barriers of Blackwell's products, and the address of its tensor memory.
#[cfg(arch = "sm100")]
pub const PRODUCTS: u32 = TABLES + 256;
/// On Hopper, two words for each row from each scoring warp.
#[cfg(arch = "sm90")]
pub const HEAD_SIZES: u32 = TABLES + 256;
const _: () = assert!(TABLES + 256 + 256 <= PLAN.control + Shape::CONTROL_BYTES);

/// A thread's number in its warpgroup. It has passed through a shuffle, or the assembler would read it anew for every
/// block, which is slow beside the products.
#[derive(Clone, Copy)]
pub struct Thread(pub u32);

impl Thread {
    pub fn this() -> Self {
        Self(warp::from_lane(cta::thread(), warp::lane()) % 128)
    }

    pub fn lane(self) -> u32 {
        self.0 % 32
    }

    /// The first of its warp's keys in a block.
    pub fn first_key(self) -> u32 {
        self.0 / 32 * 32
    }

    /// A scorer's quad has four keys, which are 8 apart. This is number `index` of them.
    pub fn quad_key(self, index: u32) -> u32 {
        self.first_key() + self.lane() / 4 + 8 * index
    }

    /// The key whose score a scorer ends up with.
    pub fn own_key(self) -> u32 {
        self.quad_key(self.0 % 4)
    }
}

/// The rings.
pub struct Pipelines {
    pub works: Ring<SharedWork>,
    pub keys: Ring<KeyBlock>,
    pub scores: Ring<ScoreBlock>,
}

impl Pipelines {
    pub fn new(args: &IndexArgs) -> Self {
        let base = shared::base_afresh();
        Self {
            works: Ring::new(base + PLAN.control, base + WORK_BARRIERS, WORK_STAGES),
            keys: Ring::new(base + PLAN.keys, base + KEY_BARRIERS, args.sizes.stages),
            scores: Ring::new(base + PLAN.scores, base + SCORE_BARRIERS, SHAPE.score_stages()),
        }
    }

    /// All but the loaders set up the barriers, a warp each stage. The lanes of one would take turns, at 60 clocks each.
    pub fn init(self, args: &IndexArgs) {
        const WARPS: u32 = SELECTORS + SCORER_THREADS / 32;
        const { assert!(SHAPE.max_stages() <= WARPS && SHAPE.score_stages() <= 2 * WARPS) };
        let stage = warp::index() - LOADERS;
        if cta::thread() == 32 * (LOADERS + stage) {
            if stage < args.sizes.stages {
                // Each thread that copies arrives for its copies, and its warp for the stores.
                self.keys.stage(stage).init(if args.keys.in_bulk { 1 } else { 33 * LOADERS }, 4);
            }
            if stage >= WARPS - WORK_STAGES {
                self.works.stage(stage % WORK_STAGES).init(1, WARPS);
            }
            for stage in [stage, stage + WARPS] {
                if stage < SHAPE.score_stages() {
                    self.scores.stage(stage).init(4, args.sizes.rows.value());
                }
            }
        }
        warp::sync();
        #[cfg(not(arch = "sm80"))]
        crate::ptx::barrier::publish_barriers();
    }
}

macro_rules! in_shared_memory {
    ($($(#[$doc:meta])* $name:ident: $bytes:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name(u32);

        impl Shared for $name {
            const BYTES: u32 = $bytes;

            fn at(address: u32) -> Self {
                Self(address)
            }
        }
    )*};
}

in_shared_memory! {
    /// A [`Work`].
    SharedWork: size_of::<Work>() as u32;
    /// A block of keys as they are stored, and a word of scales for each. That is [`NO_KEY`] for a key on a bad page.
    KeyBlock: SHAPE.stage_bytes();
    /// The scores of a block, row after row.
    ScoreBlock: SHAPE.rows() * Shape::SCORE_ROW_BYTES;
}

/// NaN, both as an `f32` and as four UE8M0 bytes.
pub const NO_KEY: u32 = u32::MAX;

impl SharedWork {
    /// Stores `work`, from lane 0.
    pub fn write(self, work: Work) {
        // SAFETY: `Work` is 32-bit integers with no padding.
        let words = unsafe { core::mem::transmute::<Work, [[u32; 4]; 2]>(work) };
        for i in 0..2 {
            shared::store_words_if(warp::lane() == 0, self.0 + 16 * i as u32, words[i]);
        }
    }
}

/// A warp's next work.
pub fn take(works: &mut Consumer<SharedWork>) -> Work {
    let held = works.wait();
    let words = core::array::from_fn(|i| warp::uniform(shared::load(held.buffer.0 + 4 * i as u32)));
    warp::sync();
    held.release();
    // SAFETY: `Work` is 32-bit integers, for which any bits will do.
    unsafe { core::mem::transmute::<[u32; 8], Work>(words) }
}

/// A block of keys in bf16 or e4m3. Two e4m3 codes pass for one element.
pub type KeyTile = Tile<BLOCK, { if matches!(FORMAT, KeyFormat::Bf16) { 128 } else { 64 } }>;

impl KeyBlock {
    /// Its keys, unless they are FP4.
    pub fn tile(self) -> KeyTile {
        Tile::at(self.0)
    }

    /// The address of a `byte` of a key's data. Keys are the rows of a tile, but for FP4 ones, which are packed.
    pub fn data(self, key: u32, byte: u32) -> u32 {
        match FORMAT {
            KeyFormat::Fp4 => self.0 + key * FORMAT.data_bytes() + byte,
            _ => self.tile().element(key, byte / 2),
        }
    }

    /// The address of a key's scales.
    pub fn scales(self, key: u32) -> u32 {
        self.0 + BLOCK * FORMAT.data_bytes() + 4 * key
    }
}

impl ScoreBlock {
    /// The address of a score.
    pub fn score(self, row: u32, key: u32) -> u32 {
        self.0 + row * Shape::SCORE_ROW_BYTES + 4 * key
    }
}
