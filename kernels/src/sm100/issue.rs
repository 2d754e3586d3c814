//! The two roles that issue products. Each is one thread.
//!
//! In the second CTA of a pair they issue nothing, and only report that its halves of the operands have arrived.

use core::array::from_fn;

use fmha_params::Span;
use fmha_params::layout::SLAB_COLUMNS;
use fmha_params::sm100::WIDEST_PRODUCT;
use fmha_params::variant::Element;

use super::links::{Links, is_issuer, wait_for_operand};
use super::task::Task;
use super::{
    CTAS, FORM, KEYS, KeyTile, OUTPUT_COLUMNS, PANELS, QueryTile, SHARED, TENSOR, TILING, ValueTile, WeightTile, visits,
};
use crate::ptx::shared;
use crate::ptx::tcgen05::{self, Cell, Left};
use crate::ring::{Consumer, Held};
use crate::schedule::SharedWork;
use crate::tile::Shared;

const IS_BF16: bool = matches!(crate::VARIANT.element, Element::Bf16);

/// The channels of the output that one product makes.
pub const OUTPUT_WIDTH: u32 = if TILING.v_dim < WIDEST_PRODUCT { TILING.v_dim } else { WIDEST_PRODUCT };

/// Issues `Q K^T` for every block and panel.
pub fn scores(task: Task, links: Links, memory: Cell) {
    let (mut works, mut keys) = (links.works.consumer(), links.keys.consumer());
    let mut queries: [_; PANELS as usize] = from_fn(|panel| links.queries.stage(panel as u32).consumer());
    let mut scores_read = links.scores_read.follower();
    while let Some((blocks, visits)) = next_tile(task, &mut works) {
        for block in blocks.start..blocks.end {
            let keys = wait_for_operand(&mut keys);
            for panel in 0..PANELS {
                let (visits, queries) = (visits[panel as usize], &mut queries[panel as usize]);
                let query = if block == blocks.start { wait_for_operand(queries) } else { queries.held_again() };
                if is_issuer() && visits.contains(block) {
                    scores_read.wait_alone(0);
                    multiply_scores(memory, query.buffer, keys.buffer, task.args().k.dim);
                    links.scored.send_when_done(panel);
                }
                if block == visits.end.max(blocks.start + 1) - 1 {
                    release_when_done(query);
                }
            }
            release_when_done(keys);
        }
    }
    keys.drain();
    for queries in queries {
        queries.drain();
    }
}

/// Issues `P V` for every block and panel. A tile's first overwrites the output.
pub fn outputs(task: Task, links: Links, memory: Cell) {
    let (mut works, mut values) = (links.works.consumer(), links.values.consumer());
    let mut weighed = links.weighed.listener();
    while let Some((blocks, visits)) = next_tile(task, &mut works) {
        for block in blocks.start..blocks.end {
            let values = wait_for_operand(&mut values);
            for panel in 0..PANELS {
                let visits = visits[panel as usize];
                if is_issuer() && visits.contains(block) {
                    weighed.wait_alone(panel);
                    multiply_output(memory, panel, values.buffer, block != visits.start);
                    links.accumulated.send_when_done(panel);
                }
            }
            release_when_done(values);
        }
    }
    values.drain();
}

/// The next tile's blocks, and those that each panel visits.
fn next_tile(task: Task, works: &mut Consumer<SharedWork>) -> Option<(Span, [Span; PANELS as usize])> {
    let held = works.wait();
    let work = held.buffer.read();
    held.empty.arrive_if(true);
    (!work.is_end()).then(|| (work.blocks, from_fn(|panel| visits(task.args(), &work, panel as u32))))
}

fn release_when_done<T>(operand: Held<T>) {
    if is_issuer() {
        tcgen05::arrive_when_done::<CTAS>(operand.empty);
    }
}

/// Slabs past the last of the `channels` hold only zeros, and are left out.
fn multiply_scores(memory: Cell, query: QueryTile, keys: KeyTile, channels: u32) {
    let (result, instruction) = (memory.right(TENSOR.scores), FORM.instruction(IS_BF16, KEYS, false));
    for slab in 0..QueryTile::SLABS {
        if slab == 0 || slab * SLAB_COLUMNS < channels {
            for step in 4 * slab..4 * slab + 4 {
                let (a, b) = (Left::Shared(query.column_step(step)), keys.column_step(step));
                tcgen05::multiply::<CTAS>(FORM, result, a, b, instruction, step != 0);
            }
        }
    }
}

fn multiply_output(memory: Cell, panel: u32, values: ValueTile, keep: bool) {
    let instruction = FORM.instruction(IS_BF16, OUTPUT_WIDTH, true);
    for part in 0..TILING.v_dim / OUTPUT_WIDTH {
        let result = memory.right(TENSOR.output + panel * OUTPUT_COLUMNS + part * FORM.columns(OUTPUT_WIDTH));
        let values = values.slabs::<{ OUTPUT_WIDTH / CTAS }>(part * OUTPUT_WIDTH / CTAS / SLAB_COLUMNS);
        for step in 0..KEYS / 16 {
            let weights = if FORM.folded {
                Left::Shared(WeightTile::at(shared::base() + SHARED.weights).column_step(step))
            } else {
                Left::Tensor(memory.right(TENSOR.weights + panel * KEYS / 2 + 8 * step))
            };
            tcgen05::multiply::<CTAS>(FORM, result, weights, values.row_step(step), instruction, keep || step != 0);
        }
    }
}
