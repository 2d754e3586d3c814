//! The ring through which every item passes.
//!
//! A stage has a left and a right side, which are loaded and given back separately. An item goes from its loader to the
//! QK warpgroup, which hands it to each PV warpgroup, which gives its side back. So a PV warpgroup knows that what it
//! is handed has arrived.
//!
//! At 576 channels there is room for only five of the three stages' six halves. So the halves have a ring of their own,
//! in which each takes the place of one from the other side.

use fmha_params::Span;
use fmha_params::attention::sm90::mla::{KEYS, NOTE_BYTES};
use fmha_params::pipeline::layout::Descriptor;

use super::config::{PLAN, QK_DIM, STAGES};
use crate::pipeline::ring::Held;
use crate::pipeline::tile::{Shared, Tile};
use crate::ptx::barrier::Barrier;
use crate::ptx::{shared, warp};

/// One of the two PV warpgroups, or its side of a stage.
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
    for stage in (0..STAGES).map(Stage::first) {
        for side in [Side::LEFT, Side::RIGHT] {
            stage.barrier(LOADED, side).init(load_arrivals);
            stage.barrier(HANDED, side).init(4);
            stage.barrier(EMPTY, side).init(4 * ctas);
            stage.barrier(DEQUANTISED, side).init(4);
        }
    }
}

// Offsets in a stage's notes. The first four are a barrier for each side.
const LOADED: u32 = 0;
const HANDED: u32 = 16;
const EMPTY: u32 = 32;
const DEQUANTISED: u32 = 48;
const PRESENT: u32 = 64;
const CODE_BITS: u32 = 72;
const _: () = assert!(CODE_BITS + 8 <= NOTE_BYTES);

/// A stage, in one of the ring's rounds.
#[derive(Clone, Copy, Default)]
pub struct Stage {
    index: u32,
    parity: u32,
    /// The place of its left half.
    left: u32,
}

/// Whether a stage's halves have the same places in every round.
pub const HAS_FIXED_PLACES: bool = PLAN.halves == 2 * STAGES;
const _: () = assert!(HAS_FIXED_PLACES || PLAN.halves == 2 * STAGES - 1);

/// A place that has gone round the halves' ring at most once.
fn wrapped(place: u32) -> u32 {
    if place >= PLAN.halves { place - PLAN.halves } else { place }
}

impl Stage {
    fn first(index: u32) -> Self {
        Self { index, parity: 0, left: 2 * index }
    }

    /// Moves on to the next item's stage, and returns the one that it leaves.
    pub fn advance(&mut self) -> Self {
        core::mem::replace(self, self.next())
    }

    fn next(self) -> Self {
        let wraps = self.index + 1 == STAGES;
        let index = if wraps { 0 } else { self.index + 1 };
        Self { index, parity: self.parity ^ u32::from(wraps), left: wrapped(self.left + 2) }
    }

    pub fn index(self) -> u32 {
        self.index
    }

    /// The channels of V that a PV warpgroup works on.
    pub fn half(self, side: Side) -> Tile<KEYS, 256> {
        Tile::nth(shared::base(), if HAS_FIXED_PLACES { 2 * self.index + side.0 } else { wrapped(self.left + side.0) })
    }

    /// The channels from 512 on. Items take its two places in turn.
    pub fn rotary(self) -> Tile<KEYS, 64> {
        Tile::nth(shared::base() + PLAN.rotary, (self.index ^ self.parity) & 1)
    }

    /// Where all its channels lie.
    pub fn channels(self) -> Channels {
        Channels { halves: [Side::LEFT, Side::RIGHT].map(|side| self.half(side)), rotary: self.rotary() }
    }

    pub fn wait_until_loaded(self, side: Side) {
        self.barrier(LOADED, side).wait(self.parity);
    }

    /// Says, for a warp of a PV warpgroup, that its rows are 16-bit. Only calls with an FP8 pool do so, and then for
    /// every item.
    pub fn mark_dequantised(self, side: Side) {
        warp::sync();
        self.barrier(DEQUANTISED, side).arrive_if(warp::lane() == 0);
    }

    /// Waits until a side can be multiplied: until it is loaded or, in a call that `dequantises`, dequantised.
    pub fn wait_until_ready(self, side: Side, dequantises: bool) {
        self.barrier(if dequantises { DEQUANTISED } else { LOADED }, side).wait(self.parity);
    }

