//! The CUDA driver. cudarc and cust differ only in where its functions come from and in who owns the context.

pub(crate) mod api;
mod context;
mod graphs;
pub(crate) mod library;
mod partition;
mod version;

use std::ffi::CString;
use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};

use api::{LaunchAttribute, LaunchConfig, call, query};
pub(crate) use context::Cuda;

use super::{ContextId, Driver, Holders, Launch, MAX_PARAMS, OtherContext, Properties, TensorMap, TensorMapSpec};
use crate::bundle::Record;
use crate::{Arch, DType, Error, Result};

impl Driver for Cuda {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn enter(&self) -> Result<bool> {
        let context = self.properties.context;
        // SAFETY: the context lives as long as `self`.
        unsafe {
            let other = query!(self.api, cuCtxGetCurrent())? != context;
            if other {
                call!(self.api, cuCtxPushCurrent_v2(context))?;
            }
            Ok(other)
        }
    }

    fn leave(&self) {
        // SAFETY: this pops what `enter` pushed.
        let _ = unsafe { query!(self.api, cuCtxPopCurrent_v2()) };
    }

    fn owns_stream(&self, owner: Option<ContextId>, stream: usize) -> Result<bool> {
        // SAFETY: a stream of unknown owner is cust's, and borrowed by the caller.
        Ok(owner.map_or_else(|| unsafe { self.api.stream_context(stream) }, Ok)? == self.properties.context)
    }

    unsafe fn other_context(&self, stream: usize) -> Result<Option<OtherContext>> {
        // SAFETY: the stream is live, and so is its context.
        unsafe {
            let (context, mut id) = (self.api.stream_context(stream)?, 0);
            if context == self.properties.context || context == 0 || self.api.gpu_of(context)? != self.ordinal {
                return Ok(None);
            }
            call!(self.api, cuCtxGetId(context, &mut id))?;
            Ok(Some((context, id, self.api.partition(context).map_or(0, |partition| partition.sm_count))))
        }
    }

    #[cfg(feature = "cust")]
    fn bytes_from(&self, address: u64) -> Option<u64> {
        self.allocation(address).map(|allocation| allocation.end - address)
    }

    fn load(&self, kernel: Record) -> Result<usize> {
        self.version.require_for(kernel.arch)?;
        // A cubin runs within its major version only; on later GPUs the driver compiles the sm_80 PTX.
        let compile = kernel.arch == Arch::Sm80 && self.properties.compute_capability.0 != 8;
        let mut image = if compile { kernel.ptx()?.into_bytes() } else { kernel.cubin()? };
        image.push(0);
        let name = CString::new(kernel.name).unwrap_or_default();
        // A driver that loads lazily may read the image only when it is asked for the function.
        let explain = |error| self.version.explain_load(kernel.arch, error);
        // SAFETY: the image is a cubin or terminated PTX, and the module lives until `self` is dropped.
        unsafe {
            let module = query!(self.api, cuModuleLoadData(image.as_ptr().cast())).map_err(explain)?;
            self.modules.lock().unwrap_or_else(PoisonError::into_inner).push(module);
            let function = query!(self.api, cuModuleGetFunction(module, name.as_ptr())).map_err(explain)?;
            let dynamic = self.properties.max_shared_bytes as i32
                - query!(self.api, cuFuncGetAttribute(api::FUNCTION_STATIC_SHARED, function))?;
            call!(self.api, cuFuncSetAttribute(function, api::FUNCTION_MAX_DYNAMIC_SHARED, dynamic))?;
            Ok(function)
        }
    }

    fn keep_kernels(&self) {
        self.keep_modules.store(true, Ordering::Relaxed);
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        const UNIT_STEPS: [u32; 5] = [1; 5];
        const NOT_INTERLEAVED: u32 = 0;
        const FILL_ZERO: u32 = 0;
        let dtype = match spec.dtype {
            DType::U8 | DType::Bool => 0,
            DType::I32 => 3,
            DType::I64 => 5,
            DType::F16 => 6,
            DType::F32 => 7,
            DType::Bf16 => 9,
        };
        let mut map = TensorMap([0; 128]);
        // SAFETY: the queue has checked that the arrays agree with the rank, and the driver refuses a rank above 5.
        unsafe {
            call!(
                self.api,
                cuTensorMapEncodeTiled(
                    &mut map,
                    dtype,
                    spec.dims.len() as u32,
                    spec.address as usize,
                    spec.dims.as_ptr(),
                    spec.strides.as_ptr(),
                    spec.box_dims.as_ptr(),
                    UNIT_STEPS.as_ptr(),
                    NOT_INTERLEAVED,
                    spec.swizzle as u32,
                    api::L2_PROMOTION_128,
                    FILL_ZERO
                )
            )?;
        }
        // Drivers for Blackwell may set bit 85 in the map of a small tensor that is not dense, and copies through it
        // then fault now and then. The release notes of driver 595 tell applications to clear it.
        if matches!(self.properties.compute_capability, (10, _)) && spec.span() < 128 << 10 {
            map.0[85 / 8] &= !(1 << (85 % 8));
        }
        Ok(map)
    }

