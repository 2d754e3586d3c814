//! The products by `wgmma`, in a loop that suits the tile.

mod coarse;
mod few_rows;
mod four_rows;
mod fp4_decode;
mod linear;
mod precision;
mod product;

use fmha_params::indexer::{IndexArgs, Work};

use super::blocks::Blocks;
use super::queries::{self, Part};
use crate::indexer::topk::pipelines::SHAPE;
use precision::Sizes;

/// Scores a tile's blocks.
pub fn score(args: &IndexArgs, work: &Work, blocks: &mut Blocks) {
    if SHAPE.has_fp8_products() {
        let part = Part::load(args, work, 0);
        let Sizes { coarse_rows, sum } = precision::measure(work, &part);
        let (has_four_rows, of_digits) = (SHAPE.rows() == 4 && work.rows > 2 && coarse_rows == 0, linear::weight(sum));
        part.store(has_four_rows);
        if has_four_rows {
            linear::store_digits(part.thread, of_digits);
            queries::publish();
            return four_rows::score(blocks, of_digits);
        }
        queries::publish();
        if coarse_rows != 0 {
            return coarse::score(blocks, work.rows, coarse_rows, args.heads);
        }
    } else {
        queries::replace(args, work, false);
    }
    match work.rows {
        _ if SHAPE.scorers() == 3 => fp4_decode::score(blocks),
        2.. if !SHAPE.is_decode => few_rows::score::<2>(blocks),
        _ => few_rows::score::<1>(blocks),
    }
}
