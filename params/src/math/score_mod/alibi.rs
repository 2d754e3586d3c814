//! ALiBi: `-slope * |position - key|`.

use crate::tensor::Rows;

/// The slopes of ALiBi.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Alibi {
    /// An `f32` for each `[sequence, 0, head]`. Absent if the call has none.
    pub slopes: Rows,
}

impl Alibi {
    /// Whether the call has it.
    pub fn is_active(&self) -> bool {
        self.slopes.exists()
    }
}
