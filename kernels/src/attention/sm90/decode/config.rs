//! This compilation's tile sizes and barriers, and what passes between the warps.

use fmha_params::attention::sm90::decode::{
    CONTROL_BYTES, GROUP_ROWS, SharedPlan, part_bytes, registers, team, warp_bytes,
};
use fmha_params::attention::{Source, Tiling};

use crate::kv::rings;
use crate::pipeline::tile::Tile;
use crate::ptx::shared;

pub const TILING: Tiling = crate::VARIANT.family.tiling().unwrap();
pub const PLAN: SharedPlan = SharedPlan::new(TILING);
pub const KEYS: u32 = TILING.keys;
pub const DIM: u32 = TILING.qk_dim;
/// The warps that compute, each with its own keys of every block.
pub const TEAM: u32 = team(TILING);
pub const REGISTERS: [u32; 2] = registers(TILING);
pub const IS_FP8: bool = matches!(TILING.source, Source::Fp8);
/// The groups of rows in a tile. A lane holds the scores of one row of each.
pub const GROUPS: usize = (TILING.subtile_rows / GROUP_ROWS) as usize;
/// Steps of 16 channels.
pub const STEPS: usize = DIM as usize / 16;

pub type QueryTile = Tile<{ TILING.subtile_rows }, DIM>;
/// A block of K or of V, as it is stored.
pub type Block = Tile<KEYS, { TILING.stored_columns() }>;

pub type Rings = rings::Rings<QueryTile, Block, Block>;
const _: () = assert!(rings::control_bytes(TILING) <= CONTROL_BYTES);

crate::named_barriers! {
    /// The rings are set up. All but the first warp wait for that.
    STARTED[1]: 32 * (3 + TEAM);
    CONSUMERS[1]: 32 * TEAM;
}

/// The address of warp `member`'s part of a `row` of some group. The statistics follow the last channel.
pub fn part(member: u32, row: u32) -> u32 {
    shared::base() + PLAN.parts + member * warp_bytes(TILING) + row * part_bytes(TILING)
}
