//! A warpgroup's output, through shared memory and TMA.

use crate::epilogue::stage_quad;
use crate::ptx::cta::{self, NamedBarrier};
use crate::ptx::shared;
use crate::ptx::tma::{self, Map};
use crate::tile::Tile;

/// Stores an accumulator by way of `tile`, each slab at its `coordinates` in `map`.
/// Before the kernel ends, the warpgroup must call [`tma::wait_for_stores`].
pub fn store<const DIM: u32, const N: usize>(
    output: &[f32; N],
    tile: Tile<64, DIM>,
    warpgroup: NamedBarrier<128>,
    map: Map,
    coordinates: impl Fn(u32) -> [u32; 4],
) {
    tma::wait_for_stores();
    warpgroup.sync();
    stage_quad(output, tile, cta::thread() / 32 % 4 * 16);
    shared::fence_for_async();
    warpgroup.sync();
    for slab in 0..Tile::<64, DIM>::SLABS {
        map.store_if(cta::thread().is_multiple_of(128), coordinates(slab), tile.slab_row(slab, 0));
    }
    tma::commit_stores();
}
