//! The plan kernel: from the lengths on the device to a [`Run`] for each sequence.
//!
//! It serves sequences with many queries, whose tiles are dealt out whole so that neighbours find their keys in L2. It
//! puts the sequences with the longest tiles first, and splits those that would otherwise finish after the rest.
//! Decodes among them form a queue of their own, with which a share of the CTAs starts.

pub use crate::pipeline::FEW_QUERIES;
use crate::pipeline::{Call, Header, Order, Queue, Run, TokenTile, Workspace};
use crate::tensor::Memory;
use crate::{Span, divide};

/// Threads in its one CTA.
pub const THREADS: u32 = 256;
/// Its shared memory: a few words for each warp.
pub const SHARED_BYTES: u32 = 16 * THREADS / 32;

/// The threads that plan together: a CTA on the GPU, a single thread in tests.
pub trait Team: Memory {
    /// How many they are.
    const THREADS: u32;
    /// This thread's number among them.
    fn thread(self) -> u32;
    /// The sum of `value` over all threads, the same in each.
    fn sum(self, value: f32) -> f32;
    /// The sums of `values` over the threads before this one, and over all.
    fn scan<const N: usize>(self, values: [u32; N]) -> [[u32; N]; 2];
    /// Stores `value` in the threads with `condition`.
    ///
    /// # Safety
    /// In those, `address` is the place of a `T` in the workspace.
    unsafe fn write_if<T: Copy>(self, condition: bool, address: u64, value: T);
}

/// What the plan kernel knows of the attention kernel. Costs are in blocks of keys.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PlanArgs {
    /// Keys in a block.
    pub keys: u32,
    /// Its CTAs.
    pub ctas: u32,
    /// The splits of every tile if the caller has fixed them, or else 0.
    pub fixed_splits: u32,
    /// The blocks of one KV head that L2 holds.
    pub cached_blocks: u32,
    /// What a tile costs beside its blocks.
    pub tile_cost: f32,
    /// What it costs to write and combine a partial of a full tile.
    pub split_cost: f32,
    /// The CTAs that start with decode, over its fair share. Below 1, some of it is left to even out prefill's end.
    pub decode_share: f32,
}

/// The items of decode are at most this part of a CTA's share, but have no fewer blocks than this.
const DECODE_ITEM: (f32, u32) = (0.25, 4);
/// Decodes, and then the other sequences, are sorted into this many classes, each with tiles half as long as the one before.
const CLASSES: u32 = 4;
/// How many counts of splits are tried, from the least that could do.
const TRIES: u32 = 6;
/// The cost of the whole call, in the fixed point in which costs are summed.
const WHOLE: f32 = (1 << 24) as f32;

/// Where the host has numbered the tiles, all that is left is to clear the counter. A memset would take longer, as the
/// attention kernel could not start under it.
pub fn clear(workspace: &Workspace, team: impl Team) {
    // SAFETY: the workspace starts with a header.
    unsafe { team.write_if(team.thread() == 0, workspace.address, Header::default()) };
}

/// Writes the runs and the [`Header`].
pub fn plan<T: Team>(call: &impl Call, args: &PlanArgs, team: T) {
    let (schedule, steps) = (call.schedule(), call.sequences().div_ceil(T::THREADS));
    let measure = |step: u32| Sequence::measure(call, args, step * T::THREADS + team.thread(), team);
    // Most batches take one step, and are measured once.
    let first = measure(0);
    let sequence = |step: u32| if step == 0 { first } else { measure(step) };
    let total = team.sum((0..steps).fold(0.0, |sum, step| sum + sequence(step).cost)).max(1.0);
    let share = total / args.ctas as f32;
    let own = (0..steps).fold(0u32, |bits, step| bits | 1 << sequence(step).class(share));
    // Each half of a word counts the threads that have one class.
    let [_, counts] = team.scan([0, 1, 2, 3].map(|class| (own >> class & 1) | (own >> (CLASSES + class) & 1) << 16));
    let exists = |class: u32| counts[(class % CLASSES) as usize] >> (class / CLASSES * 16) & 0xFFFF != 0;
    let mut classes = (0..2 * CLASSES).fold(0u32, |bits, class| bits | u32::from(exists(class)) << class);

    // What has been planned so far.
    let (mut cost, mut sums, mut decode_cost, mut decode_items) = (0u32, [0u32; 4], 0, 0);
    while classes != 0 {
        for step in 0..steps {
            let own = sequence(step);
            let is_taken = own.class(share) == classes.trailing_zeros();
            let [[earlier], [all]] = team.scan([if is_taken { (own.cost / total * WHOLE) as u32 } else { 0 }]);
            let splits = own.splits(call, args, total, (cost - decode_cost + earlier) as f32 / WHOLE * share);
            let (items, records) = (own.tiles.wrapping_mul(splits), own.tiles.wrapping_mul(splits - 1));
            let rows = if splits > 1 { items.wrapping_mul(own.rows) } else { 0 };
            let [earlier, added] = team.scan(if is_taken { [1, items, rows, records] } else { [0; 4] });
            let [index, first_item, first_row, first_record] =
                core::array::from_fn(|i| sums[i].wrapping_add(earlier[i]));
            let mut run = Run {
                end: first_item.wrapping_add(items),
                sequences: Span::new(own.index, own.index + 1),
                token_tiles: own.token_tiles,
                splits,
                section: 0,
                first_row,
                first_record,
            };
            run.section = schedule.section(&run, divide(args.cached_blocks, own.longest).0, args.ctas);
            // SAFETY: the workspace has a run for each sequence, and each is taken once.
            unsafe { team.write_if(is_taken, schedule.workspace.run_at(index), run) };
            (cost, sums) = (cost + all, core::array::from_fn(|i| sums[i].wrapping_add(added[i])));
        }
        if classes.trailing_zeros() < CLASSES {
            (decode_cost, decode_items) = (cost, sums[1]);
        }
        classes &= classes - 1;
    }
    let part = if decode_items == sums[1] { 1.0 } else { args.decode_share * decode_cost as f32 / WHOLE };
    let decode_ctas = ((part * args.ctas as f32) as u32).clamp(1, args.ctas.max(1)).min(decode_items);
    // Every CTA takes one turn in vain at each queue, unless the item that it starts with does not exist.
    let others = args.ctas.wrapping_sub(decode_ctas);
    let queues = [
        Queue { first: decode_ctas, last_turn: decode_items.wrapping_add(others).wrapping_sub(1) },
        Queue {
            first: decode_items.wrapping_add(others),
            last_turn: sums[1].wrapping_sub(decode_items).wrapping_add(decode_ctas).wrapping_sub(1),
        },
    ];
    let header = Header { runs: sums[0], records: sums[3], decode_items, decode_ctas, queues, ..Header::default() };
    // SAFETY: the workspace starts with a header.
    unsafe { team.write_if(team.thread() == 0, schedule.workspace.address, header) };
}

