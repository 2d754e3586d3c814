//! The only inline assembly: one small function for each instruction that Rust cannot say.

/// An instruction whose result depends on its operands alone, so that the compiler may move or drop it.
macro_rules! pure {
    ($class:ident: $template:expr $(, $($operands:tt)*)?) => {{
        let result;
        // SAFETY: it reads and writes registers only.
        unsafe { core::arch::asm!($template, out($class) result, options(pure, nomem, nostack) $(, $($operands)*)?) };
        result
    }};
}

/// An instruction that keeps its place among the others. It must be used inside `unsafe`.
macro_rules! ordered {
    ($($arguments:tt)*) => {
        core::arch::asm!($($arguments)*, options(nostack))
    };
}

/// An ordered instruction that only the lanes with `$condition` run, with no branch. Its operands start at `{1}`.
macro_rules! only_if {
    ($condition:expr, $template:expr $(, $($operands:tt)*)?) => {
        ordered!(
            concat!("{{ .reg .pred p; setp.ne.u32 p, {0}, 0; @p ", $template, " }}"),
            in(reg32) u32::from($condition) $(, $($operands)*)?
        )
    };
}

pub mod barrier;
#[cfg(not(arch = "sm80"))]
pub mod cluster;
pub mod copy;
pub mod cta;
pub mod global;
pub mod grid;
pub mod math;
pub mod mma;
pub mod shared;
#[cfg(arch = "sm100")]
pub mod tcgen05;
#[cfg(not(arch = "sm80"))]
pub mod tma;
pub mod warp;
#[cfg(arch = "sm90")]
pub mod wgmma;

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
