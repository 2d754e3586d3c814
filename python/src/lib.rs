//! `fmha._native`: plans from the shapes of torch tensors, and runs on their memory.
//!
//! The module is private to the package, which promises that a plan runs only on tensors of the shapes, types and
//! device that it was made for.

#![cfg(feature = "extension")]

mod describe;
mod error;
mod run;
mod shapes;

use pyo3::prelude::*;

use error::Result;
use shapes::{Shapes, Spec};

/// A GPU or a simulator.
#[pyclass(frozen, module = "fmha._native")]
struct Device(fmha::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(name: &str) -> Result<Self> {
        Ok(Self(fmha::Device::open(name)?))
    }

    /// Plans the operation `name` for tensors of these types and shapes.
    fn plan(&self, name: &str, tensors: Vec<Spec>, options: &Bound<'_, PyAny>) -> Result<Plan> {
        let shapes = Shapes::new(tensors)?;
        let plan = match name {
            "attention" => describe::attention(&shapes, options.extract()?, options.extract()?)?.plan(&self.0),
            "sparse_attention" => {
                describe::sparse_attention(&shapes, options.extract()?, options.extract()?)?.plan(&self.0)
            }
            "merge" => describe::merge(&shapes, options.extract()?)?.plan(&self.0),
            "append" => describe::append(&shapes, options.extract()?)?.plan(&self.0),
            _ => return Err(error::invalid(format!("there is no operation `{name}`"))),
        }?;
        shapes.check(plan.layouts())?;
        Ok(Plan(plan))
    }
}

/// An operation with its kernels loaded.
#[pyclass(frozen, module = "fmha._native")]
struct Plan(fmha::Plan);

#[pymethods]
impl Plan {
    #[getter]
    fn workspace_bytes(&self) -> usize {
        self.0.workspace_bytes()
    }

    /// Enqueues the operation on a `CUstream`. A simulator takes CPU tensors, and has finished on return.
    fn run(&self, stream: usize, tensors: &Bound<'_, pyo3::types::PyDict>) -> Result<()> {
        let views = run::views(&self.0, tensors)?;
        // SAFETY: the package has matched the tensors with the plan, and the stream is torch's for their device.
        // torch's allocator keeps memory for the work that is enqueued on its stream.
        unsafe {
            if self.0.device().is_simulated() {
                tensors.py().detach(|| run::simulate(&self.0, &views))?
            } else {
                run::launch(&self.0, stream, &views)?
            }
        }
        Ok(())
    }
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Device>()?;
    module.add_class::<Plan>()
}