    unsafe fn launch(&self, stream: usize, function: usize, launch: &Launch, params: &[&[u8]]) -> Result<()> {
        let attributes = [
            LaunchAttribute::new(api::LAUNCH_CLUSTER_DIMENSION, &[launch.cluster, 1, 1]),
            LaunchAttribute::new(api::LAUNCH_PROGRAMMATIC_SERIALIZATION, &[1]),
        ];
        let overlaps = launch.programmatic && self.version.overlaps_launches();
        let attributes = &attributes[usize::from(launch.cluster == 1)..1 + usize::from(overlaps)];
        let config = LaunchConfig {
            grid: [launch.ctas, 1, 1],
            block: [launch.threads, 1, 1],
            shared_bytes: launch.shared_bytes,
            stream,
            attributes: if attributes.is_empty() { ptr::null() } else { attributes.as_ptr() },
            attribute_count: attributes.len() as u32,
        };
        let pointers: [_; MAX_PARAMS] =
            std::array::from_fn(|i| params.get(i).map_or(ptr::null(), |bytes| bytes.as_ptr()));
        // SAFETY: the driver copies the parameters before it returns, and the caller answers for what they say.
        match unsafe { call!(self.api, cuLaunchKernelEx(&config, function, pointers.as_ptr(), ptr::null())) } {
            Err(error) if launch.cluster > self.properties.max_cluster => {
                let reason = format!("this context's SMs may not hold a cluster of {} CTAs: {error}", launch.cluster);
                Err(Error::UnsupportedDevice(reason))
            }
            launched => launched,
        }
    }

    fn alloc(&self, bytes: usize) -> Result<u64> {
        self.free_orphans();
        // SAFETY: any size may be asked for.
        unsafe { query!(self.api, cuMemAlloc_v2(bytes)) }
    }

    unsafe fn free(&self, address: u64, holders: &Holders) {
        // If its work cannot be waited for, it is leaked.
        if self.wait().is_err() {
            return;
        }
        self.free_orphans();
        if Arc::strong_count(holders) > 1 {
            return self.orphan(address, holders);
        }
        // SAFETY: the caller gives the allocation up, and no graph holds it.
        let _ = unsafe { call!(self.api, cuMemFree_v2(address)) };
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.wait()?;
        // SAFETY: the caller answers for the range.
        unsafe { call!(self.api, cuMemcpyHtoD_v2(address, bytes.as_ptr(), bytes.len())) }?;
        // A copy from pageable memory may return before it has reached the device.
        self.wait()
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.wait()?;
        // SAFETY: the caller answers for the range.
        unsafe { call!(self.api, cuMemcpyDtoH_v2(bytes.as_mut_ptr(), address, bytes.len())) }
    }

    fn create_stream(&self) -> Result<usize> {
        // SAFETY: it has no preconditions.
        unsafe { query!(self.api, cuStreamCreate(api::STREAM_NON_BLOCKING)) }
    }

    fn create_event(&self) -> Result<usize> {
        // SAFETY: it has no preconditions.
        let event = unsafe { query!(self.api, cuEventCreate(api::EVENT_DISABLE_TIMING)) }?;
        self.events.lock().unwrap_or_else(PoisonError::into_inner).push(event);
        Ok(event)
    }

    unsafe fn synchronize(&self, stream: usize) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.api, cuStreamSynchronize(stream)) }
    }

    unsafe fn stream_id(&self, stream: usize) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the stream is live.
        unsafe { call!(self.api, cuStreamGetId(stream, &mut id)) }.map(|()| id)
    }

    unsafe fn record_event(&self, event: usize, stream: usize) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(self.api, cuEventRecord(event, stream)) }
    }

    unsafe fn wait_for_event(&self, stream: usize, event: usize) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(self.api, cuStreamWaitEvent(stream, event, 0)) }
    }

    unsafe fn join(&self, stream: usize, other: usize) -> Result<()> {
        // SAFETY: the streams are live, and the driver keeps the event until it has been waited for.
        unsafe {
            let event = query!(self.api, cuEventCreate(api::EVENT_DISABLE_TIMING))?;
            let joined = self.record_event(event, other).and_then(|()| self.wait_for_event(stream, event));
            joined.and(call!(self.api, cuEventDestroy_v2(event)))
        }
    }

    unsafe fn is_capturing(&self, stream: usize) -> Result<bool> {
        let mut status = api::CAPTURE_NONE;
        // SAFETY: the stream is live.
        unsafe { call!(self.api, cuStreamIsCapturing(stream, &mut status)) }.map(|()| status != api::CAPTURE_NONE)
    }

    unsafe fn hold(&self, stream: usize, holders: &Holders) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.give_to_capture(stream, holders) }
    }

    unsafe fn destroy_stream(&self, stream: usize) {
        // SAFETY: the stream is live, and the driver lets its work finish.
        let _ = unsafe { call!(self.api, cuStreamDestroy_v2(stream)) };
    }

    unsafe fn begin_capture(&self, stream: usize) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(self.api, cuStreamBeginCapture_v2(stream, api::CAPTURE_THREAD_LOCAL)) }
    }

    unsafe fn end_capture(&self, stream: usize) -> Result<usize> {
        let mut graph = 0;
        // SAFETY: the stream is live, and an executable graph does not need the graph that it was made from.
        unsafe {
            call!(self.api, cuStreamEndCapture(stream, &mut graph))?;
            let executable = query!(self.api, cuGraphInstantiateWithFlags(graph, 0));
            let _ = call!(self.api, cuGraphDestroy(graph));
            executable
        }
    }

    unsafe fn launch_graph(&self, graph: usize, stream: usize) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(self.api, cuGraphLaunch(graph, stream)) }
    }

    unsafe fn destroy_graph(&self, graph: usize) {
        // SAFETY: the graph is live, and the driver lets its launches finish.
        let _ = unsafe { call!(self.api, cuGraphExecDestroy(graph)) };
    }
}
