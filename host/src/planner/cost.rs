//! The cost model: the clocks that a pass takes on an H100. Only the order of its prices matters.

use fmha_params::Span;
use fmha_params::ops::plan::FEW_QUERIES;
use fmha_params::pipeline::{Order, Schedule};
use fmha_params::table::Family;

use super::pass::Pass;
use super::tiles::{Tiles, pack_gqa};
use crate::problem::{Keys, saturate};

/// The bytes that DRAM gives in a clock, to all SMs and at most to one.
const DRAM_BYTES: [f64; 2] = [2000.0, 48.0];
/// What the combine kernel adds, however little it has to do.
const COMBINE_CLOCKS: f64 = 4500.0;
/// The bytes of partials that all SMs write and read back in a clock, and that one SM stores.
const PARTIAL_BYTES: [f64; 2] = [1300.0, 32.0];
/// What the plan kernel adds.
const PLANNING_CLOCKS: f64 = 9000.0;
/// The same where it only clears the dynamic scheduler's counter.
const CLEARING_CLOCKS: f64 = 4000.0;
/// What the repack kernel adds, however little it has to do.
const REPACKING_CLOCKS: f64 = 6000.0;
/// What the plan, attention and combine kernels of a pass add if it has no work.
pub(super) const IDLE_PASS_CLOCKS: f64 = 12000.0;
/// What stream-K takes to measure 32 sequences.
const MEASURING_CLOCKS: f64 = 300.0;
/// The keys of the short sequences in a skewed batch.
const SHORT_KEYS: u32 = 448;
/// The keys that a query is taken to see, if `key_ranges` narrow self-attention.
const DOCUMENT_KEYS: u32 = 512;
/// The tiles of a sequence that are priced, to stand for all.
const SAMPLES: usize = 32;

/// The lengths that a batch may turn out to have.
#[derive(Clone, Copy, PartialEq)]
enum Lengths {
    /// Every sequence fills the capacity.
    Full,
    /// One does, and the others are short.
    Skewed,
    /// All are short, though one has twice the keys of the others.
    Short,
}

/// The time of `pass`. Where lengths are on the device, it is the geometric mean over the kinds of [`Lengths`].
pub(super) fn of(tiles: &Tiles, pass: &Pass) -> f64 {
    let preparing = match pass.schedule {
        Schedule { is_planned: true, .. } => PLANNING_CLOCKS,
        Schedule { order: Order::Dynamic, .. } => CLEARING_CLOCKS,
        _ => 0.0,
    };
    let time = |lengths| preparing + busiest_cta(tiles, pass, batch(tiles, lengths)) + combining(tiles, pass);
    match tiles.keys_vary() {
        true => [Lengths::Full, Lengths::Skewed, Lengths::Short].map(time).iter().product::<f64>().cbrt(),
        false => time(Lengths::Full),
    }
}

/// The time of the repack kernel, if it reads and writes so many `bytes` on so many `sms`.
pub(super) fn of_copy(bytes: f64, sms: u32) -> f64 {
    REPACKING_CLOCKS + bytes / DRAM_BYTES[0].min(f64::from(sms) * DRAM_BYTES[1])
}

/// A price for the kernel that no size of the call enters: that of a key and a token, in a long prefill.
pub(super) fn of_long_prefill(tiles: &Tiles) -> f64 {
    let Schedule { head_tiles, tile_tokens, .. } = pack_gqa(tiles.problem, tiles.kernel, 1 << 14);
    tiles.kernel.block_clocks * f64::from(head_tiles) / f64::from(tiles.kernel.keys * tile_tokens)
}

/// What a block takes one of so many `ctas`, of which so many `readers` fetch the same keys at about the same time.
pub(super) fn block(tiles: &Tiles, ctas: u32, readers: u32) -> f64 {
    partial_block(tiles, ctas, readers, 1.0)
}

/// The same where only a `part` of its products is computed.
fn partial_block(tiles: &Tiles, ctas: u32, readers: u32, part: f64) -> f64 {
    let products = part * tiles.kernel.block_clocks * f64::from(ctas.min(tiles.slots).div_ceil(tiles.target.sm_count));
    if tiles.is_sparse() {
        // These kernels' clocks were measured with their loads.
        return products;
    }
    let rate = (DRAM_BYTES[0] / f64::from(ctas)).min(DRAM_BYTES[1]);
    let loads = f64::from(tiles.block_bytes()) / (rate * f64::from(readers));
    // The shorter of the two is never quite hidden.
    products.max(loads) + 0.1 * products.min(loads)
}

