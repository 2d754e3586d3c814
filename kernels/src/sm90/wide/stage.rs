//! The ring through which every item passes, and what goes with it from role to role.
//!
//! A stage has a left and a right side, which are loaded and given back separately. An item goes from its loader to the
//! scorer, which hands it to each half, which gives its side back. So a half knows that what it is handed has arrived.

use fmha_params::Span;
use fmha_params::wide::{KEYS, NOTE_BYTES, ROW_NOTE_BYTES};

use super::{PLAN, QK_DIM, STAGES};
use crate::ptx::barrier::Barrier;
use crate::ptx::{cta, shared, warp};
use crate::ring::Held;
use crate::softmax::Totals;
use crate::tile::{Shared, Tile};

/// One of the two halves, or its side of a stage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Side(pub u32);

impl Side {
    pub const LEFT: Self = Self(0);
    pub const RIGHT: Self = Self(1);

    /// The right side includes the channels from 512 on, which V lacks.
    pub fn slabs(self) -> Span {
        Span { start: 4 * self.0, end: if self == Self::LEFT { 4 } else { QK_DIM / 64 } }
    }
}

/// Sets up the barriers. A side is loaded after `load_arrivals`, and `ctas` CTAs share its loads.
pub fn init(load_arrivals: u32, ctas: u32) {
    for stage in (0..STAGES).map(|index| Stage { index, parity: 0 }) {
        for side in [Side::LEFT, Side::RIGHT] {
            stage.barrier(LOADED, side).init(load_arrivals);
            stage.barrier(HANDED, side).init(4);
            stage.barrier(EMPTY, side).init(4 * ctas);
        }
        stage.barrier(WIDENED, Side::LEFT).init(8);
    }
}

// Offsets in a stage's notes. The first three are a barrier for each side.
const LOADED: u32 = 0;
const HANDED: u32 = 16;
const EMPTY: u32 = 32;
const WIDENED: u32 = 48;
const PRESENT: u32 = 56;
const IS_FP8: u32 = 64;
const _: () = assert!(IS_FP8 + 8 <= NOTE_BYTES);

/// A stage, in one of the ring's rounds.
#[derive(Clone, Copy, Default)]
pub struct Stage {
    index: u32,
    parity: u32,
}

impl Stage {
    /// Moves on to the next item's stage, and returns the one that it leaves.
    pub fn advance(&mut self) -> Self {
        let (left, wraps) = (*self, self.index + 1 == STAGES);
        *self = Self { index: if wraps { 0 } else { self.index + 1 }, parity: self.parity ^ u32::from(wraps) };
        left
    }

    pub fn tile(self) -> Tile<KEYS, QK_DIM> {
        Tile::nth(shared::base(), self.index)
    }

    /// The channels of V that a half works on.
    pub fn half(self, side: Side) -> Tile<KEYS, 256> {
        self.tile().slabs(side.slabs().start)
    }

    pub fn wait_until_loaded(self, side: Side) {
        self.barrier(LOADED, side).wait(self.parity);
    }

    /// Says, for a warp of a half, that its rows are 16-bit. Only calls with an FP8 pool do so, and then for every item.
    pub fn mark_widened(self) {
        warp::sync();
        self.barrier(WIDENED, Side::LEFT).arrive_if(warp::lane() == 0);
    }

    pub fn wait_until_widened(self) {
        self.barrier(WIDENED, Side::LEFT).wait(self.parity);
    }

    /// Says, for this warp of the scorer, that the item now belongs to the `[left, right]` halves that are true.
    pub fn hand_to(self, [left, right]: [bool; 2]) {
        let lane = warp::lane();
        self.barrier(HANDED, Side(lane % 2)).arrive_if((left & (lane == 0)) | (right & (lane == 1)));
    }

    pub fn wait_until_handed(self, side: Side) {
        self.barrier(HANDED, side).wait(self.parity);
    }

