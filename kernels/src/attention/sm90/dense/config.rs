//! This compilation's tile sizes and barriers, and what passes between the warps.

#![cfg_attr(fp8_products, expect(dead_code, reason = "those kernels have roles of their own"))]

use fmha_params::attention::sm90::dense::{CONTROL_BYTES, SharedPlan, copier_warps};
use fmha_params::attention::{Source, Tiling};
use fmha_params::pipeline::Work;

use crate::kv::rings;
use crate::pipeline::ring::STAGE_BARRIER_BYTES;
use crate::pipeline::tile::Tile;

pub const TILING: Tiling = crate::VARIANT.family.tiling().unwrap();
pub const PLAN: SharedPlan = SharedPlan::new(TILING);
pub const SUBTILES: u32 = TILING.subtiles;
pub const KEYS: u32 = TILING.keys;
pub const IS_CONVERTED: bool = matches!(TILING.source, Source::Converted);
/// The warps that fill a stage of K or V.
pub const LOADERS: u32 = if IS_CONVERTED { copier_warps(TILING) } else { 1 };

/// Whether a kernel for score modifiers folds the softcap too. At D 64 that loop spills.
pub const FOLDS_SOFTCAP: bool = TILING.v_dim > 64;

/// Registers for a thread that loads, one that computes and one that copies.
pub const REGISTERS: (u32, u32, u32) = match (SUBTILES, IS_CONVERTED) {
    (3, _) => (32, 160, KEPT),
    (_, false) => (40, 232, KEPT),
    (1, true) if TILING.v_dim > 128 => (56, 240, KEPT),
    (1, true) => (56, 232, 112),
    (_, true) => (40, 208, 56),
};
/// Whether the tile scheduler has a warp to itself. The warp that loads Q then has time to find each sub-tile's blocks,
/// while the tensor cores would wait for a warpgroup that did so.
pub const HAS_SCHEDULER_WARP: bool = SUBTILES > 1;
/// In place of a count: the thread keeps what it starts with.
pub const KEPT: u32 = 0;
/// Two warpgroups can each have all the registers that a thread can.
pub const TRADES_REGISTERS: bool = SUBTILES > 1 || IS_CONVERTED;

pub type QueryTile = Tile<64, { TILING.stored_columns() }>;
pub type KeyTile = Tile<KEYS, { TILING.stored_columns() }>;
#[cfg(not(fp8_products))]
pub type ValueTile = Tile<KEYS, { TILING.v_dim }>;
/// V's transpose: a row of e4m3 keys for each channel.
#[cfg(fp8_products)]
pub type ValueTile = Tile<{ TILING.v_dim }, { KEYS / 2 }>;

/// When K is V, only the `values` end gives a stage back.
pub type Rings = rings::Rings<QueryTile, KeyTile, ValueTile>;
/// How far behind a stage's barriers lies the one on which TMA's e4m3 rows land, in a converted kernel.
pub const LANDED: u32 = rings::control_bytes(TILING);
/// How far behind the barriers of its Q lies a sub-tile's range of blocks: past all barriers and the queue of work.
pub const RANGES: u32 = if IS_CONVERTED { 2 * LANDED - size_of::<[Work; 4]>() as u32 } else { LANDED };
const _: () = assert!(RANGES + (4 + 2 * SUBTILES) * STAGE_BARRIER_BYTES <= CONTROL_BYTES);

crate::named_barriers! {
    /// Ping-pong: a warpgroup waits here for its turn to issue MMAs, which the one before it passes on.
    PING_PONG[SUBTILES]: 256;
    /// A warpgroup stages its output.
    EPILOGUE[SUBTILES]: 128;
}