#[derive(Clone, Copy)]
struct Sequence {
    index: u32,
    token_tiles: u32,
    /// Over all head tiles.
    tiles: u32,
    /// The rows of each.
    rows: u32,
    /// The blocks of its first tile, which is the shortest and the last to be dealt out.
    shortest: u32,
    /// The most blocks of any.
    longest: u32,
    cost: f32,
    is_decode: bool,
}

impl Sequence {
    fn measure(call: &impl Call, args: &PlanArgs, index: u32, memory: impl Memory) -> Self {
        let (schedule, all) = (call.schedule(), TokenTile::all(call, index, memory));
        let (token_tiles, longest) = (all.count(schedule), call.most_blocks(&all, args.keys, memory));
        let shortest = call.work(&all.nth(schedule, 0), 0, args.keys, memory).blocks.len();
        let (tiles, rows) = (token_tiles * schedule.head_tiles, schedule.tile_rows(all.queries.len()));
        let cost = tiles as f32 * (0.5 * (shortest + longest) as f32 + args.tile_cost);
        let is_decode = (schedule.order == Order::Dynamic) & (all.queries.len() <= FEW_QUERIES);
        Self { index, token_tiles, tiles, rows, shortest, longest, cost, is_decode }
    }

    /// 0 for a decode with tiles longer than half of a CTA's `share`, and so on. A sequence with no tiles is in none.
    fn class(&self, share: f32) -> u32 {
        let halvings = (1..CLASSES).map(|class| u32::from((self.longest << class) as f32 <= share)).sum::<u32>();
        if self.tiles == 0 { 2 * CLASSES } else { halvings + if self.is_decode { 0 } else { CLASSES } }
    }

    /// The splits with which it finishes soonest, if its tiles are dealt out from time `start` on.
    fn splits(&self, call: &impl Call, args: &PlanArgs, total: f32, start: f32) -> u32 {
        let (schedule, ctas) = (call.schedule(), args.ctas as f32);
        if args.fixed_splits != 0 || !schedule.may_split() {
            return args.fixed_splits.min(self.longest).max(1);
        }
        // It may have the part of the workspace that it has of the cost, so that all sequences fit together.
        let (workspace, part) = (&schedule.workspace, 0.99 * self.cost / (total * self.tiles as f32));
        let most = (part * divide(workspace.partial_rows, self.rows).0.min(workspace.records) as f32) as u32;
        if self.is_decode && !schedule.has_fixed_boundaries {
            let wanted = (self.longest as f32 * ctas / (DECODE_ITEM.0 * total)) as u32;
            return wanted.saturating_add(1).min(self.longest / DECODE_ITEM.1).min(most).max(1);
        }
        let split_cost = args.split_cost * self.rows as f32 / workspace.tile_rows as f32;
        let finish = |splits: u32| {
            let item = |blocks: u32| {
                (divide(blocks.saturating_sub(1), splits).0 + 1) as f32
                    + args.tile_cost
                    + if splits > 1 { split_cost } else { 0.0 }
            };
            let items = self.tiles.wrapping_mul(splits);
            let waves = (divide(items.saturating_sub(1), args.ctas).0 + 1) as f32;
            let added = if splits > 1 { items as f32 * (args.tile_cost + split_cost) } else { 0.0 };
            ((total + added) / ctas).max(start + (waves * item(self.shortest)).max(item(self.longest)))
        };
        let (mut splits, mut end) = ((self.longest as f32 * ctas / total) as u32, 0);
        if schedule.has_fixed_boundaries {
            // A tile may start within a segment, and so touch one more.
            splits = divide(self.longest + schedule.segment_blocks - 2, schedule.segment_blocks).0 + 1;
            end = most.min(splits);
        } else if most > 1 {
            end = most.min(splits + TRIES);
            splits = splits.max(2).min(end);
        }
        let (mut best, mut soonest) = (1, finish(1));
        while (1..=end).contains(&splits) {
            let time = finish(splits);
            (best, soonest) = if time < soonest { (splits, time) } else { (best, soonest) };
            splits += 1;
        }
        best
    }
}
