//! Warps that work on one thing together. Their number is known only at run time.

use fmha_params::indexer::EXCHANGE_BYTES;

use crate::ptx::cta::NamedBarrier;
use crate::ptx::{shared, warp};

/// The barrier of a team of up to 16 warps.
pub type TeamBarrier = NamedBarrier<512>;

/// One thread's view of its team. All of them must make the same calls.
pub struct Team {
    barrier: TeamBarrier,
    /// The half of the exchange that was used last. Using them in turn saves a second barrier.
    exchange: u32,
    /// How many there are.
    pub warps: u32,
    /// This one's number among them.
    pub warp: u32,
    /// This thread's number in its warp. The assembler would read it anew each time, which is slow beside `wgmma`.
    pub lane: u32,
}

impl Team {
    /// For number `warp` of `warps`. `exchange` is [`EXCHANGE_BYTES`] of shared memory, aligned to their size.
    pub fn new(barrier: TeamBarrier, exchange: u32, warp: u32, warps: u32) -> Self {
        Self { barrier, exchange, warps, warp, lane: warp::lane_afresh() }
    }

    /// This thread's number in the team.
    pub fn thread(&self) -> u32 {
        32 * self.warp + self.lane
    }

    /// How many threads it has.
    pub fn threads(&self) -> u32 {
        32 * self.warps
    }

    /// Waits for the others.
    pub fn sync(&self) {
        self.barrier.sync_among(self.warps);
    }

    /// The largest `value` of any thread. It waits for the others.
    pub fn max(&mut self, value: u32) -> u32 {
        warp::max(self.gather([warp::max(value)])[0])
    }

    /// The sums of each warp's `value` over the warps before this one, and over all. It waits for the others.
    pub fn sums(&mut self, value: u32) -> [u32; 2] {
        if self.warps == 1 {
            warp::sync();
            return [0, value];
        }
        let [values] = self.gather([value]);
        self.add_up(values)
    }

    /// The same sums of `values` that have been [gathered](Self::gather).
    pub fn add_up(&self, values: u32) -> [u32; 2] {
        [warp::sum(if self.lane < self.warp { values } else { 0 }), warp::sum(values)]
    }

    /// The sum of `value` over the lanes of this warp before this one.
    pub fn in_earlier_lanes(&self, value: u32) -> u32 {
        // Shuffles of one round overlap, so three rounds of up to four terms are quicker than five of two.
        let add = |sum: u32, distance: u32, terms: u32| {
            (1..terms).fold(sum, |total, term| total + warp::from_below_or_zero(sum, term * distance))
        };
        add(add(add(value, 1, 4), 4, 4), 16, 2) - value
    }

    /// Lane `i` gets the `values` of warp `i`, or 0 if there is none. They are at most 16 in all. It waits for the others.
    pub fn gather<const N: usize>(&mut self, values: [u32; N]) -> [u32; N] {
        self.exchange ^= EXCHANGE_BYTES / 2;
        let address = |warp: u32, i: usize| self.exchange + 4 * (N as u32 * warp + i as u32);
        (0..N).for_each(|i| shared::store_if(self.lane == 0, address(self.warp, i), values[i]));
        self.sync();
        core::array::from_fn(|i| shared::load_or(self.lane < self.warps, address(self.lane, i), 0))
    }
}
