//! Hopper: TMA loads, and `wgmma` products issued by whole warpgroups.

#[cfg(family = "attention")]
mod attention;
pub mod mma;
pub mod output;
#[cfg(family = "transposed")]
mod transposed;
#[cfg(any(family = "wide", family = "wide_gathered"))]
mod wide;
