//! The state of one running cluster, and what drives it.

mod clock;
mod mbarrier;
mod registers;
mod report;
mod schedule;
mod shadow;
mod shared;
mod special;
mod step;
mod warp;

use std::collections::{BTreeMap, HashSet};

pub(crate) use clock::{Clock, Stream};
pub(crate) use mbarrier::{Mbarrier, Signal};
pub(crate) use registers::{Reg, Registers, Row, each, lanes};
pub(crate) use schedule::Random;
pub(crate) use shadow::{Access, Hazard, Shadow, Use};
pub(crate) use shared::{PARAM_WINDOW, Place, Proxy, SHARED_START, SHARED_WINDOW, Shared, Space};
pub(crate) use special::{Special, special};
pub(crate) use warp::{Loan, Poll, Wait, Warp};

use crate::count::Tally;
use crate::global::{Global, POISON};
use crate::gpu::Launch;
use crate::isa::{BulkStore, ClusterBarrier, NamedBarrier, TensorMemory};
use crate::ptx::{Preset, Program};

/// A checked launch.
pub(crate) struct Grid<'a> {
    pub program: &'a Program,
    pub launch: Launch,
    pub params: Vec<u8>,
    /// The registers that each thread starts with, if the entry's directives settle that.
    pub register_limit: Option<u32>,
    pub seed: u64,
    pub check_fences: bool,
    /// See [`Gpu::relax_rules`](crate::Gpu::relax_rules).
    pub relaxed: bool,
    /// Whether a phase of an mbarrier must be awaited before the next one's first arrival, as the ISA asks, or only before its
    /// last, which an H100 is known to allow.
    pub strict_phases: bool,
}

pub(crate) struct Cta {
    /// Its position in the grid.
    pub id: [u32; 3],
    pub shared: Vec<u8>,
    pub shadow: Shadow,
    /// The live mbarriers by offset, as indices into the cluster's.
    pub mbarriers: BTreeMap<u32, usize>,
    /// The last arrival at one of them by each warp of another CTA, with the barrier's offset.
    remote_arrivals: BTreeMap<u16, (u32, Access)>,
    pub named_barriers: [NamedBarrier; 16],
    pub tensor_memory: TensorMemory,
    /// Registers for each lane that `setmaxnreg.dec` has given up.
    pub spare_registers: u32,
    pub live_warps: u32,
}

pub(crate) struct Cluster<'a> {
    pub grid: &'a Grid<'a>,
    pub global: &'a mut Global,
    /// The clusters that have not started, and whether this one has tried in vain to cancel one.
    pub waiting: &'a mut Vec<u64>,
    pub refused: bool,
    pub ctas: Vec<Cta>,
    pub warps: Vec<Warp>,
    pub mbarriers: Vec<Mbarrier>,
    pub barrier: ClusterBarrier,
    /// Signals of asynchronous work that have yet to reach their mbarriers.
    in_flight: Vec<mbarrier::InFlight>,
    /// Bulk stores that have yet to reach global memory.
    pub bulk_stores: Vec<BulkStore>,
    /// What atomic and volatile writes have released.
    pub flags: Clock,
    /// Counts whatever may end a spin on an mbarrier.
    pub signals: u64,
    /// The running warp, its instruction, and the lanes that execute it.
    pub current: usize,
    pub pc: u32,
    pub mask: u32,
    /// Set by an instruction that finds its path spinning.
    pub spinning: bool,
    /// Present if the run is counted. Hazards are then not looked for, which saves time.
    pub tally: Option<Tally<'a>>,
    /// Present if forms are recorded: the instructions that have run, each with its instruction descriptor.
    pub executed: Option<HashSet<(u32, Option<u32>)>>,
}

/// The `index`th position in a box, x first.
pub(crate) fn unravel(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|value| value as u32)
}

