//! The two roles that issue products. Each is one thread.
//!
//! In the second CTA of a pair they issue nothing, and only report that its halves of the operands have arrived.

use core::array::from_fn;
use core::ops::Range;

use fmha_params::Span;
use fmha_params::attention::sm100::Queries;
use fmha_params::kv::Format;
use fmha_params::pipeline::layout::{Descriptor, SLAB_COLUMNS};

use super::config::{
    CTAS, FIRST_COPIED, FORM, HAS_FIFTH_SLAB, HAS_FP8_PRODUCTS, IS_BF16, KEYS, KeyTile, OUTPUT_COLUMNS, OUTPUT_WIDTH,
    PROB_COLUMNS, ProbTile, QUERIES_PASS, QueryTile, REPEATS_QUERIES, ROWS, SHARED, SUBTILES, TENSOR, TILING,
    ValueTile, visits,
};
use super::half_rows::CHANNELS;
use super::pipelines::{Listener, Pipelines, is_issuer, wait_for_operand};
use super::source::KvSource;
use crate::pipeline::ring::{Consumer, Held};
use crate::pipeline::tile::{Shared, Tile};
use crate::pipeline::work::SharedWork;
use crate::ptx::shared;
use crate::ptx::tcgen05::{self, Cell, Left};

/// The elements in a tile's column of 16 bits.
const COLUMN_ELEMENTS: u32 = if HAS_FP8_PRODUCTS { 2 } else { 1 };

/// Issues `Q K^T` for every block and sub-tile.
pub fn scores(source: impl KvSource, pipelines: Pipelines, memory: Cell) {
    let (mut works, mut ring) = (pipelines.rings.works.consumer(), pipelines.rings.keys.consumer());
    let mut queries: [_; SUBTILES as usize] =
        from_fn(|subtile| pipelines.rings.queries.stage(subtile as u32).consumer());
    let (mut scores_read, mut copied) = (pipelines.scores_read.follower(), pipelines.copied.listener());
    while let Some((blocks, visits)) = next_tile(source, &mut works) {
        if FORM.queries != Queries::Shared {
            copy_queries(memory, &mut queries[0], &mut ring, &scores_read, source.args().k.dim);
        }
        if REPEATS_QUERIES {
            // A product follows only the copy that starts where its Q does, and here each takes two.
            if is_issuer() {
                pipelines.copied.send_when_done(0);
            }
            copied.wait_alone(0);
        }
        for block in blocks.start..blocks.end {
            let keys = wait_for_operand(&mut ring);
            for subtile in 0..SUBTILES {
                let (visits, queries) = (visits[subtile as usize], &mut queries[subtile as usize]);
                let is_due = FORM.queries == Queries::Shared && block == blocks.start;
                let query = if is_due { wait_for_operand(queries) } else { queries.held_again() };
                if is_issuer() && visits.contains(block) {
                    scores_read.wait_alone(0);
                    multiply_scores(memory, query.buffer, keys.buffer, source.args().k.dim, false);
                    if source.has_remainder(pipelines, keys.full()) {
                        let remainder = wait_for_operand(&mut ring);
                        multiply_scores(memory, query.buffer, remainder.buffer, Format::V32.quantised(), true);
                        release_when_done(remainder);
                    }
                    pipelines.scored.send_when_done(subtile);
                }
                if QueryTile::SLABS != 0 && block == visits.end.max(blocks.start + 1) - 1 {
                    release_when_done(query);
                }
            }
            if !QUERIES_PASS {
                release_when_done(keys);
            }
        }
    }
    ring.drain();
    for queries in queries {
        queries.drain();
    }
}

/// Issues `P V` for every block and sub-tile. A tile's first overwrites the output.
pub fn outputs(source: impl KvSource, pipelines: Pipelines, memory: Cell) {
    let (mut works, mut ring) = (pipelines.rings.works.consumer(), pipelines.rings.values.consumer());
    let mut probs_ready = pipelines.probs_ready.listener();
    while let Some((blocks, visits)) = next_tile(source, &mut works) {
        for _ in 0..SHARED.query_stages {
            let _ = ring.take_unawaited();
        }
        for block in blocks.start..blocks.end {
            // This thread does not see every phase of stages that Q passes through, but P comes only after its keys.
            let values = if QUERIES_PASS { ring.take_unawaited() } else { wait_for_operand(&mut ring) };
            let has_remainder = source.has_remainder(pipelines, values.full());
            for subtile in 0..SUBTILES {
                let visits = visits[subtile as usize];
                if is_issuer() && visits.contains(block) {
                    probs_ready.wait_alone(subtile);
                    multiply_output(memory, subtile, values.buffer, block != visits.start);
                    pipelines.accumulated.send_when_done(subtile);
                }
            }
            release_when_done(values);
            if has_remainder {
                release_when_done(wait_for_operand(&mut ring));
            }
        }
    }
    if !QUERIES_PASS {
        ring.drain();
    }
}

/// The next tile's blocks, and those that each sub-tile visits.
fn next_tile(source: impl KvSource, works: &mut Consumer<SharedWork>) -> Option<(Span, [Span; SUBTILES as usize])> {
    let held = works.wait();
    let work = held.buffer.read();
    held.empty.arrive_if(true);
    (!work.is_end()).then(|| (work.blocks, from_fn(|subtile| visits(source.args(), &work, subtile as u32))))
}

