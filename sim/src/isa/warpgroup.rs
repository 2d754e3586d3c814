//! Instructions of a whole warpgroup: `wgmma` and `setmaxnreg`.
//!
//! The four warps meet at the instruction, and the last to come executes it for all.

use std::ops::Range;

use super::copy::group;
use super::descriptor::{Operand, rows};
use super::matrix::{a_fragment, e4m3_fragment, input_format, multiply};
use super::product::{K, accumulate, accumulate_in_14_bits};
use super::types::Format;
use super::{Action, effect, unknown};
use crate::count::Unit;
use crate::fault::{Result, ensure, fault};
use crate::machine::{Access, Clock, Cluster, Loan, Reg, Stream, Use, Wait};
use crate::ptx::{Decoder, Instruction, Predicate};

struct Wgmma {
    format: Format,
    accumulator: Vec<Reg>,
    /// One descriptor, or four registers.
    a: Vec<Reg>,
    b: Reg,
    adds: Predicate,
    negated: bool,
    transposed: [bool; 2],
}

impl Cluster<'_> {
    /// Blocks the warp until its warpgroup is at this instruction. To the last warp it returns all four.
    fn meet_warpgroup(&mut self) -> Result<Option<Range<usize>>> {
        let (first, rank, pc) = (self.current - self.warp().index % 4, self.rank(), self.pc);
        let whole = self.warps.get(first + 3).is_some_and(|last| last.cta == rank);
        ensure!(whole, Diverged, "the warp is not part of a whole warpgroup");
        self.block(Wait::Warpgroup);
        let warps = &mut self.warps[first..first + 4];
        for (wait, other) in warps.iter().filter_map(|warp| warp.wait) {
            let agrees = wait != Wait::Warpgroup || other == pc;
            ensure!(agrees, Diverged, "another warp of the warpgroup is at {}", self.grid.program.quote(other));
        }
        if warps.iter().any(|warp| warp.wait != Some((Wait::Warpgroup, pc))) {
            return Ok(None);
        }
        warps.iter_mut().for_each(|warp| warp.wait = None);
        Ok(Some(first..first + 4))
    }

    /// An operand that all 128 threads must agree on.
    fn agreed(&self, warps: Range<usize>, reg: Reg) -> Result<u64> {
        let value = self.uniform(reg)?;
        let (mine, halves) = (&self.warps[self.current].regs, 0..1 + usize::from(reg.wide));
        let same =
            |warp: usize| halves.clone().all(|at| self.warps[warp].regs.row(reg.half(at)) == mine.row(reg.half(at)));
        ensure!(warps.into_iter().all(same), Diverged, "the warps of the warpgroup disagree on an operand");
        Ok(value)
    }

    /// The time up to which the running warp has awaited its warpgroup's `wgmma`s.
    fn wgmmas_done(&self) -> u32 {
        let warp = &self.warps[self.current];
        warp.clock.get(Stream::Mma.of(warp.id - warp.index % 4)).done
    }

    fn in_use(&self, loan: &Loan) -> crate::Fault {
        let (role, origin) = (if loan.columns == 0 { "A" } else { "accumulator" }, self.grid.program.quote(loan.pc));
        fault!(Race, "a register is used without having awaited the wgmma whose {role} it is\n  at {origin}")
    }

    /// Refuses the use of registers that a `wgmma` in flight has, and notes which were written since the last fence.
    pub(crate) fn check_loans(&mut self, instruction: &Instruction) -> Result {
        let done = self.wgmmas_done();
        let warp = &mut self.warps[self.current];
        match (&instruction.action, instruction.reads.last(), &instruction.writes[..]) {
            (Action::Wgmma(_), ..) => {}
            // A copy of an accumulator is that accumulator under another name.
            (Action::Move(_), Some(from), [to]) => {
                let loan = warp.loans[from.row as usize];
                warp.loans[to.row as usize] = Loan { until: if loan.columns == 0 { 0 } else { loan.until }, ..loan };
            }
            _ => {
                let loan = |reg: &Reg| warp.loans[reg.row as usize];
                let read = instruction.reads.iter().map(loan).filter(|loan| loan.columns != 0);
                if let Some(loan) = read.chain(instruction.writes.iter().map(loan)).find(|loan| loan.until > done) {
                    return Err(self.in_use(&loan));
                }
                for reg in &instruction.writes {
                    warp.loans[reg.row as usize] = Loan { written: warp.wgmma_fences, ..Loan::default() };
                }
            }
        }
        Ok(())
    }
}

