//! Remembers, for each byte of shared memory or cell of tensor memory, the accesses that a new one must follow.

use std::ops::Range;

use super::clock::Agent;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Write,
    /// An atomic or volatile access, which others of its kind may overlap.
    Atomic,
    /// The bytes are a live mbarrier.
    Barrier,
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub kind: Use,
    /// The access is over once this agent has reached `time`.
    pub agent: u32,
    pub time: u32,
    /// Who issued it, and where.
    pub warp: u16,
    pub pc: u32,
}

impl Access {
    pub fn agent(&self) -> Agent {
        self.agent as Agent
    }
}

/// Why an earlier access is in the way.
#[derive(Clone, Copy)]
pub(crate) enum Hazard {
    Unordered,
    /// It is over, but the fence so named is missing.
    Unfenced(&'static str),
}

const GRANULE: u32 = 16;

/// For each granule its accesses, each with the mask of the units in which it still counts.
pub(crate) struct Shadow(Vec<Vec<(u16, Access)>>);

impl Shadow {
    pub fn new(units: u32) -> Self {
        Self(vec![vec![]; units.div_ceil(GRANULE) as usize])
    }

    /// Records `new`, unless `judge` objects to an earlier access that conflicts with it.
    pub fn record(
        &mut self,
        range: Range<u32>,
        new: Access,
        judge: impl Fn(&Access) -> Option<Hazard>,
    ) -> Result<(), (Access, Hazard)> {
        let exclusive = matches!(new.kind, Use::Write | Use::Barrier);
        for granule in range.start / GRANULE..range.end.div_ceil(GRANULE) {
            let below = |unit: u32| ((1u32 << unit.saturating_sub(granule * GRANULE).min(GRANULE)) - 1) as u16;
            let units = below(range.end) & !below(range.start);
            let accesses = &mut self.0[granule as usize];
            let mut free = None;
            for (at, (live, old)) in accesses.iter_mut().enumerate() {
                if *live & units != 0 {
                    let alike = old.kind == new.kind && old.agent == new.agent;
                    // The lanes of one instruction may overlap.
                    let conflict = (exclusive || old.kind != new.kind) && !(alike && old.time == new.time);
                    if conflict && let Some(hazard) = judge(old) {
                        return Err((*old, hazard));
                    }
                    if exclusive || alike {
                        *live &= !units;
                    }
                }
                if *live == 0 {
                    free = Some(at);
                }
            }
            match free {
                Some(at) => accesses[at] = (units, new),
                None => accesses.push((units, new)),
            }
        }
        Ok(())
    }

    /// Every access that still counts, with the start of its granule.
    pub fn accesses(&self) -> impl Iterator<Item = (u32, &Access)> {
        (0..).zip(&self.0).flat_map(|(granule, accesses)| {
            accesses.iter().filter(|(live, _)| *live != 0).map(move |(_, access)| (granule * GRANULE, access))
        })
    }
}
