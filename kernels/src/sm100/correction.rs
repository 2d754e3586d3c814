//! The warpgroup that looks after the outputs in tensor memory, so that the softmax never waits for them.
//!
//! Between two of a panel's `P V` it rescales the rows whose maximum has moved, which is rare. After the last it
//! normalises and stores them.

use core::array::from_fn;

use fmha_params::Span;

use super::links::{Links, Listener, Note};
use super::output::Finished;
use super::task::Task;
use super::{OUTPUT_COLUMNS, PANELS, TENSOR, lane, stepped, visits};
use crate::ptx::tcgen05::{self, Cell};
use crate::ptx::{tma, warp};
use crate::schedule::SharedWork;
use crate::softmax::Totals;

/// The whole role. `memory` is the first of this warp's lanes.
pub fn run(task: Task, links: Links, memory: Cell) {
    let (noted, accumulated) = (links.noted.listener(), links.accumulated.listener());
    let (mut works, mut role) = (links.works.consumer(), Correction { task, links, memory, noted, accumulated });
    for panel in 0..PANELS {
        links.weighed.send_to_issuer(panel);
    }
    loop {
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = warp::uniform_span(work.blocks);
        if blocks.is_empty() {
            return tma::wait_for_stores();
        }
        let visits: [Span; PANELS as usize] =
            from_fn(|panel| warp::uniform_span(visits(task.args(), &work, panel as u32)));
        for block in blocks.start + 1..blocks.end {
            for panel in 0..PANELS {
                let visits = visits[panel as usize];
                if visits.start < block && block < visits.end {
                    role.rescale(panel);
                }
            }
        }
        // Only the last panel can be without rows, and a count that the compiler cannot know keeps this one loop.
        for panel in 0..PANELS - u32::from(PANELS > 1 && visits[visits.len() - 1].is_empty()) {
            role.conclude(held.buffer, panel);
        }
        warp::sync();
        held.release();
    }
}

struct Correction<'a> {
    task: Task<'a>,
    links: Links,
    memory: Cell,
    noted: Listener,
    accumulated: Listener,
}

impl Correction<'_> {
    fn output(&self, panel: u32) -> Cell {
        self.memory.right(TENSOR.output + panel * OUTPUT_COLUMNS)
    }

    fn rescale(&mut self, panel: u32) {
        self.noted.wait(panel);
        let [factor] = Note::of(panel, lane()).read();
        self.links.note_read.send(panel);

        self.accumulated.wait(panel);
        if warp::any(factor != 1.0) {
            for column in stepped(OUTPUT_COLUMNS, 32) {
                let cell = self.output(panel).right(column);
                tcgen05::store_lanes(cell, tcgen05::load_lanes::<32>(cell).map(|sum| (sum * factor).to_bits()));
            }
            tcgen05::finish_stores();
        }
        self.links.weighed.send_to_issuer(panel);
    }

    /// Stores the panel, and lets the next tile's first `P V` overwrite it.
    fn conclude(&mut self, work: SharedWork, panel: u32) {
        self.noted.wait(panel);
        let totals = |lane| Note::of(panel, lane).read();
        let totals = Finished::lanes().map(|lanes| lanes.map(totals).map(|[max, sum]| Totals { max, sum }));
        self.links.note_read.send(panel);
        let finished = Finished::new(self.task, work, panel, self.output(panel), totals);
        self.accumulated.wait(panel);
        finished.store();
        self.links.weighed.send_to_issuer(panel);
    }
}
