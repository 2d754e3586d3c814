//! Warps and shared memory of the kernel for sparse KV that uses `mma.sync`.

use crate::arch::Footprint;
use crate::attention::SparseTiling;
use crate::kv::Format;

/// Warps in each role.
pub const TEAM: u32 = 4;
/// Query rows in one matrix product.
pub const GROUP_ROWS: u32 = 8;
/// The most blocks of keys that are buffered.
pub const MOST_STAGES: u32 = 12;
/// Blocks of probabilities that are buffered.
pub const PROB_STAGES: u32 = 2;
/// The room for barriers and for the queue of work.
pub const CONTROL_BYTES: u32 = 1024;

/// Before a block's rows comes a word for each, which says whether it exists.
pub const FLAG_BYTES: u32 = 128;
/// The room for 512 channels of a 16-bit row. Each stride is 32 bytes past a multiple of 128, which spreads rows
/// over the banks and keeps the sectors that copies bring whole.
pub const PLAIN_STRIDE: u32 = 1024 + 32;
/// The room for the other 64 channels of such a row, which follow the block's last.
pub const TAIL_STRIDE: u32 = 128 + 32;
/// The room for an FP8 row. Scales that a pool keeps apart follow its channels.
pub const FP8_STRIDE: u32 = 640 + 32;

/// What the kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Query rows in a tile: 8, 16 or 32.
    pub rows: u32,
    /// Keys in a block: 16 or 32.
    pub keys: u32,
    /// All the shared memory of a CTA. What the other buffers leave of it holds keys.
    pub shared_bytes: u32,
    /// Whether it reads V4.1's records, and so only rows of 512 channels.
    pub reads_v41: bool,
}

impl Shape {
    /// The size of a block of `f32` scores or probabilities.
    pub const fn score_bytes(self) -> u32 {
        4 * self.rows * self.keys
    }

    /// The size of a block of probabilities, with each row's factor and a note after it.
    pub const fn prob_bytes(self) -> u32 {
        self.score_bytes() + 4 * 32 + 16
    }

    /// Blocks of scores that are buffered.
    pub const fn score_stages(self) -> u32 {
        if self.rows < 32 { 2 } else { 1 }
    }

    /// Where the probabilities lie. Each QK warp's share of the scores comes before them, and the control before that.
    pub const fn probs_offset(self) -> u32 {
        CONTROL_BYTES + self.score_stages() * TEAM * self.score_bytes()
    }

    /// Where the keys lie.
    pub const fn keys_offset(self) -> u32 {
        (self.probs_offset() + PROB_STAGES * self.prob_bytes()).next_multiple_of(128)
    }

    /// The size of a block of keys with `dim` channels.
    pub const fn stage_bytes(self, format: Format, dim: u32) -> u32 {
        let plain = PLAIN_STRIDE + if dim > 512 { TAIL_STRIDE } else { 0 };
        FLAG_BYTES + self.keys * if matches!(format, Format::Plain) { plain } else { FP8_STRIDE }
    }

    /// A team for each of the four roles.
    pub const fn footprint(self) -> Footprint {
        assert!(self.keys_offset() + 2 * self.stage_bytes(Format::Plain, 576) <= self.shared_bytes);
        Footprint { threads: 32 * 4 * TEAM, shared_bytes: self.shared_bytes, ctas_per_sm: 1 }
    }

    /// What it can do.
    pub const fn sparse_tiling(self) -> SparseTiling {
        SparseTiling {
            qk_dim: if self.reads_v41 { 512 } else { 576 },
            rows: self.rows,
            keys: self.keys,
            takes_maps: false,
            plain_clocks: Some(self.keys * (30 + self.rows)),
            fp8_clocks: Some(self.keys * (38 + self.rows * 3 / 2) * (1 + self.reads_v41 as u32)),
            tile_clocks: 1000 + 60 * self.rows + if self.reads_v41 { 9000 } else { 0 },
        }
    }
}
