//! A tensor that is added to the scores.

use crate::tensor::Rows;

/// A value for each row and key. The mask hides the keys that lie past its last column.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Bias {
    /// Indexed like `q`, with a stride of 0 where it is broadcast. Absent if the call has none.
    pub rows: Rows,
    /// The bytes of a value: 4 for `f32`, 2 for the type of `q`, and 1 for a `bool` that hides its key if it is false.
    pub size: u32,
    /// The same if a kernel can stage it in shared memory, which takes rows that are aligned to 16 bytes. Else 0.
    pub staged_size: u32,
}

impl Bias {
    /// That of `rows` whose values have this `size`.
    pub fn new(rows: Rows, size: u32) -> Self {
        let is_aligned = rows.strides.iter().fold(rows.address, |all, stride| all | stride).is_multiple_of(16);
        Self { rows, size, staged_size: if is_aligned { size } else { 0 } }
    }

    /// Whether the call has one.
    pub fn is_active(&self) -> bool {
        self.rows.exists()
    }
}
