//! A GPU or a simulator, with its loaded kernels, and the least that is needed to use one: buffers and streams.

mod arch;
mod buffer;
mod open;
#[cfg(feature = "sim")]
mod simulator;
mod stream;

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError};

pub use arch::Arch;
pub use buffer::Buffer;
#[cfg(feature = "sim")]
pub use simulator::Simulator;
pub use stream::{AsStream, Graph, Stream};
pub(crate) use stream::{SealedStream, StreamParts};

use crate::driver::{ContextId, Driver, Kernel};
use crate::{Error, Result, bundle};

/// One context of a GPU, or a simulator. Clones are cheap, and share the kernels that have been loaded.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    driver: Box<dyn Driver>,
    arch: Arch,
    kernels: Mutex<HashMap<Arch, HashMap<String, Kernel>>>,
}

impl Device {
    pub(crate) fn new(driver: impl Driver + 'static) -> Result<Self> {
        let properties = driver.properties();
        let (name, (major, minor)) = (&properties.name, properties.compute_capability);
        let arch = Arch::of(major, minor).ok_or_else(|| {
            Error::UnsupportedDevice(format!("{name} has compute capability {major}.{minor}, and 8.0 is needed"))
        })?;
        Ok(Self(Arc::new(Shared { driver: Box::new(driver), arch, kernels: Mutex::default() })))
    }

    /// The name of the GPU, or of the simulator.
    pub fn name(&self) -> &str {
        &self.driver().properties().name
    }

    /// The family of kernels that it runs.
    pub fn arch(&self) -> Arch {
        self.0.arch
    }

    /// Its compute capability, major and minor.
    pub fn compute_capability(&self) -> (u32, u32) {
        self.driver().properties().compute_capability
    }

    /// The number of its streaming multiprocessors.
    pub fn sm_count(&self) -> u32 {
        self.driver().properties().sm_count
    }

    /// What drives it: `cudarc`, `cust`, `raw` (a context of the caller's) or `simulator`.
    pub fn driver_name(&self) -> &'static str {
        self.driver().properties().driver
    }

    /// Whether it is the simulator.
    pub fn is_simulated(&self) -> bool {
        self.driver_name() == "simulator"
    }

    pub(crate) fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    pub(crate) fn context(&self) -> ContextId {
        self.driver().properties().context
    }

    /// Makes the device's context current on this thread, until the answer is dropped.
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        Ok(Entered { pushed: self.driver().enter()?.then(|| self.driver()), thread: PhantomData })
    }

    /// Calls the driver with the device's context current.
    pub(crate) fn with<T>(&self, call: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        let _context = self.enter()?;
        call(self.driver())
    }

    /// Loads a kernel from the bundle of `arch`, unless it is loaded already.
    pub(crate) fn kernel(&self, arch: Arch, name: &str) -> Result<Kernel> {
        let mut kernels = self.0.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        let kernels = kernels.entry(arch).or_default();
        if let Some(kernel) = kernels.get(name) {
            return Ok(kernel.clone());
        }
        let record = bundle::find(arch, name)?;
        let kernel = Kernel { name: record.name, function: self.with(|driver| driver.load(record))? };
        kernels.insert(name.to_owned(), kernel.clone());
        Ok(kernel)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {} SMs, {})", self.name(), self.arch(), self.sm_count(), self.driver_name())
    }
}

/// Restores the thread's context when dropped.
pub(crate) struct Entered<'a> {
    pushed: Option<&'a dyn Driver>,
    thread: PhantomData<*const ()>,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Some(driver) = self.pushed {
            driver.leave();
        }
    }
}
