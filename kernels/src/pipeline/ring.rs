//! A queue of buffers in shared memory, from one role to others.
//!
//! Each stage has two barriers: *full*, on which its contents arrive, and *empty*, on which its readers give it back.

use core::marker::PhantomData;

use super::tile::Shared;
use crate::ptx::barrier::Barrier;
use crate::ptx::warp;

/// The room that one stage's barriers take.
pub const STAGE_BARRIER_BYTES: u32 = 16;

/// Where a ring lies.
#[derive(Clone, Copy)]
pub struct Ring<T> {
    buffers: u32,
    barriers: u32,
    stages: u32,
    contents: PhantomData<T>,
}

impl<T: Shared> Ring<T> {
    /// A ring of `stages` buffers from `buffers` on, with their barriers from `barriers` on.
    pub fn new(buffers: u32, barriers: u32, stages: u32) -> Self {
        Self { buffers, barriers, stages, contents: PhantomData }
    }

    /// Sets up the barriers: a stage is full after `writers` arrivals, and empty after `readers`.
    pub fn init(self, writers: u32, readers: u32) {
        let mut stage = 0;
        while stage < self.stages {
            self.full(stage).init(writers);
            self.empty(stage).init(readers);
            stage += 1;
        }
    }

    /// The same ring, for readers who take its buffers for something else of their size.
    pub fn cast<U: Shared>(self) -> Ring<U> {
        Ring::new(self.buffers, self.barriers, self.stages)
    }

    /// The same buffers, with barriers that lie so many `bytes` further on.
    pub fn with_barriers_after(self, bytes: u32) -> Self {
        Self { barriers: self.barriers + bytes, ..self }
    }

    /// One stage, as a ring of its own.
    pub fn stage(self, stage: u32) -> Self {
        Self::new(self.buffers + stage * T::BYTES, self.full(stage).0, 1)
    }

    /// One stage, for a reader who has learnt from another that it is full.
    pub fn held_at(self, stage: u32) -> Held<T> {
        Held { buffer: T::nth(self.buffers, stage), empty: self.empty(stage) }
    }

    /// The end that fills it.
    pub fn producer(self) -> Producer<T> {
        Producer(Cursor { ring: self, stage: 0, parity: 1 })
    }

    /// An end that reads it. Every reader has its own.
    pub fn consumer(self) -> Consumer<T> {
        Consumer(Cursor { ring: self, stage: 0, parity: 0 })
    }

    fn full(self, stage: u32) -> Barrier {
        Barrier(self.barriers + stage * STAGE_BARRIER_BYTES)
    }

    fn empty(self, stage: u32) -> Barrier {
        Barrier(self.full(stage).0 + 8)
    }
}

struct Cursor<T> {
    ring: Ring<T>,
    stage: u32,
    parity: u32,
}

impl<T: Shared> Cursor<T> {
    /// Moves on, and returns the buffer that it leaves.
    fn advance(&mut self) -> T {
        let buffer = T::nth(self.ring.buffers, self.stage);
        let wraps = self.stage + 1 == self.ring.stages;
        self.stage = if wraps { 0 } else { self.stage + 1 };
        self.parity ^= u32::from(wraps);
        buffer
    }
}

/// The end of a ring that fills it.
pub struct Producer<T>(Cursor<T>);

impl<T: Shared> Producer<T> {
    /// Waits for the next stage to be empty. Returns its buffer, and the barrier that says when it is full.
    pub fn acquire(&mut self) -> (T, Barrier) {
        let Cursor { ring, stage, parity } = self.0;
        ring.empty(stage).wait(parity);
        // A lane that lagged could otherwise miss a whole phase.
        warp::sync();
        (self.0.advance(), ring.full(stage))
    }

    /// Leaves the next stage to another producer, which takes that stage in every round.
    pub fn skip(&mut self) {
        self.0.advance();
    }

    /// Leaves so many stages, at most all, to other producers.
    pub fn skip_over(&mut self, count: u32) {
        let Cursor { ring, stage, parity } = &mut self.0;
        let wraps = *stage + count >= ring.stages;
        *stage = *stage + count - if wraps { ring.stages } else { 0 };
        *parity ^= u32::from(wraps);
    }

    /// Waits until every stage has been given back. A CTA must not exit while another may still do that.
    pub fn drain(mut self) {
        for _ in 0..self.0.ring.stages {
            self.acquire();
        }
    }
}

/// An end of a ring that reads it.
pub struct Consumer<T>(Cursor<T>);

impl<T: Shared> Consumer<T> {
    /// Waits for the next stage to be full.
    pub fn wait(&mut self) -> Held<T> {
        let Cursor { ring, stage, parity } = self.0;
        ring.full(stage).wait(parity);
        Held { buffer: self.0.advance(), empty: ring.empty(stage) }
    }

    /// The next stage, for a reader who learns from another when it is full.
    pub fn take_unawaited(&mut self) -> Held<T> {
        let held = self.0.ring.held_at(self.0.stage);
        self.0.advance();
        held
    }

    /// One thread, having met every stage that will be filled, waits until all have been given back. A CTA must not
    /// exit while tensor cores may still do that.
    pub fn drain(mut self) {
        for _ in 0..self.0.ring.stages {
            self.0.ring.empty(self.0.stage).wait(self.0.parity ^ 1);
            self.0.advance();
        }
    }

    /// The stage that was waited for last, for a reader that still holds it.
    pub fn held_again(&self) -> Held<T> {
        let Cursor { ring, stage, .. } = self.0;
        ring.held_at((stage + ring.stages - 1) % ring.stages)
    }
}

/// A full stage, which stays the reader's until it is released.
#[must_use]
#[derive(Clone, Copy)]
pub struct Held<T> {
    /// Its contents.
    pub buffer: T,
    /// The barrier that gives it back.
    pub empty: Barrier,
}

impl<T> Held<T> {
    /// The barrier on which it arrived.
    pub fn full(&self) -> Barrier {
        Barrier(self.empty.0 - 8)
    }

    /// Gives it back for this warp.
    pub fn release(self) {
        self.release_if(true);
    }

    /// The same if `done`, with no branch.
    pub fn release_if(self, done: bool) {
        self.empty.arrive_if(done & (warp::lane() == 0));
    }

    /// Gives it back for this warp, in each of the cluster's first `ctas` CTAs, whose loads fill it together.
    #[cfg(not(arch = "sm80"))]
    pub fn release_to(self, ctas: u32) {
        let lane = warp::lane();
        let rank = if lane < ctas { lane } else { 0 };
        Barrier(crate::ptx::cluster::address_in(rank, self.empty.0)).arrive_in_cluster_if(lane < ctas);
    }
}
