//! Tensors in device memory. A plan has checked each against its buffer.

/// A tensor of rows `[outer, token, head]`, where `outer` is the batch or the page.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rows {
    /// The first row.
    pub address: u64,
    /// The strides of the three dimensions.
    pub strides: [u64; 3],
}

impl Rows {
    /// Whether the tensor was given.
    pub fn exists(self) -> bool {
        self.address != 0
    }

    /// The address of one row.
    pub fn at(self, outer: u32, token: u32, head: u32) -> u64 {
        let [outer_stride, token_stride, head_stride] = self.strides;
        self.address + u64::from(outer) * outer_stride + u64::from(token) * token_stride + u64::from(head) * head_stride
    }
}

/// An optional `f32` for each head.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PerHead {
    /// The first head's value.
    pub address: u64,
    /// 0 where all heads share one value.
    pub stride: u64,
}

impl PerHead {
    /// Whether the tensor was given.
    pub fn exists(self) -> bool {
        self.address != 0
    }

    /// The address of one head's value.
    pub fn at(self, head: u32) -> u64 {
        self.address + u64::from(head) * self.stride
    }
}

/// Reads device memory.
pub trait Memory: Copy {
    /// Whether the kernel that reads it has the registers for [origins](crate::math::ranges::Ranges::origin).
    const HAS_ORIGINS: bool = false;

    /// The `T` at `address`.
    ///
    /// # Safety
    /// It lies in a tensor of the call or in its workspace, and `T` is 32-bit integers, of which any will do.
    unsafe fn read_as<T: Copy>(self, address: u64) -> T;

    /// Element `index` of the `i32` array at `address`, brought into `0..=most`.
    ///
    /// # Safety
    /// The array has that element.
    unsafe fn read_clamped(self, address: u64, index: u32, most: u32) -> u32 {
        // SAFETY: the caller's promise.
        clamped(unsafe { self.read_as(address + 4 * u64::from(index)) }, most)
    }
}

/// The `i32` with these `bits`, brought between 0 and `most`.
pub fn clamped(bits: u32, most: u32) -> u32 {
    (bits.cast_signed().max(0) as u32).min(most)
}
