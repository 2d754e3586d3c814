//! The simulated device, as a driver sees it.

use crate::fault::{Result, fault};
use crate::global::Global;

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
}

/// Parsed PTX.
pub struct Module {}

impl Module {
    /// Parses and decodes every entry.
    pub fn parse(_ptx: &str) -> Result<Self> {
        Err(fault!(Unsupported, "the simulator executes no instructions yet"))
    }
}

/// A simulated GPU. Launches run to their end, one after another.
pub struct Gpu {
    arch: Arch,
    seed: u64,
    global: Global,
}

impl Gpu {
    /// A device with no allocations, and seed 0.
    pub fn new(arch: Arch) -> Self {
        Self { arch, seed: 0, global: Global::default() }
    }

    /// The architecture that it models.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// Chooses the order of clusters, warps and asynchronous work in later launches.
    pub fn set_seed(&mut self, seed: u64) {
        self.seed = seed;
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

    /// Runs `entry` to its end, or to the first broken rule. `params` holds the bytes of each parameter.
    pub fn launch(&mut self, _module: &Module, entry: &str, _launch: Launch, _params: &[&[u8]]) -> Result {
        Err(fault!(Launch, "the module has no entry `{entry}`"))
    }
}
