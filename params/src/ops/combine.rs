//! How the rows of split tiles are dealt to the threads of the combine kernel.

use crate::Span;
use crate::attention::Args;
use crate::pipeline::{Schedule, SplitTile};

/// That kernel's time is the latency of its loads. So a thread asks for all that it needs at once, and a row of many
/// partials is shared by several *groups* of a warp's lanes.
///
/// A tile's output is cut into *elements*, each some channels of one row. Every [`SplitTile`] has the same number of
/// warps, and the warps of a tile's records divide its elements between them.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CombineGrid {
    /// Whether an element has [`Self::WIDE`] channels rather than [`Self::NARROW`], as tiles are large.
    pub is_wide: bool,
    /// Whether a row's partials must be taken in order by one thread, as segments are, for the same bits.
    is_ordered: bool,
    /// A row has 2 to this power elements.
    width: u32,
    /// A record has 2 to this power warps.
    warps: u32,
    /// The CTAs to launch.
    pub ctas: u32,
}

/// What one thread combines of a tile.
#[derive(Clone, Copy, Debug)]
pub struct Portion {
    /// The first elements of its warp's turns. In each turn it takes the element `offset` further on.
    pub turns: Span,
    /// See `turns`.
    pub offset: u32,
    /// The lanes in a group, and so the elements of a turn.
    pub lanes: u32,
    /// The partials that its group takes.
    pub partials: Span,
    /// Whether it is in the group that stores the result.
    pub stores: bool,
}

impl CombineGrid {
    /// Threads in a CTA.
    pub const THREADS: u32 = 128;
    /// Partials that a thread loads at once.
    pub const BATCH: u32 = 4;
    /// The channels of an element.
    pub const NARROW: u32 = 4;
    /// The same, in large tiles.
    pub const WIDE: u32 = 16;
    /// As many as fit on an SM.
    pub const CTAS_PER_SM: u32 = 4;
    const WARPS: u32 = Self::THREADS / 32;
    const USUAL_WARPS: u32 = 16;

    /// For a `schedule` with rows of `dim` channels, in a number of CTAs that lies within these bounds. `is_ordered` is for
    /// batch-invariant calls.
    pub fn new(schedule: &Schedule, dim: u32, [least, most]: [u32; 2], is_ordered: bool) -> Self {
        let workspace = &schedule.workspace;
        // One CTA for each record can wait beside the attention kernel. Any others start only when that ends.
        let is_even = !schedule.is_planned && schedule.run.splits > 1;
        let records = if is_even { 1 << (schedule.run.splits - 1).ilog2() } else { 1 };
        let is_wide = workspace.tile_rows * dim > records * Self::THREADS * Self::NARROW;
        let width = log2_up(dim.div_ceil(if is_wide { Self::WIDE } else { Self::NARROW }));
        // Each turn of a warp costs a latency, so few records get all the warps that run at once.
        let affordable = (most * Self::WARPS / workspace.records.max(1)).max(Self::USUAL_WARPS).min(most * Self::WARPS);
        let warps = log2_up((workspace.tile_rows << width).div_ceil(32))
            .min(if is_wide { affordable } else { Self::WARPS }.ilog2());
        let (wanted, step) = (
            (u64::from(workspace.records) << warps).div_ceil(Self::WARPS.into()),
            (1u32 << warps).div_ceil(Self::WARPS),
        );
        let ctas = (wanted.clamp(least.into(), most.into()) as u32).next_multiple_of(step).min(most / step * step);
        Self { is_wide, is_ordered, width, warps, ctas }
    }

    /// The first record of a `warp` of the grid, and the distance to its next.
    pub fn records(self, warp: u32) -> [u32; 2] {
        [warp, self.ctas * Self::WARPS].map(|warps| warps >> self.warps)
    }

    /// The portion of one `lane` of that warp, for a `record` of a tile that has so many `rows`.
    pub fn portion(self, record: &SplitTile, rows: u32, warp: u32, lane: u32) -> Portion {
        let (elements, count) = (rows << self.width, record.count);
        // Powers of two spare a division, at the price of some idle warps.
        let each = log2_up(elements).saturating_sub(count.saturating_sub(1).max(1).ilog2() + self.warps);
        let useful = if self.is_ordered { 0 } else { log2_up(count.div_ceil(Self::BATCH)) };
        let groups = 5u32.saturating_sub(each).min(useful);
        let (lanes, each) = (32 >> groups, each.max(5 - groups));
        let number = (u64::from(record.index) << self.warps) + u64::from(warp & ((1 << self.warps) - 1));
        let first = (number << each).min(elements.into()) as u32;
        let (group, share) = (lane >> (5 - groups), (count.saturating_sub(1) >> groups) + 1);
        Portion {
            turns: Span::new(first, elements.min(first + (1 << each))),
            offset: lane & (lanes - 1),
            lanes,
            partials: Span::new(group * share, count.min((group + 1).saturating_mul(share))),
            stores: group == 0,
        }
    }

    /// The row of an `element`, and the first of its channels, which may lie past the row's end.
    pub fn place(self, element: u32) -> [u32; 2] {
        [element >> self.width, (4 * element) & (self.stride() - 1)]
    }

    /// The distance from four of an element's channels to its next four.
    pub fn stride(self) -> u32 {
        4 << self.width
    }
}

/// A record is nonsense only if two runs share the workspace at once, but even that must not lead outside the tensors.
pub fn is_sane(args: &Args, tile: &SplitTile) -> bool {
    let (Args { batch, schedule, .. }, [outer, token, head]) = (args, tile.place);
    let (heads, outers) =
        (schedule.head_tiles * schedule.tile_heads, if batch.cu_seqlens_q == 0 { batch.size } else { 1 });
    let has_tokens =
        (token <= batch.q_tokens) & (tile.tokens <= batch.q_tokens.wrapping_sub(token).min(schedule.tile_tokens));
    let has_heads = (head <= heads - schedule.tile_heads) & (tile.kv_head.saturating_mul(schedule.group) < heads);
    let ([first, second], room) = (tile.first_rows.map(u64::from), u64::from(schedule.workspace.partial_rows));
    let last = second + u64::from(tile.count.saturating_sub(2)) * u64::from(tile.stride);
    let has_rows = first.max(last).saturating_add(u64::from(tile.tokens) * u64::from(schedule.tile_heads)) <= room;
    (outer < outers) & has_tokens & has_heads & has_rows & (u64::from(tile.count) <= room)
}

fn log2_up(number: u32) -> u32 {
    32 - number.saturating_sub(1).leading_zeros()
}