impl<'a> Cluster<'a> {
    /// The `index`th cluster of the grid, before its first instruction.
    pub fn new(grid: &'a Grid<'a>, global: &'a mut Global, waiting: &'a mut Vec<u64>, index: u64) -> Self {
        let position = unravel(index, grid.launch.clusters());
        let Launch { block, cluster, shared_bytes, .. } = grid.launch;
        let threads: u32 = block.iter().product();
        let (warps_per_cta, shared_len) = (threads.div_ceil(32), grid.program.dynamic_shared + shared_bytes);
        let cta = |rank: u32| {
            let mut shared = POISON.to_le_bytes().repeat(shared_len.div_ceil(4) as usize);
            shared.truncate(shared_len as usize);
            Cta {
                id: std::array::from_fn(|axis| position[axis] * cluster[axis] + unravel(rank.into(), cluster)[axis]),
                shared,
                shadow: Shadow::new(shared_len),
                mbarriers: BTreeMap::new(),
                remote_arrivals: BTreeMap::new(),
                named_barriers: Default::default(),
                tensor_memory: TensorMemory::default(),
                spare_registers: 0,
                live_warps: warps_per_cta,
            }
        };
        let ctas: Vec<_> = (0..cluster.iter().product()).map(cta).collect();
        let warp = |id: u32| {
            let alive = u32::MAX >> (32 * (id % warps_per_cta + 1)).saturating_sub(threads);
            let limit = grid.register_limit.unwrap_or(0);
            let mut warp = Warp::new(grid.program, id as usize, warps_per_cta as usize, alive, limit);
            preset(&mut warp, grid, ctas[(id / warps_per_cta) as usize].id);
            warp
        };
        Self {
            grid,
            global,
            waiting,
            refused: false,
            warps: (0..ctas.len() as u32 * warps_per_cta).map(warp).collect(),
            ctas,
            mbarriers: vec![],
            barrier: ClusterBarrier::default(),
            in_flight: vec![],
            bulk_stores: vec![],
            flags: Clock::default(),
            signals: 0,
            current: 0,
            pc: 0,
            mask: 0,
            spinning: false,
            tally: None,
            executed: None,
        }
    }

    /// The running warp.
    pub fn warp(&mut self) -> &mut Warp {
        &mut self.warps[self.current]
    }

    pub fn regs(&mut self) -> &mut Registers {
        &mut self.warp().regs
    }

    /// The rank of the running CTA.
    pub fn rank(&self) -> usize {
        self.warps[self.current].cta
    }

    pub fn cta(&mut self) -> &mut Cta {
        &mut self.ctas[self.warps[self.current].cta]
    }

    /// The low word of a register in one lane of the running warp.
    pub fn word(&self, reg: Reg, lane: usize) -> u32 {
        self.warps[self.current].regs.row(reg)[lane]
    }

    /// An operand that all executing lanes must agree on.
    pub fn uniform(&self, reg: Reg) -> crate::fault::Result<u64> {
        let regs = &self.warps[self.current].regs;
        let first = regs.get(reg, self.mask.trailing_zeros() as usize);
        let doubtful = if regs.is_uniform(reg) { 0 } else { self.mask };
        match lanes(doubtful).map(|lane| regs.get(reg, lane)).find(|value| *value != first) {
            None => Ok(first),
            Some(other) => Err(crate::fault::fault!(Diverged, "lanes disagree on an operand: {first:#x}, {other:#x}")),
        }
    }

    /// Blocks the running warp after this instruction.
    pub fn block(&mut self, wait: Wait) {
        self.warp().wait = Some((wait, self.pc));
    }
}

fn preset(warp: &mut Warp, grid: &Grid, cta: [u32; 3]) {
    let (rank, first_thread) = (warp.cta as u32, 32 * warp.index as u32);
    for &(reg, preset) in &grid.program.presets {
        let values = match preset {
            Preset::Constant(value) => [value; 32],
            Preset::Shared(offset) => [Shared { cta: warp.cta, offset }.address().into(); 32],
            Preset::Special(read, axis) => each(|lane| {
                read(&special::Thread { launch: grid.launch, cta, rank, index: first_thread + lane as u32 }, axis)
                    .into()
            }),
        };
        warp.regs.set_integers(reg, &values, u32::MAX);
    }
}
