//! Fused attention for NVIDIA GPUs, with every kernel written in Rust.
//!
//! ```no_run
#![doc = include_str!("../examples/quickstart.rs")]
//! ```
//!
//! A call flows one way:
//!
//! 1. An operation gives shapes and options: [`Problem`] for attention, [`Merge`] to combine results, [`Append`]
//!    to fill a cache, [`NormRope`], [`Compress`] and [`IndexTopk`] for DeepSeek-V4's layer, [`TwoProducts`] to
//!    diagnose a GPU.
//! 2. Its `plan` checks it, chooses kernels and loads them on a [`Device`].
//! 3. [`Plan::run`] takes [`Tensors`], checks them and launches. [`Plan::run_raw`] does so for raw pointers.
//!
//! | Feature | Gives |
//! |---|---|
//! | `cudarc` (default) | the driver, loaded at run time; cudarc's contexts, streams and buffers |
//! | `cust` | the driver, linked; cust's contexts, streams and buffers |
//! | `sim` | a device that runs the shipped kernels on the CPU |

// Some of what drivers share is used only by the CUDA one.
#![cfg_attr(not(any(feature = "cudarc", feature = "cust")), allow(dead_code, unused_imports))]

mod append;
mod arch;
mod attention;
mod bundle;
mod compress;
mod device;
mod driver;
mod error;
mod index_topk;
mod interop;
mod lowering;
mod merge;
mod norm_rope;
mod plan;
mod planner;
mod problem;
pub mod reference;
mod rows;
mod setters;
mod tensors;
mod two_products;

pub use append::Append;
pub use arch::Arch;
pub use compress::Compress;
#[cfg(feature = "sim")]
pub use device::Simulator;
pub use device::{AsStream, Buffer, Device, Graph, Stream};
pub use error::{Error, Result, TensorFault};
pub use half::{bf16, f16};
pub use index_topk::IndexTopk;
pub use merge::Merge;
pub use norm_rope::{NormRope, Quantise};
pub use plan::Plan;
pub use problem::{AlibiSlopes, Bias, Format, Keys, Mask, Pool, Problem, Queries, Selection, SinkBias, limits};
pub use rows::RowTransform;
pub use tensors::{DType, Layout, Memory, Operand, RawTensors, Scalar, Tensors};
pub use two_products::{TwoProducts, WeightsPath};

/// The manual's recipes are this crate's doctests too.
#[cfg(all(doctest, feature = "sim"))]
#[doc = include_str!("../../docs/recipes.md")]
mod recipes {}
