//! Where tests run.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::Duration;

use fmha::reference::Expected;
use fmha::{Arch, Device, Error, Plan, Simulator, Stream};

use super::{Case, Image, Loaded, Outcome, SETTINGS, compare, noting, watchdog};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TargetKind {
    Simulator(Arch),
    Cudarc,
    /// The GPU, made to run the sm_80 kernels.
    CudarcSm80,
    #[cfg(feature = "cust")]
    Cust,
}

impl TargetKind {
    pub const ALL: &[Self] = &[
        Self::Simulator(Arch::Sm80),
        Self::Simulator(Arch::Sm90),
        Self::Simulator(Arch::Sm100),
        Self::Cudarc,
        Self::CudarcSm80,
        #[cfg(feature = "cust")]
        Self::Cust,
    ];

    pub fn name(self) -> String {
        match self {
            Self::Simulator(arch) => arch.to_string().replace("sm", "sim"),
            Self::Cudarc => "cuda".into(),
            Self::CudarcSm80 => "cuda_sm80".into(),
            #[cfg(feature = "cust")]
            Self::Cust => "cust".into(),
        }
    }

    pub fn is_gpu(self) -> bool {
        !matches!(self, Self::Simulator(_))
    }

    /// Whose kernels it runs, unless there is no such device. A GPU that is there but will not open fails its tests.
    pub fn arch(self) -> Option<Arch> {
        match self {
            Self::Simulator(arch) => Some(arch),
            _ => match self.open() {
                Err(Error::NoDevice(_)) => None,
                Ok(device) if self != Self::CudarcSm80 => Some(device.arch()),
                _ => Some(Arch::Sm80),
            },
        }
    }

    /// A new simulator, or the GPU with the kernels that earlier tests have loaded.
    fn open(self) -> fmha::Result<Device> {
        static CUDARC: LazyLock<fmha::Result<Device>> = LazyLock::new(|| Device::open("cudarc"));
        #[cfg(feature = "cust")]
        static CUST: LazyLock<fmha::Result<Device>> = LazyLock::new(|| Device::open("cust"));
        match self {
            Self::Simulator(arch) => Simulator::new(arch).open(),
            Self::Cudarc | Self::CudarcSm80 => CUDARC.clone(),
            #[cfg(feature = "cust")]
            Self::Cust => CUST.clone(),
        }
    }
}

/// A device, as one test uses it.
#[derive(Clone)]
pub struct Target {
    pub kind: TargetKind,
    pub device: Device,
    /// The architecture whose kernels run.
    pub arch: Arch,
    /// The name of the test.
    pub test: String,
}

impl Target {
    pub fn open(kind: TargetKind, test: &str) -> Outcome<Self> {
        let device = kind.open()?;
        Ok(Self { kind, arch: kind.arch().unwrap_or(device.arch()), device, test: test.to_owned() })
    }

    /// Another simulator, with its own order of warps and number of SMs. A GPU stays as it is.
    pub fn varied(&self, seed: u64, sm_count: u32) -> Outcome<Self> {
        let TargetKind::Simulator(arch) = self.kind else { return Ok(self.clone()) };
        Ok(Self { device: Simulator::new(arch).seed(seed).sm_count(sm_count).open()?, ..self.clone() })
    }

    /// The same device through a handle that has never been used.
    pub fn fresh(&self) -> Outcome<Self> {
        let name = if self.kind.is_gpu() { self.device.driver_name() } else { self.device.name() };
        Ok(Self { device: Device::open(name)?, ..self.clone() })
    }

    /// Chooses between a size for a GPU at full speed, and one for a simulator or a sanitizer.
    pub fn sized<T>(&self, fast: T, slow: T) -> T {
        if self.kind.is_gpu() && !SETTINGS.sanitizer { fast } else { slow }
    }

    pub fn plan(&self, case: &Case) -> Outcome<Plan> {
        Ok(case.problem.arch(self.arch).plan(&self.device).map_err(|error| format!("{error}\n{case:?}"))?)
    }

    /// Runs a case, and compares every row with the reference. Gives the memory as the run left it.
    pub fn check(&self, case: &Case) -> Outcome<Image> {
        self.check_image(case, &case.image()?)
    }

    /// The same for inputs that a test has changed.
    pub fn check_image(&self, case: &Case, image: &Image) -> Outcome<Image> {
        self.check_plan(case, &self.plan(case)?, image, &case.expected(image)?)
    }

    /// Runs any operation, and compares its results with `expected`. `what` describes it in a failure.
    pub fn check_plan(
        &self,
        what: &(dyn Debug + Sync),
        plan: &Plan,
        image: &Image,
        expected: &Expected,
    ) -> Outcome<Image> {
        let result = self.run(what, plan, image)?;
        noting(compare(&result, expected), || format!("{what:?}\n{plan:?}"))?;
        Ok(result)
    }

    /// Runs any operation once, and checks only that it ends and writes nothing but its results.
    pub fn run(&self, what: &(dyn Debug + Sync), plan: &Plan, image: &Image) -> Outcome<Image> {
        let run = || {
            let (mut loaded, stream) = (Loaded::new(plan, image)?, self.device.stream()?);
            self.finish(what, &stream, || plan.run(&stream, loaded.tensors()))?;
            loaded.download()
        };
        noting(run(), || format!("{what:?}\n{plan:?}"))
    }

    /// Enqueues work on `stream` and waits for it. If it hangs, the program ends with a description of it.
    pub fn finish(
        &self,
        what: &(dyn Debug + Sync),
        stream: &Stream,
        enqueue: impl FnOnce() -> fmha::Result<()>,
    ) -> Outcome {
        let limit = SETTINGS.hang_time.unwrap_or(Duration::from_secs(self.sized(30, 600)));
        let describe = || format!("{}\n{what:?}", self.test);
        Ok(watchdog::watch(limit, describe, || enqueue().and_then(|()| stream.synchronize()))?)
    }
}
