//! How a team holds scores, and how it packs those that beat a bar.
//!
//! Few warps select, so their time is that of their chains of shuffles and barriers. A warp therefore takes several
//! blocks at once, which share those. Scores are integers here, in the order of the `f32` that they stand for. 0 is no
//! key at all.

use core::array::from_fn;

use fmha_params::indexer::{BLOCK, blocks_at_once};

use super::team::Team;
use crate::ptx::{Register, math, warp};

/// The consecutive blocks that a warp takes at once. Those of the team's next warp follow them.
pub const BLOCKS: usize = blocks_at_once(crate::VARIANT.arch) as usize;
/// Their keys.
pub const SPAN: u32 = BLOCKS as u32 * BLOCK;

/// A word for each of a lane's four consecutive keys in each of those blocks.
pub type Words = [[u32; 4]; BLOCKS];

/// The place of the first of those keys in each block, if the warp's keys start at `first`.
pub fn places(team: &Team, first: u32) -> [u32; BLOCKS] {
    from_fn(|block| first + 4 * team.lane + BLOCK * block as u32)
}

/// The best of `scores` and of one more.
pub fn highest(scores: Words, so_far: u32) -> u32 {
    scores.into_iter().fold(so_far, |highest, four| four.into_iter().fold(highest, u32::max))
}

/// Where the keys that beat a bar go, when a warp's are packed in their order.
pub struct Packing {
    scores: Words,
    bar: u32,
    /// For each block a byte: how many the warp has, and how many its earlier lanes have.
    in_blocks: u32,
    in_earlier_lanes: u32,
}

impl Packing {
    /// Of the first so many `blocks`.
    pub fn new(team: &Team, scores: Words, blocks: u32, bar: u32) -> Self {
        // Clamping counts with no predicates, of which there are too few. The compiler must not see that it compares.
        let mut above = bar + 1;
        above.pin();
        let count = |four: [u32; 4]| {
            four.into_iter().fold(bar.wrapping_neg() << 2, |sum, score| sum.wrapping_add(score.max(bar).min(above)))
        };
        let mut own = 0;
        for block in 0..BLOCKS {
            if (block as u32) < blocks {
                own += count(scores[block]) << (8 * block);
                // Or it would count in every block, and select.
                own.pin();
            }
        }
        Self { scores, bar, in_blocks: warp::sum(own), in_earlier_lanes: team.in_earlier_lanes(own) }
    }

    /// How many there are.
    pub fn count(&self) -> u32 {
        (0..BLOCKS).map(|block| byte(self.in_blocks, block)).sum()
    }

    /// Tells `store` of each block and key of this lane whether it is kept, and then its word of the array at `address`.
    pub fn store(&self, address: u32, store: impl Fn(usize, usize, bool, u32)) {
        let mut start = 0;
        for block in 0..BLOCKS {
            if byte(self.in_blocks, block) != 0 {
                let mut word = address + 4 * (start + byte(self.in_earlier_lanes, block));
                for key in 0..4 {
                    let is_kept = self.scores[block][key] > self.bar;
                    store(block, key, is_kept, word);
                    word = if is_kept { word + 4 } else { word };
                }
            }
            start += byte(self.in_blocks, block);
        }
    }
}

fn byte(word: u32, index: usize) -> u32 {
    math::permute_bytes([word, 0], 0x4440 + index as u32)
}