    /// Gives a side back for this warp, in each of the `ctas` CTAs whose loads fill it together.
    pub fn release(self, side: Side, ctas: u32) {
        warp::sync();
        let held = Held { buffer: (), empty: self.barrier(EMPTY, side) };
        if ctas == 1 { held.release() } else { held.release_to(ctas) }
    }

    /// Waits until a side has been given back in the round before.
    pub fn wait_until_empty(self, side: Side) {
        self.barrier(EMPTY, side).wait(self.parity ^ 1);
    }

    /// One bit for each row of a gathered block, which says whether it exists.
    pub fn present(self) -> [u32; 2] {
        shared::load_words(self.notes() + PRESENT)
    }

    /// Whether a side came as FP8.
    pub fn is_fp8(self, side: Side) -> bool {
        warp::uniform(shared::load(self.notes() + IS_FP8 + 4 * side.0)) != 0
    }

    fn barrier(self, offset: u32, side: Side) -> Barrier {
        Barrier(self.notes() + offset + 8 * side.0)
    }

    fn notes(self) -> u32 {
        shared::base() + PLAN.notes + self.index * NOTE_BYTES
    }
}

/// A loader's hold on its stage.
#[derive(Clone, Copy)]
pub struct Filler(Stage);

impl Filler {
    pub fn new(index: u32) -> Self {
        Self(Stage { index, parity: 0 })
    }

    pub fn stage(self) -> Stage {
        self.0
    }

    pub fn next_round(self) -> Self {
        Self(Stage { parity: self.0.parity ^ 1, ..self.0 })
    }

    /// Waits until a side is free, and returns the barrier on which its loads arrive.
    pub fn acquire(self, side: Side) -> Barrier {
        self.0.wait_until_empty(side);
        // A lane that lagged could otherwise miss a whole phase.
        warp::sync();
        self.loaded(side)
    }

    pub fn loaded(self, side: Side) -> Barrier {
        self.0.barrier(LOADED, side)
    }

    pub fn note_present(self, rows: [u32; 2]) {
        shared::store_words_if(warp::lane() == 0, self.0.notes() + PRESENT, rows);
    }

    pub fn note_format(self, side: Side, is_fp8: bool) {
        shared::store_if(warp::lane() == 0, self.0.notes() + IS_FP8 + 4 * side.0, is_fp8.into());
    }
}

/// One of the two places in which the scorer leaves a block's weights, and what it knows of their rows.
#[derive(Clone, Copy, Default)]
pub struct Weights(u32);

impl Weights {
    /// Moves on to the other place, and returns the one that it leaves.
    pub fn advance(&mut self) -> Self {
        core::mem::replace(self, Self(self.0 ^ 1))
    }

    pub fn tile(self) -> Tile<64, KEYS> {
        Tile::nth(shared::base() + PLAN.weights, self.0)
    }

    /// Notes what the output so far must be multiplied by, for the thread's two rows.
    pub fn write_factors(self, factors: [f32; 2]) {
        shared::store_words_if(is_quad_leader(), self.notes() + 16, factors.map(f32::to_bits));
    }

    pub fn factors(self) -> [f32; 2] {
        shared::load_words(self.notes() + 16).map(f32::from_bits)
    }

    /// Notes their totals, with a tile's last block.
    pub fn write_totals(self, [first, second]: [Totals; 2]) {
        let words = [first.max, first.sum, second.max, second.sum].map(f32::to_bits);
        shared::store_words_if(is_quad_leader(), self.notes(), words);
    }

    pub fn totals(self) -> [Totals; 2] {
        let words: [f32; 4] = shared::load_words(self.notes()).map(f32::from_bits);
        [0, 2].map(|at| Totals { max: words[at], sum: words[at + 1] })
    }

    fn notes(self) -> u32 {
        shared::base() + PLAN.row_notes + self.0 * ROW_NOTE_BYTES + cta::thread() % 128 / 4 * 32
    }
}

/// Whether this thread speaks for the four that share its rows.
pub fn is_quad_leader() -> bool {
    cta::thread().is_multiple_of(4)
}
