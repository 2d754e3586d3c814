//! Plans on the contexts, streams and buffers of other crates. Each test needs a GPU: `-- --include-ignored`.
#![cfg(any(feature = "cudarc", feature = "cust"))]

mod common;

use fmha::{DType, Device, Error, Keys, Operand, Plan, Problem, Queries, TensorFault, Tensors, bf16};

const KEYS: usize = 4096;
const DIM: usize = 128;
const ONE: u16 = bf16::ONE.to_bits();

/// A split decode, so that the workspace and a second launch take part. Its result is the value that V is filled with.
fn plan(device: &Device) -> Plan {
    let problem = Problem::new(DType::Bf16, 1, DIM, Queries::Dense { batch: 1, len: 1 }, Keys::Dense { len: KEYS });
    problem.splits(4).plan(device).unwrap()
}

#[cfg(feature = "cudarc")]
mod on_cudarc {
    use std::sync::Arc;

    use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
    use cudarc::driver::{CudaContext, CudaSlice, CudaStream, result, sys};

    use super::*;

    /// cudarc can make a context beside the primary one only for some CUDA versions.
    fn new_context() -> Arc<CudaContext> {
        result::init().unwrap();
        let mut context = std::ptr::null_mut();
        // SAFETY: this is the function's type, and cudarc becomes the context's only owner.
        unsafe {
            let create =
                sys::culib().get::<unsafe extern "C" fn(*mut sys::CUcontext, u32, i32) -> u32>("cuCtxCreate_v2");
            assert_eq!(create.unwrap()(&mut context, 0, 0), 0);
            CudaContext::from_raw_context(0, 0, context).unwrap()
        }
    }

    struct Call {
        stream: Arc<CudaStream>,
        plan: Plan,
        ones: CudaSlice<u16>,
        out: CudaSlice<u16>,
        workspace: CudaSlice<u8>,
    }

    impl Call {
        /// On a context of its own, which no other test can disturb.
        fn new() -> Self {
            let context = new_context();
            // SAFETY: there is one stream, so nothing needs ordering by events, which would break a capture.
            unsafe { context.disable_event_tracking() };
            let (stream, plan) = (context.new_stream().unwrap(), plan(&Device::from_cudarc(&context).unwrap()));
            let (ones, out) = (stream.clone_htod(&vec![ONE; KEYS * DIM]).unwrap(), stream.alloc_zeros(DIM).unwrap());
            Self { workspace: stream.alloc_zeros(plan.workspace_bytes()).unwrap(), stream, plan, ones, out }
        }

        fn run(&mut self) -> fmha::Result<()> {
            let inputs = Tensors::new().q(&self.ones).k(&self.ones).v(&self.ones);
            self.plan.run(&self.stream, inputs.out(&mut self.out).workspace(&mut self.workspace))
        }

        fn out(&self) -> Vec<u16> {
            self.stream.clone_dtoh(&self.out).unwrap()
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_run_works_under_any_current_context_and_leaves_it_current() {
        let other = CudaContext::new(0).unwrap();
        for current in [None, Some(&other)] {
            let mut call = Call::new();
            let run = || {
                current.inspect(|context| context.bind_to_thread().unwrap());
                call.run().unwrap();
                assert_eq!(result::ctx::get_current().unwrap(), current.map(|context| context.cu_ctx()));
            };
            std::thread::scope(|scope| scope.spawn(run).join().unwrap());
            assert_eq!(call.out(), [ONE; DIM]);
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn what_belongs_to_another_context_is_refused() {
        let (mut call, mut other) = (Call::new(), Call::new());
        std::mem::swap(&mut call.ones, &mut other.ones);
        assert_eq!(call.run(), Err(Error::Tensor { operand: Operand::Q, fault: TensorFault::WrongDevice }));
        std::mem::swap(&mut call.stream, &mut other.stream);
        assert_eq!(call.run(), Err(Error::WrongStream));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_run_is_captured_and_takes_nothing_from_the_heap() {
        let mut call = Call::new();
        call.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        assert_eq!(common::counting_allocations(|| call.run()), (Ok(()), 0));
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = call.stream.end_capture(flags).unwrap().unwrap();
        assert_eq!(call.out(), [0; DIM]);
        graph.launch().unwrap();
        assert_eq!(call.out(), [ONE; DIM]);
    }
}

#[cfg(feature = "cust")]
mod on_cust {
    use std::ptr;

    use cust::prelude::{DeviceBuffer, Stream, StreamFlags};
    use cust::sys::{self, CUresult::CUDA_SUCCESS, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};

    use super::*;

    /// One test, because cust has only the primary context, and another test's wait on it would end the capture.
    #[test]
    #[ignore = "needs a GPU"]
    fn a_run_is_checked_and_captured_and_takes_nothing_from_the_heap() {
        let context = cust::quick_init().unwrap();
        let (plan, stream) =
            (plan(&Device::from_cust(&context).unwrap()), Stream::new(StreamFlags::DEFAULT, None).unwrap());
        let ones = DeviceBuffer::from_slice(&vec![ONE; KEYS * DIM]).unwrap();
        let out = DeviceBuffer::<u16>::zeroed(DIM).unwrap();
        let mut workspace = DeviceBuffer::<u8>::zeroed(plan.workspace_bytes()).unwrap();
        let mut run = |mut out| {
            plan.run(&stream, Tensors::new().q(&ones).k(&ones).v(&ones).out(&mut out).workspace(&mut workspace))
        };
        let overlap = Error::Tensor { operand: Operand::Out, fault: TensorFault::Overlap(Operand::K) };
        assert_eq!(run(ones.index(DIM..2 * DIM)), Err(overlap));

        let (raw, mut graph, mut executable) = (stream.as_inner(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is live, and the plan and the buffers outlive the graph's launch.
        unsafe {
            assert_eq!(sys::cuStreamBeginCapture_v2(raw, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), CUDA_SUCCESS);
            assert_eq!(common::counting_allocations(|| run(*out)), (Ok(()), 0));
            assert_eq!(sys::cuStreamEndCapture(raw, &mut graph), CUDA_SUCCESS);
            assert_eq!(out.as_host_vec().unwrap(), [0; DIM]);
            assert_eq!(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0), CUDA_SUCCESS);
            assert_eq!(sys::cuGraphLaunch(executable, raw), CUDA_SUCCESS);
        }
        stream.synchronize().unwrap();
        assert_eq!(out.as_host_vec().unwrap(), [ONE; DIM]);
    }
}