fn release_when_done<T>(operand: Held<T>) {
    if is_issuer() {
        tcgen05::arrive_when_done::<CTAS>(operand.empty);
    }
}

/// Waits for all of a tile's Q, and copies its part to tensor memory once the last tile's scores are made.
fn copy_queries(
    memory: Cell,
    buffer: &mut Consumer<QueryTile>,
    stages: &mut Consumer<KeyTile>,
    scores_read: &Listener,
    channels: u32,
) {
    let to = memory.right(TENSOR.queries);
    for part in 0..SHARED.query_stages {
        let stage = wait_for_operand(stages);
        if is_issuer() {
            scores_read.look_ahead(0);
            match FORM.queries {
                Queries::Halved => copy_halves(to.right(part * CHANNELS / 4), stage.buffer),
                _ => copy_repeated(to, stage.buffer, FIRST_COPIED..channels),
            }
            if HAS_FIFTH_SLAB && part == 0 {
                copy_repeated(to.right(CHANNELS / 2), stage.buffer, CHANNELS..channels - CHANNELS);
            }
        }
        release_when_done(stage);
    }
    if QueryTile::SLABS != 0 {
        let query = wait_for_operand(buffer);
        if !QUERIES_PASS {
            scores_read.look_ahead(0);
            copy_repeated(to, query.buffer, FIRST_COPIED..channels);
        }
    }
}

/// Each slab of the first half of the channels is followed by that of the second, so the two are one of 128 rows.
fn copy_halves(to: Cell, stage: KeyTile) {
    let stage = Tile::<{ 2 * ROWS }, { CHANNELS / 2 }>::at(stage.slab_row(0, 0));
    for step in 0..CHANNELS / 2 / 16 {
        tcgen05::copy_rows::<CTAS>(to.right(8 * step), stage.column_step(step));
    }
}

/// The assembler would keep every descriptor of an unrolled loop in a register.
fn copy_repeated<const HEIGHT: u32, const DIM: u32>(mut to: Cell, query: Tile<HEIGHT, DIM>, columns: Range<u32>) {
    let mut slab = columns.start / SLAB_COLUMNS;
    while slab * SLAB_COLUMNS < columns.end {
        for chunk in 0..8 {
            let from = query.slabs::<SLAB_COLUMNS>(slab).column_step(0).advance(16 * chunk);
            tcgen05::copy_rows_twice::<CTAS>(to.right(4 * chunk), from);
        }
        (to, slab) = (to.right(SLAB_COLUMNS / 2), slab + 1);
    }
}

/// Slabs past the last of the `channels` hold only zeros, and are left out.
#[allow(clippy::absurd_extreme_comparisons, reason = "at D 64 there is one slab")]
fn multiply_scores(memory: Cell, query: QueryTile, keys: KeyTile, channels: u32, keep: bool) {
    let instruction = instruction(FORM.partial_sums() * KEYS, false);
    for slab in 0..KeyTile::SLABS {
        let is_needed = match QUERIES_PASS {
            true => !HAS_FIFTH_SLAB || slab < KeyTile::SLABS - 1 || TILING.v_dim < channels,
            false => slab == 0 || slab * SLAB_COLUMNS * COLUMN_ELEMENTS < channels,
        };
        if is_needed {
            for step in 4 * slab..4 * slab + 4 {
                let a = match (16 * step).checked_sub(FIRST_COPIED) {
                    Some(copied) => Left::Tensor(memory.right(TENSOR.queries + copied / 2)),
                    None => Left::Shared(query.column_step(step)),
                };
                let (result, b) = (memory.right(TENSOR.scores), keys.column_step(step));
                multiply(result, a, b, instruction, keep || step != 0);
            }
        }
    }
}

fn multiply_output(memory: Cell, subtile: u32, values: ValueTile, keep: bool) {
    let instruction = instruction(OUTPUT_WIDTH, true);
    for part in 0..TILING.v_dim / OUTPUT_WIDTH {
        let result = memory.right(TENSOR.output + subtile * OUTPUT_COLUMNS + part * FORM.columns(OUTPUT_WIDTH));
        let values = values.slabs::<{ OUTPUT_WIDTH / CTAS }>(part * OUTPUT_WIDTH / CTAS / SLAB_COLUMNS);
        for step in 0..KEYS / 16 / COLUMN_ELEMENTS {
            let probs = if FORM.folded {
                Left::Shared(ProbTile::at(shared::base() + SHARED.probs).column_step(step))
            } else {
                Left::Tensor(memory.right(TENSOR.probs + subtile * PROB_COLUMNS + 8 * step))
            };
            multiply(result, probs, values.row_step(COLUMN_ELEMENTS * step), instruction, keep || step != 0);
        }
    }
}

/// In an instruction descriptor, e4m3 has the number of f16.
fn instruction(width: u32, contracts_rows: bool) -> u32 {
    FORM.instruction(IS_BF16 && !HAS_FP8_PRODUCTS, width, contracts_rows)
}

fn multiply(result: Cell, a: Left, b: Descriptor, instruction: u32, keep: bool) {
    if HAS_FP8_PRODUCTS {
        tcgen05::multiply_e4m3(result, a, b, instruction, keep);
    } else {
        tcgen05::multiply::<CTAS>(FORM, result, a, b, instruction, keep);
    }
}