/// What it takes to write and combine so many `partials`, beside the launch.
pub(super) fn partials(tiles: &Tiles, partials: f64) -> f64 {
    let bytes = f64::from(4 * tiles.schedule.tile_rows(tiles.queries)) * tiles.problem.v_dim as f64;
    bytes * (partials / PARTIAL_BYTES[0] + 1.0 / PARTIAL_BYTES[1])
}

fn combining(tiles: &Tiles, pass: &Pass) -> f64 {
    let (count, ctas) = (tiles.most() as f64, f64::from(pass.ctas));
    let split = match pass.schedule.order {
        _ if !pass.schedule.may_split() => return 0.0,
        Order::StreamK => ctas + count.min(ctas),
        _ if pass.schedule.is_planned => ctas,
        _ => count * f64::from(pass.schedule.run.splits),
    };
    COMBINE_CLOCKS + partials(tiles, split)
}

/// The tiles of some sequences that are alike.
#[derive(Clone, Copy)]
struct Alike {
    count: f64,
    /// Those of each sequence.
    queries: u32,
    /// The blocks of [`SAMPLES`] of a sequence's tiles, evenly spaced.
    blocks: [u32; SAMPLES],
}

/// The tiles of the longest sequence, and those of the others.
fn batch(tiles: &Tiles, lengths: Lengths) -> [Alike; 2] {
    let (problem, others, keys) = (tiles.problem, tiles.sequences - 1, tiles.kernel.keys);
    let mean =
        |total: usize, longest: u32| saturate(total).saturating_sub(longest).div_ceil(others.max(1)).min(longest);
    let capacity = if tiles.is_sparse() { tiles.blocks * keys } else { problem.keys.capacity() };
    let is_packed = problem.key_ranges && tiles.queries >= capacity;
    let mask = if is_packed { problem.device_mask().within_chunks(DOCUMENT_KEYS) } else { problem.device_mask() };
    let alike = |sequences: u32, queries: u32, stored: u32| {
        let Schedule { tile_tokens, head_tiles, .. } = tiles.schedule;
        let count = queries.div_ceil(tile_tokens);
        let blocks = std::array::from_fn(|sample| {
            let first = (u64::from(count) * (2 * sample as u64 + 1) / (2 * SAMPLES as u64)) as u32 * tile_tokens;
            let tokens = Span::new(0, (queries - first).clamp(1, tile_tokens));
            // Lengths below the capacity end anywhere in a block, and so favour no size of one.
            let stored = capacity.min(stored.saturating_add(4 * sample as u32));
            match tiles.is_sparse() {
                true => stored.div_ceil(keys).max(1),
                false => mask.view(first, queries, stored).blocks(tokens, keys).len(),
            }
        });
        Alike { count: f64::from(sequences) * f64::from(count) * f64::from(head_tiles), queries, blocks }
    };
    let queries = if tiles.queries_vary() { mean(problem.queries.tokens(), tiles.queries) } else { tiles.queries };
    let short = |queries: u32| SHORT_KEYS.min(capacity / 2).max(queries).min(capacity);
    let stored = match (problem.keys, lengths) {
        (Keys::Ragged { total, .. }, _) => [capacity, mean(total, capacity)],
        (_, Lengths::Full) => [capacity; 2],
        (_, Lengths::Skewed) => [capacity, short(queries)],
        (_, Lengths::Short) => [short(tiles.queries).max(capacity.min(2 * short(0))), short(queries)],
    };
    // The decodes of a mixed batch may be left to another pass.
    let others = if queries < tiles.schedule.query_lens.start { 0 } else { others };
    [alike(1, tiles.queries, stored[0]), alike(others, queries, stored[1])]
}