    /// Says, for this warp of the QK warpgroup, that the item now belongs to the `[left, right]` halves that are true.
    pub fn hand_to(self, [left, right]: [bool; 2]) {
        let is_chosen = warp::is_chosen();
        self.barrier(HANDED, Side::LEFT).arrive_if(left & is_chosen);
        self.barrier(HANDED, Side::RIGHT).arrive_if(right & is_chosen);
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

    /// One bit for each row of a sparse block, which says whether it exists.
    pub fn present(self) -> [u32; 2] {
        shared::load_words(self.notes() + PRESENT)
    }

    /// The width of a side's codes, or 0 if it came in 16 bits.
    pub fn code_bits(self, side: Side) -> u32 {
        warp::uniform(shared::load(self.notes() + CODE_BITS + 4 * side.0))
    }

    fn barrier(self, offset: u32, side: Side) -> Barrier {
        Barrier(self.notes() + offset + 8 * side.0)
    }

    fn notes(self) -> u32 {
        shared::base() + PLAN.notes + self.index * NOTE_BYTES
    }
}

/// An item's 512 or 576 channels.
#[derive(Clone, Copy)]
pub struct Channels {
    halves: [Tile<KEYS, 256>; 2],
    rotary: Tile<KEYS, 64>,
}

impl Channels {
    /// Channels `64 * index` and up.
    pub fn slab(self, index: u32) -> Tile<KEYS, 64> {
        match index {
            _ if HAS_FIXED_PLACES || index < 4 => self.halves[0].slabs(index),
            4..8 => self.halves[1].slabs(index - 4),
            _ => self.rotary,
        }
    }

    /// The operand of a `step` of 16 channels. Between two products there is time for one addition, and not for a new
    /// descriptor.
    pub fn column_step(self, step: u32) -> Descriptor {
        match step / 4 {
            slab if HAS_FIXED_PLACES || slab < 4 => self.halves[0].column_step(step),
            4..8 => self.halves[1].column_step(step - 16),
            _ => self.rotary.column_step(step - 32),
        }
    }

    /// See [`Tile::afresh`].
    pub fn afresh(self) -> Self {
        Self { halves: self.halves.map(Tile::afresh), rotary: self.rotary.afresh() }
    }
}

/// A loader's hold on its stage.
#[derive(Clone, Copy)]
pub struct Filler(Stage);

impl Filler {
    pub fn new(index: u32) -> Self {
        Self(Stage::first(index))
    }

    pub fn stage(self) -> Stage {
        self.0
    }

    pub fn next_round(self) -> Self {
        Self(Stage { parity: self.0.parity ^ 1, left: wrapped(self.0.left + 2 * STAGES - PLAN.halves), ..self.0 })
    }

    /// Waits until a side is free, and returns the barrier on which its loads arrive.
    pub fn acquire(self, side: Side) -> Barrier {
        if HAS_FIXED_PLACES {
            self.0.wait_until_empty(side);
        } else {
            // The half five before this one. By then the QK warpgroup has also done with the item before last's rotary part.
            let stage = if side == Side::LEFT { self.0 } else { self.0.next() };
            stage.wait_until_empty(Side(1 - side.0));
        }
        // A lane that lagged could otherwise miss a whole phase.
        warp::sync();
        self.loaded(side)
    }

    /// Waits until the item before this one has begun to arrive. With more on their way from DRAM, some SMs get far ahead,
    /// and the others finish alone.
    ///
    /// K must be V. Only then is that item held until this one has arrived, so that its barrier cannot run a phase ahead.
    #[cfg(family = "sm90_mla")]
    pub fn wait_for_item_before(self) {
        let before = self.0.next().next();
        Stage { parity: before.parity ^ 1, ..before }.wait_until_loaded(Side::LEFT);
        warp::sync();
    }

    pub fn loaded(self, side: Side) -> Barrier {
        self.0.barrier(LOADED, side)
    }

    pub fn note_present(self, rows: [u32; 2]) {
        shared::store_words_if(warp::lane() == 0, self.0.notes() + PRESENT, rows);
    }

    pub fn note_codes(self, side: Side, bits: u32) {
        shared::store_if(warp::lane() == 0, self.0.notes() + CODE_BITS + 4 * side.0, bits);
    }
}
