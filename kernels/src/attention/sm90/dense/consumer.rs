//! The warpgroup that owns one [`SubTile`], on its way through the tiles.
//!
//! The pipeline does not drain between tiles: the last `P V` of one goes with the first scores of the next. Only a
//! sub-tile that leaves a tile before the others does drain, and it stores its output while they finish.

use fmha_params::attention::Args;
use fmha_params::kv::tma::Maps;

use super::block_range::BlockRange;
use super::config::{Rings, TILING};
use super::subtile::SubTile;
use crate::math::softmax::Rescale;

/// The whole role.
pub fn run(maps: &Maps, args: &Args, rings: Rings, index: u32) {
    let (mut works, mut queries) = (rings.works.consumer(), rings.queries.stage(index).consumer());
    let mut subtile = SubTile::new(maps, args, rings, index);
    let (mut block, mut range) = (0, BlockRange::none(rings.works.held_at(0)));
    loop {
        while range.plain.contains(block) {
            if TILING.modifiers {
                block = subtile.folded_steps(&range, block);
                continue;
            }
            let rescale = subtile.plain_step(&range);
            subtile.rescale(rescale);
            block += 1;
        }
        let (has_probs, mut ending, mut left_out) = (range.exists(), None, 0);
        if block >= range.end {
            if has_probs {
                (ending, left_out) = (Some((range.work, subtile.finish_rows(&range))), range.blocks_left_out());
            }
            (block, range) = match left_out {
                0 => BlockRange::wait(args, index, &mut works, &mut queries),
                _ => (0, BlockRange::none(range.work)),
            };
        }
        let mut rescale = Rescale::NONE;
        if range.exists() {
            rescale = match TILING.modifiers {
                true => subtile.modified_step(&range, block, has_probs),
                false => subtile.step(&range, block, has_probs),
            };
        } else if has_probs {
            subtile.drain(left_out);
        }
        match ending {
            Some((work, stats)) => subtile.store(work, stats),
            None => subtile.rescale(rescale),
        }
        if !range.exists() && left_out == 0 {
            return subtile.end();
        }
        block += 1;
    }
}
