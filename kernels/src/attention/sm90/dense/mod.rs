//! Hopper attention over dense, ragged or paged KV, for heads of up to 256 channels: a persistent, warp-specialised
//! kernel with ping-pong between its warpgroups.
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 | [`producer`]: loads Q. With one sub-tile it runs the tile scheduler, and with more it finds the [blocks](block_range) of each | `queries` | `works` |
//! | 1 | loads K | `keys` | `works` |
//! | 2 | loads V | `values` | `works` |
//! | 3 | with one sub-tile, the [PDL prefetch](crate::kv::prefetch); with more, the tile scheduler | L2, or `works` | |
//! | 4 to 7, 8 to 11, ... | [`consumer`]: a warpgroup for each sub-tile of Q | the output | all four rings |
//! | after those | for FP8, small pages or a transposed V, copy K and V in place of warps 1 and 2, or dequantise what those have loaded | `keys`, `values` | `works` |
//!
//! With FP8 products the roles are those of `fp8`.
//!
//! | | |
//! |---|---|
//! | Shared memory | Q, the stages of K and of V, the staged output, and perhaps a staged bias: [`SharedPlan`](fmha_params::attention::sm90::dense::SharedPlan) |
//! | Barriers | a pair of mbarriers for each stage of the [`Rings`](config::Rings); `PING_PONG` and `EPILOGUE` for each sub-tile: [`config`] |

#[cfg(not(fp8_products))]
mod block_range;
mod config;
#[cfg(not(fp8_products))]
mod consumer;
#[cfg(not(fp8_products))]
mod entry;
#[cfg(fp8_products)]
mod fp8;
mod output;
#[cfg(not(fp8_products))]
mod producer;
mod queries;
#[cfg(not(fp8_products))]
mod staged_bias;
#[cfg(not(fp8_products))]
mod subtile;
