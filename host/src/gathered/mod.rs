//! Lowers attention over gathered keys, and the append that fills its FP8 pools.

use crate::lowering::{Lowering, Target};
use crate::{Append, Problem, Result};

pub(crate) fn lower(_problem: &Problem, target: Target) -> Result<Box<dyn Lowering>> {
    Err(target.unsupported("there is no kernel for gathered keys"))
}

pub(crate) fn lower_append(_append: &Append, target: Target) -> Result<Box<dyn Lowering>> {
    Err(target.unsupported("there is no kernel that appends rows of 584 or 656 bytes"))
}
