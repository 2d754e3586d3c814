//! What depends on the driver's age.

use std::fmt;

use crate::{Arch, Error, Result};

/// The newest CUDA that a driver supports, as `cuDriverGetVersion` gives it: 12090 for 12.9.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub i32);

impl Version {
    /// Refuses kernels that the driver could not load.
    pub fn require_for(self, arch: Arch) -> Result<()> {
        let (least, remedy) = match arch {
            Arch::Sm80 | Arch::Sm90 => (Self(12_000), ""),
            // Their target, sm_100f, came with that release.
            Arch::Sm100 => (Self(12_090), "; update it, or ask for the sm80 kernels"),
        };
        if self >= least {
            return Ok(());
        }
        Err(Error::UnsupportedDevice(format!("the {arch} kernels need a driver of {least}, not {self}{remedy}")))
    }

    /// Whether a launch may overlap the one before it. Any launch may be captured, and older graphs have no such edges.
    pub fn overlaps_launches(self) -> bool {
        self >= Self(12_030)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CUDA {}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_is_refused_with_both_versions() {
        let reason =
            "the sm100 kernels need a driver of CUDA 12.9, not CUDA 12.8; update it, or ask for the sm80 kernels";
        assert_eq!(Version(12_080).require_for(Arch::Sm100), Err(Error::UnsupportedDevice(reason.into())));
        let runs = |version| Arch::ALL.iter().filter(|&&arch| Version(version).require_for(arch).is_ok()).count();
        assert_eq!([11_080, 12_000, 12_080, 12_090, 13_000].map(runs), [0, 2, 2, 3, 3]);
    }
}
