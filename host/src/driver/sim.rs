//! The simulator as a driver. Work runs to its end when it is enqueued, unless its stream is being captured.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use fmha_sim::{DataType, Fault, Gpu, Module};

use super::{
    ContextId, Driver, Holders, Launch, OtherContext, PORTABLE_CLUSTER, Properties, Swizzle, TensorMap, TensorMapSpec,
};
use crate::bundle::Record;
use crate::{Arch, DType, Error, Result};

/// Turns a kernel's name and PTX into the PTX to run.
pub(crate) type Rewrite = Arc<dyn Fn(&str, String) -> String + Send + Sync>;

/// Takes over a launch: it gets the simulated GPU and the arguments of its `launch`.
pub(crate) type Launcher =
    Arc<dyn Fn(&mut Gpu, &Module, &str, fmha_sim::Launch, &[&[u8]]) -> std::result::Result<(), Fault> + Send + Sync>;

pub(crate) struct Sim {
    rewrite: Option<Rewrite>,
    properties: Properties,
    state: Mutex<State>,
}

struct State {
    gpu: Gpu,
    launcher: Launcher,
    functions: Vec<(&'static str, Arc<Module>)>,
    /// What each stream that is being captured has recorded, and each graph, by handle.
    recordings: HashMap<usize, Vec<Command>>,
}

/// A launch, as a graph keeps it.
#[derive(Clone)]
struct Command {
    function: usize,
    launch: fmha_sim::Launch,
    params: Vec<Vec<u8>>,
}

/// A handle that no other context, stream or graph has. It is odd, and so never one of CUDA's.
fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(3);
    NEXT.fetch_add(2, Ordering::Relaxed)
}

fn report(fault: Fault) -> Error {
    Error::Simulator(fault.to_string())
}

