//! Control over where the compiler computes a value.

/// A type that lives in one 32-bit register.
pub trait Register: Copy {
    /// See [`pin`].
    fn pin(&mut self);
}

macro_rules! register {
    ($($type:ty),*) => {$(
        impl Register for $type {
            fn pin(&mut self) {
                // SAFETY: it is a comment.
                unsafe { ordered!("// {}", inout(reg32) *self) }
            }
        }
    )*};
}
register!(f32, u32);

/// Makes the compiler finish computing `registers` before this point, and use them only after it.
pub fn pin<T: Register, const N: usize>(registers: &mut [T; N]) {
    registers.iter_mut().for_each(T::pin);
}

/// At the start of a loop's body, keeps the assembler from unrolling the loop.
pub fn keep_rolled() {
    // SAFETY: it is no instruction.
    unsafe { ordered!(".pragma \"nounroll\";") }
}
