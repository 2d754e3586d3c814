//! The wording of reports.

use super::shadow::{Access, Hazard, Use};
use super::warp::{Stall, Wait};
use super::{Cluster, SHARED_START, Shared, Warp};
use crate::fault::{Fault, FaultKind, fault};

impl Cluster<'_> {
    fn name(&self, warp: usize) -> String {
        let Warp { cta, index, .. } = self.warps[warp];
        format!("warp {index} of CTA {:?}", self.ctas[cta].id)
    }

    /// Adds who broke the rule, and where.
    pub(super) fn locate(&self, fault: Fault, warp: usize, pc: u32) -> Fault {
        let (program, seed) = (self.grid.program, self.grid.seed);
        fault.with(format_args!("in {} at {}\n  of {}, seed {seed}", self.name(warp), program.quote(pc), program.name))
    }

    pub(super) fn origin(&self, access: &Access) -> String {
        format!("{} at {}", self.name(access.warp.into()), self.grid.program.quote(access.pc))
    }

    /// Offsets count from the start of the kernel's own shared memory.
    pub(super) fn describe(&self, at: Shared) -> String {
        let offset = i64::from(at.offset) - i64::from(SHARED_START);
        let owner = if self.ctas.len() > 1 { format!(" of CTA {:?}", self.ctas[at.cta].id) } else { String::new() };
        format!("shared offset {offset}{owner}")
    }

    pub(super) fn describe_mbarrier(&self, index: usize) -> String {
        let super::Mbarrier { at, phase, pending, count, bytes, .. } = self.mbarriers[index];
        let place = self.describe(at);
        format!("the mbarrier at {place} (in phase {phase}, lacking {pending} of {count} arrivals and {bytes} bytes)")
    }

    /// The report of an access to `place` that an earlier one is in the way of.
    pub fn hazard(&self, place: &str, kind: Use, old: &Access, hazard: Hazard) -> Fault {
        let verb = if kind == Use::Read { "read" } else { "written" };
        let earlier = if old.kind == Use::Read { "read" } else { "write" };
        let origin = self.origin(old);
        match (old.kind, hazard) {
            (Use::Barrier, _) => fault!(Barrier, "{place} is {verb}, but holds an mbarrier\n  made by {origin}"),
            (_, Hazard::Unordered) => {
                fault!(Race, "{place} is {verb} without having awaited an earlier {earlier}\n  by {origin}")
            }
            (_, Hazard::Unfenced(fence)) => {
                fault!(MissingFence, "{place} is {verb} with no `{fence}` since a {earlier}\n  by {origin}")
            }
        }
    }

    fn describe_wait(&self, warp: &Warp) -> String {
        let (cta, quote) = (&self.ctas[warp.cta], |pc| self.grid.program.quote(pc));
        if let Some((wait, pc)) = warp.wait {
            let what = match wait {
                Wait::Barrier(id, _) => format!("barrier {id}, which has {}", cta.named_barriers[id]),
                Wait::ClusterBarrier => "the cluster barrier".to_owned(),
                Wait::Warpgroup => "the rest of the warpgroup".to_owned(),
                Wait::Registers(limit) => format!("{limit} registers, having {}", warp.register_limit),
                Wait::Peer => "the peer CTA".to_owned(),
            };
            return format!("\n    waiting for {what}\n    at {}", quote(pc));
        }
        let spinning = warp.paths.iter().any(|path| matches!(path.stall, Stall::Polling(_)));
        let polls = warp.polls.iter().filter(|_| spinning).map(|poll| {
            let barrier = self.describe_mbarrier(poll.barrier);
            format!("\n    waiting for parity {} of {barrier}\n    at {}", poll.parity, quote(poll.pc))
        });
        let others = warp.paths.iter().filter(|path| !matches!(path.stall, Stall::Polling(_)));
        polls.chain(others.map(|path| format!("\n    lanes {:#010x} at {}", path.mask, quote(path.pc)))).collect()
    }

    /// Says who waits for what.
    pub(super) fn deadlock(&self, symptom: &str) -> Fault {
        let mut report = format!("{symptom} in {}, seed {}", self.grid.program.name, self.grid.seed);
        let state = |warp: &Warp| if warp.alive == 0 { " exited".to_owned() } else { self.describe_wait(warp) };
        let states: Vec<_> = self.warps.iter().map(|warp| (warp.index, (warp.cta, state(warp)))).collect();
        for alike in states.chunk_by(|a, b| a.1 == b.1) {
            let (indices, (cta, state)) = (alike.iter().map(|warp| warp.0).collect::<Vec<_>>(), &alike[0].1);
            report += &format!("\n  warps {indices:?} of CTA {:?}:{state}", self.ctas[*cta].id);
        }
        let starved = self.warps.iter().any(|warp| matches!(warp.wait, Some((Wait::Registers(_), _))));
        Fault::new(if starved { FaultKind::Registers } else { FaultKind::Deadlock }, report)
    }
}
