//! mbarriers, and the signals that asynchronous work sends them.

use super::clock::{Agent, Clock, Stream};
use super::shadow::{Access, Use};
use super::shared::{Proxy, Shared};
use super::{Cluster, Random};
use crate::fault::{Result, ensure, fault};

const LIMIT: i64 = 1 << 20;

pub(crate) struct Mbarrier {
    pub at: Shared,
    init: Access,
    /// Arrivals in each phase, and those that the current phase still lacks.
    pub count: u32,
    pub pending: u32,
    /// Bytes expected less bytes delivered.
    pub bytes: i64,
    /// How many phases have ended.
    pub phase: u32,
    /// Whether a wait has seen the last of those end.
    pub is_awaited: bool,
    /// What has been released into it so far, and what had been when its last phase ended.
    pub gathering: Clock,
    pub ended: Clock,
}

/// What asynchronous work tells an mbarrier when it is over.
pub(crate) enum Signal {
    /// These bytes have been written.
    Bytes(u32),
    /// One arrival, which releases this clock. A warp's arrivals keep their order.
    Arrival(Clock),
}

pub(super) struct InFlight {
    signal: Signal,
    barrier: usize,
    /// The barrier's phase, the warp and the instruction at the time of issue.
    phase: u32,
    warp: usize,
    pc: u32,
}

impl Cluster<'_> {
    fn mbarrier_agent(&self, index: usize) -> Agent {
        self.earlier_launch() + 1 + index
    }

    pub fn init_mbarrier(&mut self, at: Shared, count: u32) -> Result {
        ensure!((1..LIMIT).contains(&count.into()), Barrier, "an mbarrier cannot count {count} arrivals");
        if self.ctas[at.cta].mbarriers.contains_key(&at.offset) {
            self.invalidate_mbarrier(at)?;
        }
        let init = self.access(Use::Barrier, Stream::Generic);
        self.touch(at, 8, init, Proxy::Generic)?;
        self.ctas[at.cta].mbarriers.insert(at.offset, self.mbarriers.len());
        let (gathering, ended) = Default::default();
        let (pending, is_awaited) = (count, true);
        self.mbarriers.push(Mbarrier { at, init, count, pending, bytes: 0, phase: 0, is_awaited, gathering, ended });
        Ok(())
    }

    pub fn invalidate_mbarrier(&mut self, at: Shared) -> Result {
        self.mbarrier(at)?;
        self.ctas[at.cta].mbarriers.remove(&at.offset);
        let access = self.access(Use::Write, Stream::Generic);
        // Nothing is judged, so this cannot fail: it only lifts the mark of a live barrier.
        let _ = self.ctas[at.cta].shadow.record(at.offset..at.offset + 8, access, |_| None);
        Ok(())
    }

    /// The index of the mbarrier at `at`, whose initialisation the running warp must be ordered after.
    pub fn mbarrier(&self, at: Shared) -> Result<usize> {
        self.check_bounds(at, 8)?;
        let index = self.ctas[at.cta].mbarriers.get(&at.offset);
        let index = *index.ok_or_else(|| fault!(Barrier, "no mbarrier is initialised at {}", self.describe(at)))?;
        let init = &self.mbarriers[index].init;
        ensure!(
            self.warps[self.current].clock.get(init.agent()).done >= init.time,
            Barrier,
            "the mbarrier at {} is used with no barrier since its initialisation\n  by {}",
            self.describe(at),
            self.origin(init)
        );
        Ok(index)
    }

    /// Remembers an arrival from another CTA, which the barrier's own CTA must outlive.
    pub fn note_remote_arrival(&mut self, barrier: usize) {
        let owner = self.mbarriers[barrier].at.cta;
        if owner != self.rank() {
            self.warp().issue(Stream::Arrival);
            let access = self.access(Use::Atomic, Stream::Arrival);
            self.warp().clock.advance(access.agent(), access.time);
            self.ctas[owner].remote_arrivals.insert(access.warp, (self.mbarriers[barrier].at.offset, access));
        }
    }

    /// Counts `arrivals`, and adds `bytes` to those expected.
    pub fn update_mbarrier(&mut self, index: usize, arrivals: u32, bytes: i64) -> Result {
        let agent = self.mbarrier_agent(index);
        let barrier = &mut self.mbarriers[index];
        barrier.bytes += bytes;
        if barrier.bytes.abs() >= LIMIT || arrivals > barrier.pending {
            return Err(fault!(Barrier, "too many arrivals or bytes for {}", self.describe_mbarrier(index)));
        }
        let is_checked = !self.grid.relaxed && (self.grid.strict_phases || arrivals == barrier.pending);
        if arrivals > 0 && !barrier.is_awaited && is_checked {
            return Err(fault!(Barrier, "nobody has awaited the phase before of {}", self.describe_mbarrier(index)));
        }
        barrier.pending -= arrivals;
        if barrier.pending == 0 && barrier.bytes == 0 {
            barrier.phase += 1;
            (barrier.pending, barrier.is_awaited) = (barrier.count, false);
            barrier.gathering.advance(agent, barrier.phase);
            barrier.ended.clone_from(&barrier.gathering);
        }
        self.signals += 1;
        Ok(())
    }

    /// An access that is over when the barrier's current phase ends.
    pub fn access_until(&self, kind: Use, barrier: usize) -> Access {
        let (agent, time) = (self.mbarrier_agent(barrier), self.mbarriers[barrier].phase + 1);
        Access { kind, agent: agent as u32, time, warp: self.current as u16, pc: self.pc }
    }

    /// Sends a signal that arrives at some later time.
    pub fn send(&mut self, barrier: usize, signal: Signal) {
        let phase = self.mbarriers[barrier].phase;
        self.in_flight.push(InFlight { signal, barrier, phase, warp: self.current, pc: self.pc });
    }

    /// Delivers one of the signals in flight.
    pub(super) fn deliver(&mut self, random: &mut Random) -> Result {
        let chosen = random.below(self.in_flight.len() as u64) as usize;
        let arrival_of = |sent: &InFlight| matches!(sent.signal, Signal::Arrival(_)).then_some(sent.warp);
        let oldest = arrival_of(&self.in_flight[chosen])
            .and_then(|warp| self.in_flight.iter().position(|sent| arrival_of(sent) == Some(warp)));
        let sent = self.in_flight.remove(oldest.unwrap_or(chosen));
        self.receive(&sent).map_err(|fault| self.locate(fault, sent.warp, sent.pc))
    }

    fn receive(&mut self, sent: &InFlight) -> Result {
        let at = self.mbarriers[sent.barrier].at;
        if at.cta != self.warps[sent.warp].cta {
            self.check_bounds(at, 8)?;
        }
        match &sent.signal {
            Signal::Bytes(bytes) => {
                ensure!(
                    self.mbarriers[sent.barrier].phase == sent.phase,
                    Barrier,
                    "a phase ended without these {bytes} bytes, which were issued during it, of {}",
                    self.describe_mbarrier(sent.barrier)
                );
                self.update_mbarrier(sent.barrier, 0, -i64::from(*bytes))
            }
            Signal::Arrival(clock) => {
                self.mbarriers[sent.barrier].gathering.join(clock);
                self.update_mbarrier(sent.barrier, 1, 0)
            }
        }
    }
}
