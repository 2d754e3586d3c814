//! The ring through which every item passes, and what the scorer leaves there for the halves.
//!
//! A stage is nine slabs. The first four are the left half's and the next four the right half's: each half fills its
//! own, and fills them again as soon as it has used them. The ninth holds channels 512 to 575, if there are any, and then
//! the block's weights. Only the scorer waits for loads, so a stage that it hands on is known to have arrived.

use fmha_params::wide::{KEYS, NOTE_BYTES, STAGE_BYTES};

use super::{HAS_TAIL, PLAN, STAGES, is_quad_leader, quad};
use crate::ptx::barrier::Barrier;
use crate::ptx::cta::NamedBarrier;
use crate::ptx::{cta, shared, warp};
use crate::tile::{Shared, Tile};

/// One of the two halves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Side(pub u32);

impl Side {
    pub const LEFT: Self = Self(0);
    pub const RIGHT: Self = Self(1);

    pub fn first_slab(self) -> u32 {
        4 * self.0
    }

    /// Where its four warps meet.
    pub fn warpgroup(self) -> NamedBarrier<128> {
        NamedBarrier(2 + self.0)
    }

    /// Whether it loads the ninth slab too.
    pub fn has_tail(self) -> bool {
        HAS_TAIL && self == Self::RIGHT
    }
}

/// The arrivals that end a phase of the barriers that one side's loads use.
#[derive(Clone, Copy)]
pub struct Arrivals {
    pub full: u32,
    pub empty: u32,
}

/// Sets up every stage's barriers.
pub fn init(arrivals: impl Fn(Side) -> Arrivals) {
    for index in 0..STAGES {
        for side in [Side::LEFT, Side::RIGHT] {
            let stage = Stage { index, parity: 0 };
            stage.full(side).init(arrivals(side).full);
            stage.empty(side).init(arrivals(side).empty);
            stage.handed(side).init(4);
        }
    }
}

/// A stage, in one of the ring's rounds.
#[derive(Clone, Copy, Default)]
pub struct Stage {
    index: u32,
    parity: u32,
}

/// Offsets in a stage's notes, which start with its barriers.
const PRESENT: u32 = 48;
const FACTORS: u32 = PRESENT + 16;
const _: () = assert!(FACTORS + 32 * 8 == NOTE_BYTES);

impl Stage {
    /// The first stage, a round before the first item. It counts as handed on.
    pub const BEFORE_FIRST: Self = Self { index: 0, parity: 1 };

    /// Moves on to the next item's stage, and returns the one that it leaves.
    pub fn advance(&mut self) -> Self {
        let (left, wraps) = (*self, self.index + 1 == STAGES);
        *self = Self { index: if wraps { 0 } else { self.index + 1 }, parity: self.parity ^ u32::from(wraps) };
        left
    }

    /// The stage of the item before.
    pub fn before(self) -> Self {
        let wraps = self.index == 0;
        Self { index: if wraps { STAGES - 1 } else { self.index - 1 }, parity: self.parity ^ u32::from(wraps) }
    }

    /// All nine slabs.
    pub fn tile(self) -> Tile<KEYS, 576> {
        const { assert!(Tile::<KEYS, 576>::BYTES == STAGE_BYTES) };
        Tile::nth(shared::base(), self.index)
    }

    pub fn half(self, side: Side) -> Tile<KEYS, 256> {
        self.tile().slabs(side.first_slab())
    }

    pub fn ninth_slab(self) -> Tile<64, 64> {
        self.tile().slabs(8)
    }

    /// The barrier on which a side's loads arrive.
    pub fn full(self, side: Side) -> Barrier {
        Barrier(self.notes() + 8 * side.0)
    }

    /// The barrier on which a side's readers meet, for a source whose loads overwrite what others read.
    pub fn empty(self, side: Side) -> Barrier {
        Barrier(self.notes() + 16 + 8 * side.0)
    }

    pub fn wait_until_full(self, side: Side) {
        self.full(side).wait(self.parity);
    }

    /// That barrier is a phase ahead, as the stages are given back once before they are first filled.
    pub fn wait_until_empty(self, side: Side) {
        self.empty(side).wait(self.parity ^ 1);
    }

    /// Tells the right half, if it loads the ninth slab, that a warp of the left one has done with the weights there.
    pub fn release_tail(self, side: Side) {
        if HAS_TAIL {
            self.empty(Side::RIGHT).arrive_if((side == Side::LEFT) & (warp::lane() == 0));
        }
    }

    /// Says, for this warp of the scorer, that the item now belongs to the `[left, right]` halves that are true.
    pub fn hand_to(self, [left, right]: [bool; 2]) {
        let lane = warp::lane();
        self.handed(Side(lane % 2)).arrive_if((left & (lane == 0)) | (right & (lane == 1)));
    }

    pub fn wait_until_handed(self, side: Side) {
        self.handed(side).wait(self.parity);
    }

    /// Notes, if `condition` holds, which of this warp's 16 rows of a gathered block exist.
    pub fn write_present(self, rows: u32, condition: bool) {
        shared::store_if(condition & (warp::lane() == 0), self.notes() + PRESENT + cta::thread() / 32 % 4 * 4, rows);
    }

    pub fn present(self) -> [u32; 4] {
        shared::load_words(self.notes() + PRESENT)
    }

    /// Notes what the output so far must be multiplied by.
    pub fn write_factors(self, factors: [f32; 2]) {
        shared::store_words_if(is_quad_leader(), self.notes() + FACTORS + 8 * quad(), factors.map(f32::to_bits));
    }

    pub fn factors(self) -> [f32; 2] {
        shared::load_words(self.notes() + FACTORS + 8 * quad()).map(f32::from_bits)
    }

    fn handed(self, side: Side) -> Barrier {
        Barrier(self.notes() + 32 + 8 * side.0)
    }

    fn notes(self) -> u32 {
        shared::base() + PLAN.notes + self.index * NOTE_BYTES
    }
}
