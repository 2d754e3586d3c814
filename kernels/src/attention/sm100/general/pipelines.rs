//! Everything that passes between the roles.

use fmha_params::attention::Args;
use fmha_params::attention::sm100::{CONTROL_BYTES, LANES};

use super::config::{
    CTAS, KeyTile, NOTE_WORDS, QUERIES_PASS, QueryTile, REPEATS_QUERIES, SHARED, SUBTILES, TILING, ValueTile, rank,
};
use crate::kv::rings::{self, Arrivals, Rings};
use crate::pipeline::ring::{Consumer, Held};
use crate::pipeline::tile::Shared;
use crate::ptx::barrier::Barrier;
use crate::ptx::{shared, tcgen05, warp};

/// The rings and the signals.
#[derive(Clone, Copy)]
pub struct Pipelines {
    /// When K is V, both ends give each stage back. Where Q passes through the stages, only the last reader does.
    pub rings: Rings<QueryTile, KeyTile, ValueTile>,
    /// A sub-tile's scores are in tensor memory.
    pub scored: Signal,
    /// They have been taken out. As the sub-tiles share the place, only sub-tile 0's barrier is used.
    pub scores_read: Signal,
    /// A sub-tile's [`Note`]s are written.
    pub noted: Signal,
    pub note_read: Signal,
    /// A sub-tile's P is written, and its O is ready to be added to.
    pub probs_ready: Signal,
    /// A sub-tile's `P V` has finished.
    pub accumulated: Signal,
    /// The second CTA of a pair has room for another tile in its queue.
    pub work_wanted: Signal,
    /// A tile's Q is in tensor memory, in a kernel that repeats it there.
    pub copied: Signal,
    /// Where the address of tensor memory is left. Three spare words follow it.
    pub allocation: u32,
}

impl Pipelines {
    pub fn new(args: &Args, keys_are_values: bool) -> Self {
        const SIGNALS: u32 = rings::control_bytes(TILING).next_multiple_of(Signal::BYTES);
        const { assert!(SIGNALS + 9 * Signal::BYTES <= CONTROL_BYTES) };
        let signal = |index: u32| Signal::nth(shared::base() + SHARED.control + SIGNALS, index);
        let places = [SHARED.queries, SHARED.keys, SHARED.control];
        let mut rings = Rings::new(args, TILING, places, keys_are_values && !QUERIES_PASS);
        if QUERIES_PASS {
            // There are no stages of V for K to take over.
            (rings.values, rings.keys_are_values) = (rings.keys.cast(), true);
        }
        if !is_issuer() {
            // There is no scheduler here to wait for it, and no barrier may go on from a phase that nobody has awaited.
            rings.throttle = None;
        }
        Self {
            rings,
            scored: signal(0),
            scores_read: signal(1),
            noted: signal(2),
            note_read: signal(3),
            probs_ready: signal(4),
            accumulated: signal(5),
            work_wanted: signal(6),
            copied: signal(7),
            allocation: signal(8).0,
        }
    }

    /// A warp arrives once, and so does a finished product. A stage is filled by so many `writers`, and so many
    /// `loaders` take each tile.
    pub fn init(&self, writers: u32, loaders: u32) {
        self.scored.init(1);
        self.scores_read.init(4 * CTAS);
        self.noted.init(4);
        self.note_read.init(4);
        self.probs_ready.init(8 * CTAS);
        self.accumulated.init(1);
        if CTAS > 1 {
            self.work_wanted.init(1);
        }
        if REPEATS_QUERIES {
            self.copied.init(1);
        }
        let (peers, keys_are_values) = (if is_issuer() { CTAS - 1 } else { 0 }, self.rings.keys_are_values);
        self.rings.init(Arrivals {
            work_readers: loaders + 2 + 4 * (1 + SUBTILES),
            queries: [1 + peers, 1],
            blocks: [writers + peers, 1 + u32::from(keys_are_values && !QUERIES_PASS)],
        });
        shared::fence_for_async();
    }
}