impl Wgmma {
    fn decode(d: &mut Decoder) -> Result<Self> {
        let is_e4m3 = d.has("e4m3");
        let depth = if is_e4m3 { "k32" } else { "k16" };
        let shape = |name: &str| name.strip_prefix("m64n")?.strip_suffix(depth)?.parse::<usize>().ok();
        let n = d.modifier(shape).ok_or_else(unknown)?;
        let format = if is_e4m3 { d.require(&["f32", "e4m3"]).map(|()| Format::E4m3)? } else { input_format(d)? };
        let (accumulator, a, b, adds) = (d.destinations()?, d.sources()?, d.source()?, d.predicate()?);
        let legal = (8..=256).contains(&n) && n.is_multiple_of(8) && accumulator.len() == n / 2;
        ensure!(legal && matches!(a.len(), 1 | 4), Descriptor, "N = {n} is illegal, or does not suit the registers");
        let negated = d.immediate()? * d.immediate()? < 0;
        // Operands of 8 bits are always K-major.
        let transposed = [!is_e4m3 && a.len() == 1 && d.immediate()? != 0, !is_e4m3 && d.immediate()? != 0];
        Ok(Self { format, accumulator, a, b, adds, negated, transposed })
    }

    /// Lends the running warp's registers to the instruction.
    fn borrow(&self, cluster: &mut Cluster) -> Result {
        let (done, pc, until) = (cluster.wgmmas_done(), cluster.pc, cluster.warp().issue(Stream::Mma));
        let columns = 2 * self.accumulator.len() as u32;
        let a = self.a.iter().filter(|_| self.a.len() == 4).map(|reg| (reg, 0));
        for (reg, columns) in a.chain(self.accumulator.iter().map(|reg| (reg, columns))) {
            let loan = cluster.warp().loans[reg.row as usize];
            if loan.until > done && loan.columns != columns {
                return Err(cluster.in_use(&loan));
            }
            let fenced = loan.written != cluster.warp().wgmma_fences || !cluster.grid.check_fences;
            ensure!(fenced, MissingFence, "there is no `wgmma.fence` since a register of A or D was written");
            cluster.warp().loans[reg.row as usize] = Loan { until, columns, pc, ..loan };
        }
        Ok(())
    }

