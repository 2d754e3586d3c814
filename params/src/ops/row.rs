//! What the kernels that normalise, rotate and quantise rows share: `norm_rope`, and the second half of `compress`.

use crate::Divisor;
use crate::arch::Arch;
use crate::kv::{Code, Record, Scale};
use crate::tensor::Rows;

/// Threads in a CTA.
pub const THREADS: u32 = 128;
/// Warps in a CTA.
pub const WARPS: u32 = THREADS / 32;
/// The CTAs that share an SM, which leaves a thread 64 registers.
pub const CTAS_PER_SM: u32 = 8;

/// The channels of a row: 512 or 128. A warp takes 512 at once, as one row or as four.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Width {
    /// A row has 2 to this power of lanes.
    pub lane_bits: u32,
}

impl Width {
    /// Channels in a lane.
    const LANE: u32 = 16;

    /// Of rows with `dim` channels.
    pub const fn new(dim: u32) -> Self {
        Self { lane_bits: (dim / Self::LANE).ilog2() }
    }

    /// Channels in a row.
    pub const fn dim(self) -> u32 {
        Self::LANE << self.lane_bits
    }

    /// The rows that a CTA takes at once.
    pub const fn rows(self) -> u32 {
        THREADS >> self.lane_bits
    }
}

/// The steps between a row's load and its rounding to bf16.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Transform {
    /// The table of [`Rope`](crate::math::rope::Rope). Without one, there are no steps at all.
    pub table: u64,
    /// An optional `f32` for each channel, by which the norm multiplies.
    pub weight: u64,
    /// The table's last row, to which positions are clamped.
    pub last_position: u32,
    /// What the norm adds to the mean square.
    pub eps: f32,
    /// Whether there is an RMS norm.
    pub normalises: bool,
    /// Whether the Hadamard rotation follows, for rows of 128 channels.
    pub hadamard: bool,
}

impl Transform {
    /// The address of the angles of `position`, which may be any value.
    pub fn angles(&self, position: u32) -> u64 {
        let row = ((position as i32).max(0) as u32).min(self.last_position);
        self.table + u64::from(row) * u64::from(4 * crate::math::rope::Rope::CHANNELS)
    }
}

/// Where rows go, and in what format.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// The codes of a row, and then its channels in bf16.
    pub data: Rows,
    /// Its scales.
    pub scales: Rows,
    /// The format of both.
    pub record: Record,
    /// The channels that have codes, with which a row starts; perhaps none.
    pub quantised: u32,
    /// Whether scales are rounded up to a power of two.
    pub pow2_scale: bool,
    /// Whether a row is first rounded as a [`Record::FP4_INDEX`] would round it.
    pub through_fp4: bool,
    /// Whether every row's codes are aligned to 8 bytes. Pages of index keys may be aligned to a word only.
    pub is_aligned: bool,
}

/// The formats for which `norm_rope` has code of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Known {
    /// Records of 584 or 528 bytes.
    Window,
    /// The indexer's quantised queries, or its keys of 132 bytes in aligned pages.
    Index,
}

impl Destination {
    /// Its format, if the kernel for `arch` has code for just that.
    pub fn known(&self, arch: Arch) -> Option<Known> {
        match self.record {
            _ if arch == Arch::Sm80 || self.quantised == 0 => None,
            Record { code: Code::E4m3, scale: Scale::Ue8m0, .. } => Some(Known::Window),
            record => (record == Record::FP8_INDEX && self.is_aligned).then_some(Known::Index),
        }
    }
}

/// The slots of a paged cache.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Slots {
    /// Rows in a page.
    pub page_size: Divisor,
    /// Rows in all pages; below 2^31.
    pub count: u32,
}
