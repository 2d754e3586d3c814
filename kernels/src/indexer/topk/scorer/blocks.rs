//! A warpgroup's turns at the rings of keys and of scores.

use crate::indexer::topk::pipelines::{KeyBlock, Pipelines, SHAPE, ScoreBlock, Thread};
use crate::pipeline::ring::{Consumer, Held, Producer};
use crate::ptx::warp;

const WARPGROUPS: u32 = SHAPE.scorers();

/// The blocks that a warpgroup has to score. The turns go on from tile to tile.
pub struct Blocks {
    keys: Consumer<KeyBlock>,
    scores: Producer<ScoreBlock>,
    /// The CTA's blocks from this warpgroup's next one to the end of the tile.
    left: i32,
}

impl Blocks {
    pub fn new(pipelines: Pipelines, warpgroup: u32) -> Self {
        let (keys, scores) = (pipelines.keys.consumer(), pipelines.scores.producer());
        let mut blocks = Self { keys, scores, left: -(warpgroup as i32) };
        (1..WARPGROUPS).filter(|&earlier| earlier <= warpgroup).for_each(|_| blocks.skip());
        blocks
    }

    /// Adds a tile's blocks.
    pub fn add(&mut self, count: u32) {
        self.left += count as i32;
    }

    /// Has `score` turn each into scores. It gives the keys back as soon as it can.
    pub fn each(&mut self, thread: Thread, mut score: impl FnMut(Held<KeyBlock>, ScoreBlock)) {
        while self.left > 0 {
            let (scores, scored) = self.scores.acquire();
            score(self.keys.wait(), scores);
            warp::sync();
            scored.arrive_if(thread.lane() == 0);
            self.pass_turn();
            warp::sync();
        }
    }

    /// The same in three steps: `load` takes a block to registers, `multiply` does most of the work, and `finish` the
    /// rest. The next block's load comes before that, which hides it.
    #[cfg(arch = "sm90")]
    pub fn each_ahead<Loaded: Default, Rest>(
        &mut self,
        thread: Thread,
        load: impl Fn(KeyBlock) -> Loaded,
        multiply: impl Fn(Loaded, ScoreBlock) -> Rest,
        finish: impl Fn(Rest),
    ) {
        let next = |keys: &mut Consumer<KeyBlock>| {
            let held = keys.wait();
            let loaded = load(held.buffer);
            release(held, thread);
            loaded
        };
        if self.left <= 0 {
            return;
        }
        let mut loaded = next(&mut self.keys);
        while self.left > 0 {
            let (scores, scored) = self.scores.acquire();
            let rest = multiply(loaded, scores);
            self.pass_turn();
            loaded = if self.left > 0 { next(&mut self.keys) } else { Loaded::default() };
            finish(rest);
            warp::sync();
            scored.arrive_if(thread.lane() == 0);
            warp::sync();
        }
    }

    fn pass_turn(&mut self) {
        (1..WARPGROUPS).for_each(|_| self.skip());
        self.left -= WARPGROUPS as i32;
    }

    /// Leaves a block to another warpgroup.
    fn skip(&mut self) {
        let _ = self.keys.take_unawaited();
        self.scores.skip();
    }
}

/// Gives keys back for this warp.
pub fn release(keys: Held<KeyBlock>, thread: Thread) {
    warp::sync();
    keys.empty.arrive_if(thread.lane() == 0);
}
