//! What fmha needs of CUDA, as one trait that the real driver and the simulator both implement.
//!
//! Streams, functions and graphs are opaque `usize` handles. Stream 0 is the default stream.

#[cfg(any(feature = "cudarc", feature = "cust"))]
pub(crate) mod cuda;
mod queue;
#[cfg(feature = "sim")]
pub(crate) mod sim;

pub(crate) use queue::{Kernel, Launch, MAX_PARAMS, Queue, Swizzle, TensorMap, TensorMapSpec, parameter};

use crate::Result;
use crate::bundle::Record;

/// What tells one context from another: a `CUcontext`, or a simulator's number, which is odd and so no address of one.
pub(crate) type ContextId = usize;

#[derive(Debug, Clone)]
pub(crate) struct Properties {
    pub name: String,
    pub compute_capability: (u32, u32),
    pub sm_count: u32,
    /// The most shared memory that one CTA can have.
    pub max_shared_bytes: u32,
    /// `cudarc`, `cust` or `simulator`.
    pub driver: &'static str,
    pub context: ContextId,
}

/// One context of one device. All methods but the first three need it to be current.
pub(crate) trait Driver: Send + Sync {
    fn properties(&self) -> &Properties;

    /// Makes the context current. If it answers true, [`Self::leave`] must follow.
    fn enter(&self) -> Result<bool>;

    /// Restores the context that was current before.
    fn leave(&self);

    /// Whether `stream` is one of this context. `owner` is its context, where the caller knows it.
    fn owns_stream(&self, owner: Option<ContextId>, stream: usize) -> Result<bool>;

    /// Whether the allocation at `address` is one that this context can use.
    #[cfg(feature = "cust")]
    fn owns_memory(&self, address: u64) -> bool;

    /// Loads a kernel for the driver's lifetime, and lets it use all the shared memory there is.
    fn load(&self, kernel: Record) -> Result<usize>;

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap>;

    /// # Safety
    ///
    /// As for [`Queue::launch`], and `function` and `stream` are live.
    unsafe fn launch(&self, stream: usize, function: usize, launch: &Launch, params: &[&[u8]]) -> Result<()>;

    /// # Safety
    ///
    /// As for [`Queue::zero`], and `stream` is live.
    unsafe fn zero(&self, stream: usize, address: u64, bytes: usize) -> Result<()>;

    /// Allocates at least one byte.
    fn alloc(&self, bytes: usize) -> Result<u64>;

    /// Waits for all work, and frees an allocation.
    ///
    /// # Safety
    ///
    /// `address` came from [`Self::alloc`], and is not used again.
    unsafe fn free(&self, address: u64);

    /// Copies after all earlier work and before all later work.
    ///
    /// # Safety
    ///
    /// The range lies in one allocation.
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;

    /// Copies after all earlier work.
    ///
    /// # Safety
    ///
    /// The range lies in one allocation.
    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;

    /// A stream that does not wait for the default stream.
    fn create_stream(&self) -> Result<usize>;

    /// # Safety
    ///
    /// `stream` is live. So it is for the methods below, and so is `graph`.
    unsafe fn synchronize(&self, stream: usize) -> Result<()>;
    unsafe fn destroy_stream(&self, stream: usize);
    unsafe fn begin_capture(&self, stream: usize) -> Result<()>;
    unsafe fn end_capture(&self, stream: usize) -> Result<usize>;
    unsafe fn launch_graph(&self, graph: usize, stream: usize) -> Result<()>;
    unsafe fn destroy_graph(&self, graph: usize);
}
