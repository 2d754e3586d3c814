//! The simulated device, as a driver sees it.

use std::collections::{BTreeSet, HashSet};

use crate::count::{Costs, Count, Sample, Tally, too_long};
use crate::fault::{Result, ensure, fault};
use crate::form::Form;
use crate::global::Global;
use crate::host;
use crate::machine::{Cluster, Grid, Random, SHARED_START};
use crate::ptx::{Module, Program};

const REGISTERS_PER_SM: u32 = 1 << 16;

/// The architecture that a [`Gpu`] models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arch {
    /// Ampere and Ada, with the 99 KiB of shared memory that all of them have.
    Sm80,
    /// Hopper.
    Sm90,
    /// Data-centre Blackwell.
    Sm100,
}

impl Arch {
    /// The most shared memory that one CTA can have.
    pub fn max_shared_bytes(self) -> u32 {
        if self == Arch::Sm80 { 99 << 10 } else { 227 << 10 }
    }

    fn runs(self, target: &str) -> bool {
        matches!((target, self), ("sm_80", _) | ("sm_90a", Arch::Sm90) | ("sm_100a" | "sm_100f", Arch::Sm100))
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// CTAs in the grid.
    pub grid: [u32; 3],
    /// Threads in a CTA.
    pub block: [u32; 3],
    /// CTAs in a cluster. `[1, 1, 1]` leaves it to the entry's `.reqnctapercluster`, if it has one.
    pub cluster: [u32; 3],
    /// Dynamic shared memory of each CTA.
    pub shared_bytes: u32,
    /// The launch may overlap the one before it, so global memory must be left alone until `griddepcontrol.wait`.
    pub programmatic: bool,
}

/// A simulated GPU. Launches run to their end, one after another.
pub struct Gpu {
    arch: Arch,
    seed: u64,
    check_fences: bool,
    relaxed: bool,
    forms: Option<BTreeSet<Form>>,
    global: Global,
}

impl Gpu {
    /// A device with no allocations, and seed 0.
    pub fn new(arch: Arch) -> Self {
        Self { arch, seed: 0, check_fences: true, relaxed: false, forms: None, global: Global::default() }
    }

    /// The architecture that it models.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// Chooses the order of clusters, warps and asynchronous work in later launches.
    pub fn set_seed(&mut self, seed: u64) {
        self.seed = seed;
    }

    /// Stops reporting missing fences, for the code of compilers that rely on more than the ISA promises.
    pub fn allow_missing_fences(&mut self) {
        self.check_fences = false;
    }

    /// Allows what FlashAttention-4 does beyond the ISA's promises. docs/simulator.md lists it.
    #[doc(hidden)]
    pub fn relax_rules(&mut self) {
        self.relaxed = true;
    }

    /// The forms of Blackwell's own instructions that launches have run since the first call of this.
    #[doc(hidden)]
    pub fn forms(&mut self) -> &BTreeSet<Form> {
        self.forms.get_or_insert_default()
    }

    /// Allocates poisoned memory, aligned to 256 bytes. Only the parts that are written take host memory.
    pub fn alloc(&mut self, bytes: usize) -> Result<u64> {
        self.global.alloc(bytes)
    }

    /// Frees what [`Gpu::alloc`] returned.
    pub fn free(&mut self, address: u64) -> Result {
        self.global.free(address)
    }

    /// Copies to the device.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result {
        self.global.write(address, bytes)
    }

    /// Copies from the device.
    pub fn read(&self, address: u64, into: &mut [u8]) -> Result {
        self.global.read(address, into)
    }

    /// Sets `len` bytes to `byte`.
    pub fn fill(&mut self, address: u64, byte: u8, len: usize) -> Result {
        self.global.fill(address, byte, len)
    }

    /// Checks a launch as the driver does when it is captured, and runs nothing.
    pub fn check_launch(&self, module: &Module, entry: &str, launch: Launch, params: &[&[u8]]) -> Result {
        self.grid(module, entry, launch, params).map(drop)
    }

    /// Runs `entry` to its end, or to the first broken rule. `params` holds the bytes of each parameter.
    pub fn launch(&mut self, module: &Module, entry: &str, launch: Launch, params: &[&[u8]]) -> Result {
        let grid = self.grid(module, entry, launch, params)?;
        let (mut order, mut random) = (grid.launch.last_to_first()?, Random(self.seed));
        while !order.is_empty() {
            let next = order.swap_remove(random.below(order.len() as u64) as usize);
            host::require_headroom()?;
            let mut cluster = Cluster::new(&grid, &mut self.global, &mut order, next);
            cluster.executed = self.forms.as_ref().map(|_| HashSet::new());
            cluster.run(&mut random)?;
            if let Some((forms, executed)) = self.forms.as_mut().zip(cluster.executed) {
                let form = |(pc, descriptor)| grid.program.instructions[pc as usize].form(descriptor);
                forms.extend(executed.into_iter().filter_map(form));
            }
        }
        Ok(())
    }

