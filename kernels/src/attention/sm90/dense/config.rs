//! This compilation's tile sizes and barriers, and what passes between the warps.

use fmha_params::attention::sm90::dense::{CONTROL_BYTES, SharedPlan, copier_warps};
use fmha_params::attention::{Source, Tiling};

use crate::kv::rings;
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
    (1, true) => (40, 216, KEPT),
    (_, true) => (40, 208, 56),
};
/// Whether the tile scheduler has a warp to itself, as 32 registers are too few to load Q too.
pub const HAS_SCHEDULER_WARP: bool = SUBTILES > 2;
/// In place of a count: the thread keeps what it starts with.
pub const KEPT: u32 = 0;
/// Two warpgroups can each have all the registers that a thread can.
pub const TRADES_REGISTERS: bool = SUBTILES > 1 || IS_CONVERTED;

pub type QueryTile = Tile<64, { TILING.qk_dim }>;
pub type KeyTile = Tile<KEYS, { TILING.qk_dim }>;
pub type ValueTile = Tile<KEYS, { TILING.v_dim }>;

/// When K is V, only the `values` end gives a stage back.
pub type Rings = rings::Rings<QueryTile, KeyTile, ValueTile>;
const _: () = assert!(rings::control_bytes(TILING) <= CONTROL_BYTES);

crate::named_barriers! {
    /// Ping-pong: a warpgroup waits here for its turn to issue MMAs, which the one before it passes on.
    PING_PONG[SUBTILES]: 256;
    /// A warpgroup stages its output.
    EPILOGUE[SUBTILES]: 128;
}