/// What a block of some `alike` tiles takes one of so many `ctas`.
fn block_of(tiles: &Tiles, pass: &Pass, alike: Alike, ctas: u32) -> f64 {
    let schedule = &pass.schedule;
    let in_group = schedule.group / schedule.tile_heads;
    let readers = match schedule.order {
        Order::StreamK => in_group.min(schedule.stream_k.columns),
        _ => in_group.saturating_mul(alike.queries.div_ceil(schedule.tile_tokens).max(1)),
    };
    // Sub-tiles with no tokens leave such a kernel's tile at once, which makes the decodes of a mixed batch cheaper.
    let part = match pass.family {
        Family::Sm90Dense(tiling) if tiling.trims_subtiles() && tiles.queries > FEW_QUERIES => {
            f64::from(1 + alike.queries.div_ceil(schedule.subtile_tokens).min(tiling.subtiles))
                / f64::from(1 + tiling.subtiles)
        }
        _ => 1.0,
    };
    partial_block(tiles, ctas, readers, part)
}

fn busiest_cta(tiles: &Tiles, pass: &Pass, [first, others]: [Alike; 2]) -> f64 {
    let (schedule, tile, splits) = (&pass.schedule, tiles.kernel.tile_clocks, pass.schedule.run.splits.max(1));
    // A cluster that shares one tile's keys counts as one CTA, with a split in each of its own.
    let (ctas, sharing) = match pass.family {
        Family::Sm90SparseDecode(shape) if pass.cluster > 1 => (pass.ctas / pass.cluster, shape.sharing_clocks()),
        _ => (pass.ctas, 0),
    };
    let least = if tiles.keys_vary() { tiles.kernel.least_clocks() } else { 0.0 };
    let item = |alike: Alike, blocks: u32| {
        let blocks = f64::from(blocks.div_ceil(splits * (pass.ctas / ctas))) + ramp_blocks(tiles, alike);
        (blocks * block_of(tiles, pass, alike, pass.ctas) + tile).max(least)
    };
    let items = |alike: Alike| alike.count * f64::from(splits);
    let usual = |alike: Alike| alike.blocks.map(|blocks| item(alike, blocks)).iter().sum::<f64>() / SAMPLES as f64;
    let (all, ctas) = (items(first) + items(others), f64::from(ctas));
    let total = items(first) * usual(first) + items(others) * usual(others);
    let shortest = item(first, first.blocks[0]).min(item(others, others.blocks[0]));
    let longest = item(first, first.blocks[0].max(first.blocks[SAMPLES - 1]));
    let (waves, block) = ((all / ctas).ceil(), block_of(tiles, pass, first, pass.ctas));
    match schedule.order {
        Order::StreamK => {
            let measuring = f64::from(tiles.sequences.div_ceil(32)) * MEASURING_CLOCKS;
            (total / ctas / block).ceil() * block + tile + measuring
        }
        _ if schedule.is_planned && schedule.may_split() => total / ctas + shortest.min(tile + 8.0 * block) / 2.0,
        Order::Dynamic => (total / ctas + shortest / 2.0).min(waves * longest).max(waves * shortest).max(longest),
        Order::Static | Order::CtaPairs => {
            // The CTAs of a last wave that is not full get more of DRAM's rate each.
            let in_last =
                if waves > 1.0 && !tiles.keys_vary() { (all - (waves - 1.0) * ctas) as u32 } else { pass.ctas };
            longest * block_of(tiles, pass, first, in_last) / block + (waves - 1.0) * total / all + f64::from(sharing)
        }
    }
}

/// What a tile's masked blocks and its end add on Hopper's ping-pong kernel, in blocks. Sub-tiles that leave early win
/// some of it back.
fn ramp_blocks(tiles: &Tiles, alike: Alike) -> f64 {
    match tiles.kernel.family {
        family if family.has_fp8_products() => 0.0,
        Family::Sm90Dense(tiling) if tiling.trims_subtiles() && alike.queries <= tiles.schedule.subtile_tokens => 0.0,
        Family::Sm90Dense(tiling) if tiling.trims_subtiles() && !tiles.problem.is_uniform() => {
            0.7 - f64::from(tiles.schedule.subtile_tokens) / f64::from(tiling.keys)
        }
        Family::Sm90Dense(tiling) => [0.0, 1.2, 0.7][tiling.subtiles as usize - 1],
        _ => 0.0,
    }
}
