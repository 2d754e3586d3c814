//! The warpgroup that looks after the outputs in tensor memory, so that the softmax never waits for them.
//!
//! Between two of a sub-tile's `P V` it rescales the rows whose maximum has moved, which is rare. After the last it
//! normalises and stores them.

use core::array::from_fn;

use fmha_params::Span;

use super::config::{
    EPILOGUE, NOTE_WORDS, OUTPUT_COLUMNS, ROWS, SUBTILES, TENSOR, TILING, first_row, lane, scheduled, stepped, visits,
};
use super::epilogue::{Finished, row_lanes};
use super::pipelines::{Listener, Note, Pipelines};
use super::source::KvSource;
use crate::epilogue::partial;
use crate::math::softmax::RowStats;
use crate::pipeline::work::SharedWork;
use crate::ptx::tcgen05::{self, Cell};
use crate::ptx::{tma, warp};

/// The whole role. `memory` is the first of this warp's lanes.
pub fn run(source: impl KvSource, pipelines: Pipelines, memory: Cell) {
    let (noted, accumulated) = (pipelines.noted.listener(), pipelines.accumulated.listener());
    let (mut works, mut role) =
        (pipelines.rings.works.consumer(), Correction { source, pipelines, memory, noted, accumulated });
    for subtile in 0..SUBTILES {
        pipelines.probs_ready.send_to_issuer(subtile);
    }
    loop {
        let held = works.wait();
        let work = held.buffer.read();
        let blocks = warp::uniform_span(work.blocks);
        if blocks.is_empty() {
            return tma::wait_for_stores();
        }
        let visits: [Span; SUBTILES as usize] =
            from_fn(|subtile| warp::uniform_span(visits(source.args(), &work, subtile as u32)));
        for block in blocks.start + 1..blocks.end {
            for subtile in 0..SUBTILES {
                let visits = visits[subtile as usize];
                if visits.start < block && block < visits.end {
                    role.rescale(subtile);
                }
            }
        }
        // Only the last sub-tile can be without rows, and a count that the compiler cannot know keeps this one loop.
        for subtile in 0..SUBTILES - u32::from(SUBTILES > 1 && visits[visits.len() - 1].is_empty()) {
            role.conclude(held.buffer, subtile);
        }
        warp::sync();
        held.release();
    }
}

struct Correction<S> {
    source: S,
    pipelines: Pipelines,
    memory: Cell,
    noted: Listener,
    accumulated: Listener,
}

impl<S: KvSource> Correction<S> {
    fn output(&self, subtile: u32) -> Cell {
        self.memory.right(TENSOR.output + subtile * OUTPUT_COLUMNS)
    }

    fn rescale(&mut self, subtile: u32) {
        self.noted.wait(subtile);
        let [factor] = Note::of(subtile, lane()).read();
        self.pipelines.note_read.send(subtile);

        self.accumulated.wait(subtile);
        if warp::any(factor != 1.0) {
            for column in stepped(OUTPUT_COLUMNS, 32) {
                let cell = self.output(subtile).right(column);
                tcgen05::store_lanes(cell, tcgen05::load_lanes::<32>(cell).map(|sum| (sum * factor).to_bits()));
            }
            tcgen05::finish_stores();
        }
        self.pipelines.probs_ready.send_to_issuer(subtile);
    }

    /// Stores the sub-tile, and lets the next tile's first `P V` overwrite it.
    fn conclude(&mut self, work: SharedWork, subtile: u32) {
        self.noted.wait(subtile);
        let notes = row_lanes().map(|lanes| lanes.map(|lane| Note::of(subtile, lane).read::<NOTE_WORDS>()));
        let stats = notes.map(|notes| notes.map(|note| RowStats { max: note[0], sum: note[1] }));
        self.pipelines.note_read.send(subtile);
        let finished = Finished::new(self.source, work, subtile, self.output(subtile), stats);
        #[cfg(fp8_products)]
        let finished = finished.times(notes.map(|notes| notes.map(|[.., factor]| factor)));
        self.accumulated.wait(subtile);
        finished.store();
        self.pipelines.probs_ready.send_to_issuer(subtile);
        if partial::is_later_segment(self.source.call(), &work.read()) {
            core::hint::cold_path();
            EPILOGUE.sync();
            let rows = [first_row() + lane() / 32 * (ROWS / 4), ROWS / 4];
            partial::add_segment::<{ TILING.v_dim }>(self.source.args(), &work.read(), scheduled(subtile), rows);
            EPILOGUE.sync();
        }
    }
}