    /// Runs enough of a launch to know work that some SM must do, on a GPU of `sms`. Hazards are not looked for.
    pub fn count(
        &mut self,
        module: &Module,
        entry: &str,
        launch: Launch,
        params: &[&[u8]],
        sms: u32,
        sample: Sample,
    ) -> Result<Count> {
        ensure!(sms > 0, Launch, "a GPU needs an SM");
        let grid = self.grid(module, entry, launch, params)?;
        let (mut order, costs) = (grid.launch.last_to_first()?, Costs::new(grid.program, self.arch));
        let (mut count, mut random) = (Count::new(volume(launch.grid)), Random(self.seed));
        if sample == Sample::First && count.needs_all(sms) {
            return Err(too_long());
        }
        while let Some(next) = order.pop() {
            host::require_headroom()?;
            let mut cluster = Cluster::new(&grid, &mut self.global, &mut order, next);
            cluster.tally = Some(Tally::new(grid.program, &costs, cluster.ctas.len(), cluster.warps.len(), sample));
            cluster.run(&mut random)?;
            cluster.tally.into_iter().for_each(|tally| count.add(tally, sms));
            if sample != Sample::All && !count.needs_all(sms) {
                break;
            }
        }
        Ok(count.finish())
    }

    fn grid<'a>(&self, module: &'a Module, entry: &str, launch: Launch, params: &[&[u8]]) -> Result<Grid<'a>> {
        let (arch, target) = (self.arch, module.target.as_str());
        ensure!(arch.runs(target), Launch, "{arch:?} does not run code for `{target}`");
        let program = module.entries.get(entry).ok_or_else(|| fault!(Launch, "the module has no entry `{entry}`"))?;
        Ok(Grid {
            program,
            launch: launch.checked(arch, program).map_err(|fault| fault.with(format_args!("launching {entry}")))?,
            params: pack(program, params)?,
            register_limit: register_limit(program),
            seed: self.seed,
            check_fences: self.check_fences,
            relaxed: self.relaxed,
            strict_phases: arch == Arch::Sm100,
        })
    }
}

fn volume(extents: [u32; 3]) -> u64 {
    extents.into_iter().fold(1, |volume, extent| volume.saturating_mul(extent.into()))
}

impl Launch {
    /// The numbers of its clusters.
    fn last_to_first(&self) -> Result<Vec<u64>> {
        let mut order = host::reserved(volume(self.clusters()) as usize)?;
        order.extend((0..volume(self.clusters())).rev());
        Ok(order)
    }

    pub(crate) fn clusters(&self) -> [u32; 3] {
        std::array::from_fn(|axis| self.grid[axis] / self.cluster[axis])
    }

    /// The launch with its cluster settled, if the driver would accept it.
    fn checked(mut self, arch: Arch, program: &Program) -> Result<Self> {
        if let Some(required) = program.directive("reqnctapercluster") {
            ensure!([required, [1; 3]].contains(&self.cluster), Launch, "the entry needs clusters of {required:?}");
            self.cluster = required;
        }
        let Self { grid, block, cluster, shared_bytes, programmatic } = self;
        ensure!(!programmatic || arch != Arch::Sm80, Launch, "a programmatic launch needs sm_90 or later");
        let grid_fits = volume(grid) > 0 && grid[0] < 1 << 31 && grid[1].max(grid[2]) < 1 << 16;
        ensure!(grid_fits, Launch, "a grid of {grid:?} is empty or too large");
        let most = program.directive("maxntid").map_or(1024, volume).min(1024);
        ensure!((1..=most).contains(&volume(block)), Launch, "a block of {block:?} does not have 1 to {most} threads");
        let required = program.directive("reqntid").unwrap_or(block);
        ensure!(block == required, Launch, "the entry needs blocks of {required:?}, not {block:?}");
        let most = if arch == Arch::Sm80 { 1 } else { 8 };
        ensure!((1..=most).contains(&volume(cluster)), Launch, "a cluster of {cluster:?} is not 1 to {most} CTAs");
        let divides = (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
        ensure!(divides, Launch, "clusters of {cluster:?} do not divide a grid of {grid:?}");
        let (shared, most) =
            (shared_bytes.saturating_add(program.dynamic_shared - SHARED_START), arch.max_shared_bytes());
        ensure!(shared <= most, Launch, "{shared} bytes of shared memory exceed the {most} of {arch:?}");
        let registers = u64::from(register_limit(program).unwrap_or(0)) * volume(block);
        ensure!(registers <= REGISTERS_PER_SM.into(), Registers, "a CTA cannot have {registers} registers");
        Ok(self)
    }
}

/// The registers that ptxas gives each thread of an entry that uses `setmaxnreg`: all that its bounds allow.
fn register_limit(program: &Program) -> Option<u32> {
    program.directive("maxnreg").map(|[limit, ..]| limit).or_else(|| {
        let threads = volume(program.directive("maxntid").or(program.directive("reqntid"))?).next_multiple_of(128);
        let ctas = program.directive("minnctapersm").map_or(1, volume);
        Some(u64::from(REGISTERS_PER_SM).checked_div(threads * ctas)?.min(255) as u32 / 8 * 8)
    })
}

/// Lays the parameters out as the entry declares them.
fn pack(program: &Program, params: &[&[u8]]) -> Result<Vec<u8>> {
    let declared: Vec<_> = program.params.iter().map(|param| param.len as usize).collect();
    let given: Vec<_> = params.iter().map(|bytes| bytes.len()).collect();
    ensure!(declared == given, Launch, "{} takes parameters of {declared:?} bytes, not {given:?}", program.name);
    let mut packed = vec![];
    for (param, bytes) in program.params.iter().zip(params) {
        packed.resize(param.offset as usize, 0);
        packed.extend_from_slice(bytes);
    }
    Ok(packed)
}
