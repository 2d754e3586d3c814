//! Quantised rows, which need no buffer of their own.
//!
//! The 64 codes of a row's slab are copied to one half of the 128 bytes that they will fill, and widened there by four
//! threads of one warp. The scales of a row's side wait in the other half of its first slab.

use fmha_params::attention::sm90::mla::KEYS;
use fmha_params::pipeline::layout::ROW_BYTES;

use super::rows::SLAB_BYTES;
use crate::attention::sm90::mla::thread::Thread;
use crate::pipeline::tile::Tile;
use crate::ptx::{shared, warp};

/// Where this lane copies its 16 bytes of the first slab of `tile`. Four lanes copy a slab's width of a row.
pub fn landing<const WIDTH: u32>(tile: Tile<KEYS, WIDTH>) -> u32 {
    // Where it can see this sum, the assembler makes an illegal instruction of the copy.
    warp::from_lane(bytes_at(tile, warp::lane() / 4) + 16 * (warp::lane() % 4), warp::lane())
}

/// Where a row's scales go, which take at most `bytes`.
pub fn scales_at(half: Tile<KEYS, 256>, row: u32, bytes: u32) -> u32 {
    half.slab_row(0, row) + (1 - row % 2) * 64 + row / 2 % 4 * bytes
}

/// A row's codes stay together, or else each 16 would be fetched on their own. Neighbouring rows use different banks.
fn bytes_at<const WIDTH: u32>(tile: Tile<KEYS, WIDTH>, row: u32) -> u32 {
    tile.slab_row(0, row) + row % 2 * 64
}

/// A thread's *pieces* of a tile: 16 channels of each slab, of its two rows in turn.
#[derive(Clone, Copy)]
pub struct Pieces {
    from: u32,
    to: [u32; 2],
}

impl Pieces {
    /// Those that lie in the thread's `chunk` of 16 bytes.
    pub fn new<const WIDTH: u32>(tile: Tile<KEYS, WIDTH>, thread: Thread, chunk: u32) -> Self {
        let row = thread.rows()[0];
        Self {
            from: bytes_at(tile, row) + 16 * chunk,
            to: [0, 8].map(|column| tile.element(row, 16 * thread.in_quad() + column)),
        }
    }

    /// The same pieces of the tile that lies so many `bytes` further on.
    #[cfg(family = "sm90_mla")]
    pub fn further(self, bytes: u32) -> Self {
        Self { from: self.from + bytes, to: self.to.map(|to| to + bytes) }
    }

    /// The distance of a piece from the first.
    pub fn offset(piece: usize) -> u32 {
        piece as u32 / 2 * SLAB_BYTES + piece as u32 % 2 * 8 * ROW_BYTES
    }

    pub fn load(self, piece: usize) -> [u32; 4] {
        shared::load_words(self.from + Self::offset(piece))
    }

    /// Replaces the pieces of some `slabs`, up to `MOST`, by what `decode` makes of them. The first few have been loaded `ahead`,
    /// as a load takes long beside the tensor cores.
    pub fn widen<const MOST: usize, const AHEAD: usize>(
        self,
        mut ahead: [[u32; 4]; AHEAD],
        slabs: u32,
        decode: impl Fn(usize, [u32; 4]) -> [u32; 8],
    ) {
        for piece in 0..2 * MOST {
            if piece as u32 / 2 == slabs {
                return;
            }
            let [a, b, c, d, e, f, g, h] = decode(piece, ahead[piece % AHEAD]);
            if piece + AHEAD < 2 * MOST {
                ahead[piece % AHEAD] = self.load(piece + AHEAD);
            }
            // The other lanes have loaded what this one overwrites.
            warp::sync();
            shared::store_words_if(true, self.to[0] + Self::offset(piece), [a, b, c, d]);
            shared::store_words_if(true, self.to[1] + Self::offset(piece), [e, f, g, h]);
        }
    }
}