impl Sim {
    pub fn new(arch: Arch, sm_count: u32, seed: u64, rewrite: Option<Rewrite>, launcher: Launcher) -> Self {
        let (arch, major) = match arch {
            Arch::Sm80 => (fmha_sim::Arch::Sm80, 8),
            Arch::Sm90 => (fmha_sim::Arch::Sm90, 9),
            Arch::Sm100 => (fmha_sim::Arch::Sm100, 10),
        };
        let mut gpu = Gpu::new(arch);
        gpu.set_seed(seed);
        let properties = Properties {
            name: format!("sim{major}0"),
            compute_capability: (major, 0),
            sm_count,
            max_cluster: PORTABLE_CLUSTER,
            max_shared_bytes: arch.max_shared_bytes(),
            driver: "simulator",
            context: new_handle(),
        };
        let state = Mutex::new(State { gpu, launcher, functions: Vec::new(), recordings: HashMap::new() });
        Self { rewrite, properties, state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Parses a kernel. One that is not rewritten is parsed once for all devices, since tests open thousands.
    fn module(&self, kernel: Record) -> Result<Arc<Module>> {
        type Modules = HashMap<(Arch, &'static str), Arc<Module>>;
        static PARSED: LazyLock<Mutex<Modules>> = LazyLock::new(Mutex::default);
        let parse = |ptx: String| Module::parse(&ptx).map(Arc::new).map_err(report);
        if let Some(rewrite) = &self.rewrite {
            return parse(rewrite(kernel.name, kernel.ptx()?));
        }
        let mut parsed = PARSED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(module) = parsed.get(&(kernel.arch, kernel.name)) {
            return Ok(Arc::clone(module));
        }
        let module = parse(kernel.ptx()?)?;
        parsed.insert((kernel.arch, kernel.name), Arc::clone(&module));
        Ok(module)
    }
}

impl State {
    fn enqueue(&mut self, stream: usize, command: Command) -> Result<()> {
        if let Some(recording) = self.recordings.get_mut(&stream) {
            recording.push(command);
            return Ok(());
        }
        let (name, module) = &self.functions[command.function];
        let params: Vec<_> = command.params.iter().map(Vec::as_slice).collect();
        (self.launcher)(&mut self.gpu, module, name, command.launch, &params).map_err(report)
    }

    fn require_idle(&self, stream: usize) -> Result<()> {
        match self.recordings.contains_key(&stream) {
            true => Err(Error::Simulator("the stream is being captured".into())),
            false => Ok(()),
        }
    }
}

impl Driver for Sim {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn enter(&self) -> Result<bool> {
        Ok(false)
    }

    fn leave(&self) {}

    fn owns_stream(&self, owner: Option<ContextId>, _stream: usize) -> Result<bool> {
        Ok(owner == Some(self.properties.context))
    }

    unsafe fn other_context(&self, _stream: usize) -> Result<Option<OtherContext>> {
        Ok(None)
    }

    #[cfg(feature = "cust")]
    fn bytes_from(&self, _address: u64) -> Option<u64> {
        None
    }

    fn load(&self, kernel: Record) -> Result<usize> {
        let module = self.module(kernel)?;
        let mut state = self.state();
        state.functions.push((kernel.name, module));
        Ok(state.functions.len() - 1)
    }

    fn keep_kernels(&self) {}

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        let &TensorMapSpec { address, dims, strides, box_dims, .. } = spec;
        let data_type = match spec.dtype {
            DType::Bf16 => DataType::Bf16,
            DType::F16 => DataType::F16,
            DType::F32 => DataType::F32,
            DType::I32 => DataType::U32,
            DType::I64 => DataType::U64,
            DType::U8 | DType::Bool => DataType::U8,
        };
        let swizzle = match spec.swizzle {
            Swizzle::Bytes128 => fmha_sim::Swizzle::B128,
        };
        fmha_sim::TensorMap { data_type, address, dims, strides, box_dims, swizzle }
            .encode()
            .map(TensorMap)
            .map_err(report)
    }

    unsafe fn launch(&self, stream: usize, function: usize, launch: &Launch, params: &[&[u8]]) -> Result<()> {
        let &Launch { ctas, threads, cluster, shared_bytes, programmatic } = launch;
        let [grid, block, cluster] = [ctas, threads, cluster].map(|x| [x, 1, 1]);
        let launch = fmha_sim::Launch { grid, block, cluster, shared_bytes, programmatic };
        let mut state = self.state();
        let (name, module) = &state.functions[function];
        state.gpu.check_launch(module, name, launch, params).map_err(report)?;
        let params = params.iter().map(|bytes| bytes.to_vec()).collect();
        state.enqueue(stream, Command { function, launch, params })
    }

    fn alloc(&self, bytes: usize) -> Result<u64> {
        self.state().gpu.alloc(bytes).map_err(report)
    }

    unsafe fn free(&self, address: u64, _holders: &Holders) {
        let _ = self.state().gpu.free(address);
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.state().gpu.write(address, bytes).map_err(report)
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.state().gpu.read(address, bytes).map_err(report)
    }

    fn create_stream(&self) -> Result<usize> {
        Ok(new_handle())
    }

    unsafe fn synchronize(&self, stream: usize) -> Result<()> {
        self.state().require_idle(stream)
    }

    // Work has ended when it has been enqueued, so nothing needs to wait.
    fn create_event(&self) -> Result<usize> {
        Ok(new_handle())
    }

    unsafe fn stream_id(&self, stream: usize) -> Result<u64> {
        Ok(stream as u64)
    }

    unsafe fn record_event(&self, _event: usize, _stream: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn wait_for_event(&self, _stream: usize, _event: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn join(&self, _stream: usize, _other: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn is_capturing(&self, stream: usize) -> Result<bool> {
        Ok(self.state().recordings.contains_key(&stream))
    }

    /// No other library can capture a simulated stream.
    unsafe fn hold(&self, _stream: usize, _holders: &Holders) -> Result<()> {
        Ok(())
    }

    unsafe fn destroy_stream(&self, _stream: usize) {}

    unsafe fn begin_capture(&self, stream: usize) -> Result<()> {
        let mut state = self.state();
        state.require_idle(stream)?;
        state.recordings.insert(stream, Vec::new());
        Ok(())
    }

    unsafe fn end_capture(&self, stream: usize) -> Result<usize> {
        let (mut state, graph) = (self.state(), new_handle());
        let commands = state.recordings.remove(&stream).unwrap_or_default();
        state.recordings.insert(graph, commands);
        Ok(graph)
    }

    unsafe fn launch_graph(&self, graph: usize, stream: usize) -> Result<()> {
        let mut state = self.state();
        state.recordings[&graph].clone().into_iter().try_for_each(|command| state.enqueue(stream, command))
    }

    unsafe fn destroy_graph(&self, graph: usize) {
        self.state().recordings.remove(&graph);
    }
}
