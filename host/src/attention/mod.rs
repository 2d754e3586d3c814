//! Lowers attention over dense, ragged and paged keys.

use crate::lowering::{Lowering, Target};
use crate::{Problem, Result};

pub(crate) fn lower(_problem: &Problem, target: Target) -> Result<Box<dyn Lowering>> {
    Err(target.unsupported("there is no kernel for dense, ragged or paged keys"))
}
