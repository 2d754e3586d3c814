//! The workspace, in which the parts of a split row leave their keys to the merge.

use super::{BLOCK, Tiles, Work};
use crate::divide;

/// A tile whose keys go on past the CTA in which they start.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Split {
    /// Its sequence.
    pub sequence: u32,
    /// Its first token.
    pub token: u32,
    /// Its rows; 0 if the CTA has no such tile.
    pub rows: u32,
    /// The entries of all parts of a row: a multiple of four chunks.
    pub len: u32,
    /// 1 if each part has listed its best keys, and 0 if they have left the scores of all.
    pub has_indices: u32,
    padding: [u32; 3],
}

/// One CTA's part of such a tile.
pub struct Part {
    /// The tile.
    pub split: Split,
    /// The CTA in which it starts.
    pub owner: u32,
    /// The part's first entry.
    pub first: u32,
}

/// The workspace: a [`Split`] for each CTA, and then the *lists* of each row of a tile.
///
/// A list is an array of scores, in which 0 is no key, one of the best score of each chunk, and one of indices. A long
/// part leaves its best `topk` keys there, and a short one the scores of all, which need no indices. The lists of a tile's
/// parts follow each other from the room of its owner on. Each CTA has room for two, of a tile that it starts and of one
/// that the next CTA ends. So the size does not depend on the batch or its lengths.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Lists {
    /// Its start.
    pub address: u64,
    /// CTAs of the kernel that scores.
    pub ctas: u32,
    /// Rows in a tile.
    pub rows: u32,
    /// The entries of a long part: a multiple of four chunks.
    pub entries: u32,
    /// The most blocks in the share of a CTA whose parts are short.
    pub short: u32,
}

impl Lists {
    /// Entries in a chunk.
    pub const CHUNK: u32 = 16;

    /// That of so many CTAs, at address 0.
    pub fn new(ctas: u32, rows: u32, topk: u32) -> Self {
        // A part's own selection delays the merge, and is worth it only if it drops most keys.
        let short = (16 * topk).min(16_384 / rows.max(2)).div_ceil(BLOCK);
        Self { address: 0, ctas, rows, entries: topk.next_multiple_of(4 * Self::CHUNK), short }
    }

    /// Its size.
    pub fn bytes(self) -> u64 {
        self.of(0, self.rows)[0] - self.address
    }

    /// The address of a CTA's [`Split`].
    pub fn split(self, cta: u32) -> u64 {
        self.address + u64::from(cta) * size_of::<Split>() as u64
    }

    /// What `work`, whose tile is split, is to `cta`.
    pub fn part(self, tiles: &Tiles, work: &Work, cta: u32) -> Part {
        let (blocks, (owner, before)) = (tiles.keys(work).div_ceil(BLOCK), divide(work.start, work.share));
        let has_indices = work.share > self.short;
        let [first, len] = match has_indices {
            true => [cta - owner, divide(before + blocks - 1, work.share).0 + 1].map(|parts| parts * self.entries),
            false => [work.blocks.start * BLOCK, blocks * BLOCK],
        };
        let Work { sequence, token, rows, .. } = *work;
        Part {
            split: Split { sequence, token, rows, len, has_indices: has_indices.into(), padding: [0; 3] },
            owner,
            first,
        }
    }

    /// The addresses of the scores, the maxima and the indices of a `row` of the tile that starts in `owner`.
    pub fn of(self, owner: u32, row: u32) -> [u64; 3] {
        // The bytes of a CTA in each array. Those of all CTAs and rows are far below 2^32.
        let (scores, indices) = (8 * self.short * BLOCK, 8 * self.entries);
        let maxima = scores / Self::CHUNK;
        let offsets =
            [owner * scores, self.ctas * scores + owner * maxima, self.ctas * (scores + maxima) + owner * indices];
        offsets.map(|offset| self.split(self.ctas) + u64::from(row * self.ctas * (scores + maxima + indices) + offset))
    }

    /// The same from entry `first` on, which starts a chunk.
    pub fn entries_from(self, owner: u32, row: u32, first: u32) -> [u64; 3] {
        let [scores, maxima, indices] = self.of(owner, row);
        [scores + u64::from(4 * first), maxima + u64::from(first / Self::CHUNK * 4), indices + u64::from(4 * first)]
    }
}
