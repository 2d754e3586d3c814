//! One compiled kernel, and its name.

use core::fmt;

use super::Family;
use crate::arch::{Arch, Element};
use crate::attention::sm90;

/// One compiled kernel. It displays as the name of its entry point, which starts with its bundle's: `sm90_dense_…`, and
/// `sm90_sm80_dense_…` for an older architecture's kernel in that bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// The bundle that it belongs to.
    pub arch: Arch,
    /// Its source and constants.
    pub family: Family,
    /// Its element type.
    pub element: Element,
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (arch, family) = (self.arch.name(), self.family.name());
        if !family.starts_with(arch) {
            write!(f, "{arch}_")?;
        }
        write!(f, "{family}_{}", self.element.name())?;
        match (self.family.tiling(), self.family.sparse_tiling()) {
            (Some(tiling), _) => write!(f, "_{tiling}"),
            (_, Some(shape)) => write!(f, "_d{}_m{}_n{}", shape.qk_dim, shape.rows, shape.keys),
            _ => Ok(()),
        }?;
        if let Family::Sm90SparseDecode(sm90::sparse_decode::Shape { is_fp8: true, .. })
        | Family::Sm100SparseDecode(_) = self.family
        {
            f.write_str("_fp8")?;
        }
        if self.family.reads_v41() {
            f.write_str("_v41")?;
        }
        if let Family::IndexTopk(shape) = self.family {
            write!(f, "{}{}", shape.format.suffix(), if shape.is_decode { "_decode" } else { "" })?;
        }
        self.family.blackwell().map_or(Ok(()), |(_, form)| write!(f, "{form}"))
    }
}
