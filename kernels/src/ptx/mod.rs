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

// The assembler's copies of the indexer's small loops would be a fifth of its code.
#[cfg(any(family = "index_topk", family = "index_merge"))]
core::arch::global_asm!(".pragma \"nounroll\";");

pub mod barrier;
#[cfg(not(arch = "sm80"))]
pub mod cluster;
pub mod copy;
pub mod cta;
mod entry;
pub mod global;
pub mod grid;
pub mod math;
pub mod mma;
pub mod pdl;
mod register;
pub mod shared;
#[cfg(arch = "sm100")]
pub mod tcgen05;
#[cfg(not(arch = "sm80"))]
pub mod tma;
pub mod warp;
#[cfg(arch = "sm90")]
pub mod wgmma;
#[cfg(arch = "sm90")]
pub mod wgmma_e4m3;

pub use register::{Register, keep_rolled, pin};
