//! Everything that passes between the roles.

use fmha_params::schedule::Order;
use fmha_params::sm90::CONTROL_BYTES;
use fmha_params::sm100::LANES;

use super::task::{Task, WRITERS};
use super::{CTAS, KeyTile, LOADERS, PANELS, QueryTile, SHARED, TILING, ValueTile};
use crate::ptx::barrier::{self, Barrier};
use crate::ptx::{cluster, shared, tcgen05, warp};
use crate::ring::{Consumer, Held, Ring, STAGE_BARRIER_BYTES};
use crate::schedule::SharedWork;
use crate::source::pace::Pace;
use crate::tile::Shared;

/// The tile that is being stored, the one that is being computed, and two that the loads may have reached.
const WORK_STAGES: u32 = 4;

/// The rings and the signals.
#[derive(Clone, Copy)]
pub struct Links {
    pub works: Ring<SharedWork>,
    /// Stage `p` is panel `p`'s.
    pub queries: Ring<QueryTile>,
    pub keys: Ring<KeyTile>,
    /// When K is V this is `keys` again, and both ends give each stage back.
    pub values: Ring<ValueTile>,
    pub keys_are_values: bool,
    pub pace: Option<Pace>,
    /// A panel's scores are in tensor memory.
    pub scored: Signal,
    /// They have been taken out. As the panels share the place, only panel 0's barrier is used.
    pub scores_read: Signal,
    /// A panel's [`Note`]s are written.
    pub noted: Signal,
    pub note_read: Signal,
    /// A panel's P is written, and its O is ready to be added to.
    pub weighed: Signal,
    /// A panel's `P V` has finished.
    pub accumulated: Signal,
    /// Where the address of tensor memory is left.
    pub allocation: u32,
}

impl Links {
    pub fn new(task: Task) -> Self {
        const FIRST_KEY_STAGE: u32 = WORK_STAGES + PANELS;
        const SIGNALS: u32 = (FIRST_KEY_STAGE + 2 * TILING.stages) * STAGE_BARRIER_BYTES;
        const WORKS: u32 = SIGNALS + 8 * Signal::BYTES;
        const { assert!(WORKS + WORK_STAGES * SharedWork::BYTES <= CONTROL_BYTES) };
        let (base, control) = (shared::base(), shared::base() + SHARED.control);
        let barriers = |stage: u32| control + stage * STAGE_BARRIER_BYTES;
        let signal = |index: u32| Signal::nth(control + SIGNALS, index);

        let keys_are_values = task.keys_are_values();
        let (stages, skipped) = if keys_are_values { (2 * TILING.stages, 0) } else { (TILING.stages, TILING.stages) };
        let values = base + SHARED.keys + skipped * KeyTile::BYTES;
        Self {
            works: Ring::new(control + WORKS, barriers(0), WORK_STAGES),
            queries: Ring::new(base + SHARED.queries, barriers(WORK_STAGES), PANELS),
            keys: Ring::new(base + SHARED.keys, barriers(FIRST_KEY_STAGE), stages),
            values: Ring::new(values, barriers(FIRST_KEY_STAGE + skipped), stages),
            keys_are_values,
            pace: (task.args().schedule.order == Order::Tickets).then_some(Pace::at(signal(7).0)),
            scored: signal(0),
            scores_read: signal(1),
            noted: signal(2),
            note_read: signal(3),
            weighed: signal(4),
            accumulated: signal(5),
            allocation: signal(6).0,
        }
    }

    /// A warp arrives once, and so does a finished product.
    pub fn init(&self) {
        let peers = if is_issuer() { CTAS - 1 } else { 0 };
        let loaders = if self.keys_are_values { WRITERS } else { LOADERS };
        self.works.init(1, loaders + 2 + 4 * (1 + PANELS));
        self.queries.init(1 + peers, 1);
        self.keys.init(WRITERS + peers, 1 + u32::from(self.keys_are_values));
        if !self.keys_are_values {
            self.values.init(WRITERS + peers, 1);
        }
        self.scored.init(1);
        self.scores_read.init(4 * CTAS);
        self.noted.init(4);
        self.note_read.init(4);
        self.weighed.init(8 * CTAS);
        self.accumulated.init(1);
        if let Some(pace) = self.pace {
            pace.init();
        }
        barrier::publish_barriers();
        shared::fence_for_async();
    }
}

/// Whether this CTA issues the products. The first of a pair does so for both.
pub fn is_issuer() -> bool {
    CTAS == 1 || cluster::rank() == 0
}

/// One thread waits for an operand's next stage. In the issuing CTA that includes the other CTA's half, which is
/// reported by the same call there.
pub fn wait_for_operand<T: Shared>(ring: &mut Consumer<T>) -> Held<T> {
    let held = ring.wait();
    if CTAS > 1 {
        held.full().release_to_first_cta_if(!is_issuer());
    }
    tcgen05::fence_after_wait();
    held
}

/// One barrier for each panel.
#[derive(Clone, Copy)]
pub struct Signal(u32);

impl Shared for Signal {
    const BYTES: u32 = 16;

    fn at(address: u32) -> Self {
        Self(address)
    }
}

impl Signal {
    fn of(self, panel: u32) -> Barrier {
        Barrier(self.0 + 8 * panel)
    }

    fn init(self, arrivals: u32) {
        (0..PANELS).for_each(|panel| self.of(panel).init(arrivals));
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
    pub fn send(self, panel: u32) {
        warp::sync();
        self.of(panel).arrive_if(warp::lane() == 0);
    }

    /// Arrives for this warp in the issuing CTA, after its finished loads and stores of tensor memory.
    pub fn send_to_issuer(self, panel: u32) {
        tcgen05::fence_before_signal();
        if CTAS == 1 {
            self.send(panel);
        } else {
            warp::sync();
            self.of(panel).release_to_first_cta_if(warp::lane() == 0);
        }
    }

    /// Arrives, in every CTA, once this thread's products have finished.
    pub fn send_when_done(self, panel: u32) {
        tcgen05::arrive_when_done::<CTAS>(self.of(panel));
    }
}

/// The waiting end of a [`Signal`].
pub struct Listener {
    signal: Signal,
    /// A bit for each panel.
    parities: u32,
}

impl Listener {
    /// One thread waits for the panel's next phase.
    pub fn wait_alone(&mut self, panel: u32) {
        self.wait_for_phase(panel);
        tcgen05::fence_after_wait();
    }

    /// A whole warp does so.
    pub fn wait(&mut self, panel: u32) {
        self.wait_for_phase(panel);
        warp::sync();
        tcgen05::fence_after_wait();
    }

    fn wait_for_phase(&mut self, panel: u32) {
        self.signal.of(panel).wait(self.parities >> panel & 1);
        self.parities ^= 1 << panel;
    }
}

/// What the softmax tells the correction about one lane: the factor after a block, the totals after a tile.
#[derive(Clone, Copy)]
pub struct Note(u32);

impl Note {
    pub fn of(panel: u32, lane: u32) -> Self {
        Self(shared::base() + SHARED.notes + 4 * (2 * LANES * panel + lane))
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