    fn run(&self, cluster: &mut Cluster) -> Result {
        if cluster.tally.is_none() {
            self.borrow(cluster)?;
        }
        let Some(warps) = cluster.meet_warpgroup()? else { return Ok(()) };
        let (agent, cta) = (Stream::Mma.of(warps.start), cluster.rank());
        let access = Access { agent: agent as u32, ..cluster.access(Use::Read, Stream::Mma) };
        let operand = |cluster: &Cluster, reg, transposed| {
            Operand::wgmma(cluster.agreed(warps.clone(), reg)?, transposed, self.format)
        };
        let (b, blocks) = (operand(cluster, self.b, self.transposed[1])?, 0..self.accumulator.len() / 4);
        // 8-bit operands take as long and as many bytes as 16-bit ones, for twice the depth.
        let steps = 0..16 / self.format.width() as usize;
        let b = steps.map(|step| b.after(step).read(cluster, cta, blocks.clone(), access, warps.clone()));
        let b = b.collect::<Result<Vec<_>>>()?;
        let a = (self.a.len() == 1).then(|| operand(cluster, self.a[0], self.transposed[0])).transpose()?;
        let adds = (cluster.agreed(warps.clone(), self.adds.reg)? & 1 == 1) != self.adds.negated;
        let n = 2 * self.accumulator.len();
        cluster.charge(cta, Unit::TensorCores, 2 * 64 * n * K, format_args!(""));
        cluster.charge(cta, Unit::SharedMemory, 2 * n * K, format_args!(", B"));
        if a.is_some() {
            cluster.charge(cta, Unit::SharedMemory, 2 * 64 * K, format_args!(", A"));
        }
        let mut met = Clock::default();
        for (quarter, warp) in warps.clone().enumerate() {
            let mut left = Vec::new();
            for step in 0..b.len() {
                let (own, regs) = (2 * quarter..2 * quarter + 2, &cluster.warps[warp].regs);
                let mut a = match a {
                    Some(a) => rows(&a.after(step).read(cluster, cta, own, access, warp..warp + 1)?),
                    None if self.format == Format::E4m3 => e4m3_fragment(regs, &self.a[2 * step..][..2]).to_vec(),
                    None => a_fragment(regs, &self.a, self.format).to_vec(),
                };
                if self.negated {
                    a.as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
                }
                left.push(a);
            }
            let addend = if adds { &self.accumulator[..] } else { &[] };
            multiply::<256>(&mut cluster.warps[warp].regs, &self.accumulator, addend, |row, sums| match self.format {
                Format::E4m3 => accumulate_in_14_bits(sums, [&left[0][row], &left[1][row]], [&b[0], &b[1]]),
                _ => accumulate(sums, &left[0][row], &b[0]),
            });
            cluster.warps[warp].release(&mut met);
        }
        met.advance(agent, access.time);
        cluster.warps[warps].iter_mut().for_each(|warp| warp.met.clone_from(&met));
        Ok(())
    }
}

pub(super) fn wgmma(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    if let Some(action) = group(d, Stream::Mma) {
        return action;
    }
    if d.one_of(&["fence", "mma_async"])? == "fence" {
        return effect(|cluster| {
            cluster.warp().wgmma_fences += 1;
            Ok(())
        });
    }
    let wgmma = Wgmma::decode(d)?;
    Ok(Action::Wgmma(Box::new(move |cluster| wgmma.run(cluster))))
}

pub(super) fn setmaxnreg(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    d.require(&["u32"])?;
    let (raises, limit) = (d.one_of(&["inc", "dec"])? == "inc", d.immediate()? as u32);
    ensure!(
        (24..=256).contains(&limit) && limit.is_multiple_of(8),
        Registers,
        "a thread cannot have {limit} registers"
    );
    effect(move |cluster| {
        ensure!(cluster.grid.register_limit.is_some(), Registers, "the entry declares no register or thread limit");
        let had = cluster.warp().register_limit;
        ensure!(if raises { limit >= had } else { limit <= had }, Registers, "the warp has {had} registers");
        let alone = cluster.current..cluster.current + 1;
        let Some(warps) = (if cluster.grid.relaxed { Some(alone) } else { cluster.meet_warpgroup()? }) else {
            return Ok(());
        };
        let (rank, pc) = (cluster.rank(), cluster.pc);
        cluster.warps[warps].iter_mut().for_each(|warp| warp.wait = Some((Wait::Registers(limit), pc)));
        // Those that give registers up go first, and may make room for others that have been waiting.
        let spare = &mut cluster.ctas[rank].spare_registers;
        for _ in 0..2 {
            for warp in cluster.warps.iter_mut().filter(|warp| warp.cta == rank) {
                if let Some((Wait::Registers(wanted), _)) = warp.wait
                    && let Some(left) = (*spare + warp.register_limit).checked_sub(wanted)
                {
                    (*spare, warp.register_limit, warp.wait) = (left, wanted, None);
                }
            }
        }
        Ok(())
    })
}
