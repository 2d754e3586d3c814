//! What is kept for each CUDA context: a device, so that kernels are loaded once, and the latest plans.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{CudaDevice, Error, Result};
use fmha::{Device, Plan, Problem};

/// The layers of one step have a few problems between them, and the next step often has other lengths.
const KEPT_PLANS: usize = 8;

struct Context {
    device: Device,
    /// The latest first.
    plans: VecDeque<(Problem, Arc<Plan>)>,
}

pub(crate) fn device(device: &CudaDevice) -> Result<Device> {
    with_context(device, |context| context.device.clone())
}

pub(crate) fn plan(device: &CudaDevice, problem: Problem) -> Result<Arc<Plan>> {
    let find = |context: &mut Context| context.plans.iter().find(|kept| kept.0 == problem).map(|kept| kept.1.clone());
    if let Some(plan) = with_context(device, find)? {
        return Ok(plan);
    }
    // Planning may wait for the GPU, so it holds no lock.
    let plan = Arc::new(problem.plan(&self::device(device)?).map_err(Error::wrap)?);
    with_context(device, |context| {
        context.plans.truncate(KEPT_PLANS - 1);
        context.plans.push_front((problem, plan.clone()));
    })?;
    Ok(plan)
}

fn with_context<T>(device: &CudaDevice, visit: impl FnOnce(&mut Context) -> T) -> Result<T> {
    static CONTEXTS: Mutex<BTreeMap<usize, Context>> = Mutex::new(BTreeMap::new());
    let (stream, mut contexts) = (device.cuda_stream(), CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner));
    Ok(visit(match contexts.entry(stream.context().cu_ctx() as usize) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            let device = Device::from_cudarc(stream.context()).map_err(Error::wrap)?;
            entry.insert(Context { device, plans: VecDeque::new() })
        }
    }))
}
