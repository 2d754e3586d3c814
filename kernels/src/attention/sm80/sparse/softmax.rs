//! A warp that does the softmax of one group of rows, and in the end says where they go.

use core::array::from_fn;

use fmha_params::attention::SparseArgs;
use fmha_params::pipeline::Row;

use super::buffers::{Note, Probs, held_rows, scored_key};
use super::config::{KEYS, RUNS, SOFTMAX_WARPS, lane_place};
use super::rings::{Rings, for_each_tile};
use crate::epilogue::OutputRow;
use crate::math::coords::Coords;
use crate::math::fragment::{Fragment, RowFold};
use crate::math::rope::Angles;
use crate::math::softmax::Softmax;
use crate::math::{mask, per_head, scores};
use crate::pipeline::ring::{Held, Producer};
use crate::ptx::{shared, warp};

/// The accumulator of `mma.sync` with A and B swapped: a lane holds two rows, and in each every eighth key.
struct SwappedQuad;

impl Fragment<2> for SwappedQuad {
    fn row(i: usize) -> usize {
        i / 2 % 2
    }

    fn position(i: usize) -> u32 {
        (i / 4 * 2 + i % 2) as u32
    }

    fn held_below(column: u32) -> u32 {
        (column + 7 - scored_key()) / 8
    }
}

impl RowFold<2> for SwappedQuad {
    fn across_row(value: f32, fold: impl Fn(f32, f32) -> f32) -> f32 {
        [4, 8, 16].into_iter().fold(value, |all, mask| fold(all, warp::exchange_f32(all, mask)))
    }
}

/// The whole role.
pub fn run(call: &SparseArgs, rings: Rings, group: u32) {
    let (mut keys, mut partial) = (rings.keys.consumer(), rings.scores.consumer());
    let (args, mut probs) = (&call.args, rings.probs.producer());
    let rows = held_rows(group).map(|row| Row::new(&args.schedule, 0, row));
    let mut softmax = Softmax::<SwappedQuad, 2>::default();
    for_each_tile(rings, SOFTMAX_WARPS, |work, blocks| {
        let is_packed = warp::uniform(work.tokens) > 1;
        per_head::prefetch(args.outputs.sink, work.head + rows[0].head);
        let positions = rows.map(|row| Angles::position(call, work, row.token));
        for index in blocks.indices() {
            let held = keys.wait();
            let block = blocks.at(call, index, held.buffer);
            let exists: [bool; 2 * RUNS] = from_fn(|i| shared::load(block.flag(8 * i as u32 + scored_key())) != 0);
            let shares = partial.wait();
            let sums: [_; RUNS] = from_fn(|run| shares.buffer.sum(group, run));
            warp::sync();
            shares.release();
            held.release();

            let mut scores: [f32; 4 * RUNS] = from_fn(|i| sums[i / 4][[0, 2, 1, 3][i % 4]]);
            scores::prepare(&mut scores, call, is_packed, || Coords::new(SwappedQuad, *work, index, KEYS, rows));
            mask::hide_missing(&mut scores, |i| exists[SwappedQuad::position(i) as usize]);
            let rescale = softmax.step(&mut scores, &args.units);

            let note = Note(Held { buffer: block, empty: held.empty });
            send(&mut probs, group, note, |buffer| {
                buffer.write_factors(group, rescale.factors);
                for i in 0..2 * RUNS {
                    let row = 2 * lane_place().1 + i as u32 % 2;
                    buffer.write(group, i / 2, row, scored_key(), [scores[2 * i], scores[2 * i + 1]]);
                }
            });
        }

        let (stats, leader) = (softmax.finish(&args.units), warp::lane() < 4);
        let targets = [0, 1].map(|i| OutputRow::of_work(args, work, rows[i], stats[i], leader));
        send(&mut probs, group, Note::ENDING, |buffer| {
            for i in 0..2 {
                buffer.write_ending(leader, held_rows(group)[i], targets[i], positions[i]);
            }
        });
    });
    send(&mut probs, group, Note::FINISHED, |_| {});
}

/// Fills this group's part of the next stage.
fn send(probs: &mut Producer<Probs>, group: u32, note: Note, fill: impl FnOnce(Probs)) {
    let (buffer, full) = probs.acquire();
    buffer.write_note(group, note);
    fill(buffer);
    warp::sync();
    full.arrive_if(warp::lane() == 0);
}