/// Whether this CTA issues the products. The first of a pair does so for both.
pub fn is_issuer() -> bool {
    rank() == 0
}

/// One thread waits for an operand's next stage. In the issuing CTA that includes the other CTA's half, which is
/// reported by the same call there.
pub fn wait_for_operand<T: Shared>(ring: &mut Consumer<T>) -> Held<T> {
    let held = ring.wait();
    if QUERIES_PASS || cfg!(family = "sm100_sparse") {
        // Whoever starts a `cp.async` is gone when it lands, and cannot fence it.
        shared::fence_for_async();
    }
    if !is_issuer() {
        held.full().release_to_first_cta_if(true);
    }
    tcgen05::fence_after_wait();
    held
}

/// One barrier for each sub-tile.
#[derive(Clone, Copy)]
pub struct Signal(u32);

impl Shared for Signal {
    const BYTES: u32 = 16;

    fn at(address: u32) -> Self {
        Self(address)
    }
}

impl Signal {
    fn of(self, subtile: u32) -> Barrier {
        Barrier(self.0 + 8 * subtile)
    }

    fn init(self, arrivals: u32) {
        (0..SUBTILES).for_each(|subtile| self.of(subtile).init(arrivals));
    }

    /// An end that waits for each phase in turn.
    pub fn listener(self) -> Listener {
        Listener { signal: self, parities: 0 }
    }

    /// An end that runs one phase behind, so that its first wait passes at once.
    pub fn follower(self) -> Listener {
        Listener { signal: self, parities: u32::MAX }
    }

    /// Arrives for this warp.
    pub fn send(self, subtile: u32) {
        warp::sync();
        self.of(subtile).arrive_if(warp::lane() == 0);
    }

    /// Arrives for this warp in the issuing CTA, after its finished loads and stores of tensor memory.
    pub fn send_to_issuer(self, subtile: u32) {
        tcgen05::fence_before_signal();
        if CTAS == 1 {
            self.send(subtile);
        } else {
            warp::sync();
            self.of(subtile).release_to_first_cta_if(warp::lane() == 0);
        }
    }

    /// Arrives, in every CTA, once this thread's products have finished.
    pub fn send_when_done(self, subtile: u32) {
        tcgen05::arrive_when_done::<CTAS>(self.of(subtile));
    }
}

/// The waiting end of a [`Signal`].
pub struct Listener {
    signal: Signal,
    /// A bit for each sub-tile.
    parities: u32,
}

impl Listener {
    /// One thread waits for the sub-tile's next phase.
    pub fn wait_alone(&mut self, subtile: u32) {
        self.wait_for_phase(subtile);
        tcgen05::fence_after_wait();
    }

    /// A whole warp does so.
    pub fn wait(&mut self, subtile: u32) {
        self.wait_for_phase(subtile);
        warp::sync();
        tcgen05::fence_after_wait();
    }

    /// One thread waits for that phase, which stays the next.
    pub fn look_ahead(&self, subtile: u32) {
        Self { ..*self }.wait_alone(subtile);
    }

    fn wait_for_phase(&mut self, subtile: u32) {
        self.signal.of(subtile).wait(self.parities >> subtile & 1);
        self.parities ^= 1 << subtile;
    }
}

/// What the softmax tells the correction about one lane: the factor after a block, the statistics after a tile.
/// With FP8 products a last factor follows those.
#[derive(Clone, Copy)]
pub struct Note(u32);

impl Note {
    pub fn of(subtile: u32, lane: u32) -> Self {
        Self(shared::base() + SHARED.notes + 4 * (NOTE_WORDS as u32 * LANES * subtile + lane))
    }

    pub fn write<const N: usize>(self, values: [f32; N]) {
        for i in 0..N {
            shared::store_if(true, self.0 + 4 * LANES * i as u32, values[i].to_bits());
        }
    }

    pub fn read<const N: usize>(self) -> [f32; N] {
        core::array::from_fn(|i| f32::from_bits(shared::load(self.0 + 4 * LANES * i as u32)))
    }
}
