//! fmha's GPU kernels.
//!
//! `cargo xtask build` compiles this crate once for each row of [`fmha_params::table`]. So a kernel's tile sizes are
//! plain constants, taken from [`VARIANT`], and `cfg(arch)`, `cfg(family)` and `cfg(converted)` choose its source.
//! Every function is inlined and every loop over registers unrolled; the build fails on a call, a spill or local memory.
//!
//! The compiler does not know which instructions a whole warp must reach together, and may copy one into both arms of a
//! branch. Code near them therefore branches only on values that the warp shares, and otherwise selects or predicates.
#![no_std]
#![feature(abi_ptx, asm_experimental_arch)]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
#![expect(clippy::needless_range_loop, reason = "a register's index says which row and column it holds")]

use fmha_params::table;
use fmha_params::variant::{Arch, Variant};

pub mod epilogue;
pub mod fp8;
pub mod fragment;
pub mod join;
pub mod ptx;
pub mod ring;
pub mod rope;
pub mod schedule;
pub mod scores;
pub mod softmax;
pub mod source;
pub mod tile;

#[cfg(family = "append")]
mod append;
#[cfg(family = "combine")]
mod combine;
#[cfg(family = "decode")]
mod decode;
#[cfg(family = "few")]
mod few;
#[cfg(family = "merge")]
mod merge;
#[cfg(all(arch = "sm100", any(family = "attention", family = "wide_gathered")))]
mod sm100;
#[cfg(family = "mma")]
mod sm80;
#[cfg(arch = "sm90")]
pub mod sm90;

const ARCH: Arch = cfg_select! {
    arch = "sm80" => Arch::Sm80,
    arch = "sm90" => Arch::Sm90,
    arch = "sm100" => Arch::Sm100,
};

/// The kernel that this compilation makes.
pub const VARIANT: Variant = match usize::from_str_radix(env!("FMHA_VARIANT"), 10) {
    Ok(index) => table::variant(ARCH, index),
    Err(_) => panic!("FMHA_VARIANT is an index into the table of kernels"),
};

/// Declares this compilation's entry point. Its arguments come from a plan, which has checked them.
///
/// Tensor maps come first and by reference: TMA must read them in the parameter itself, not in a copy.
#[macro_export]
macro_rules! entry {
    (|$maps:ident: &$maps_type:ty, $args:ident: $args_type:ty| $body:expr) => {
        $crate::entry!(|_maps: $maps_type, $args: $args_type| {
            // SAFETY: the first parameter has that type.
            let $maps: &$maps_type = unsafe { $crate::ptx::grid::first_parameter() };
            $body
        });
    };
    (|$($argument:ident: $type:ty),*| $body:expr) => {
        #[unsafe(export_name = env!("FMHA_KERNEL"))]
        extern "ptx-kernel" fn entry($($argument: $type),*) {
            $body
        }
    };
}
