//! The warps that read the scores, keep the best keys of each row, and write them out.

use core::array::from_fn;

use fmha_params::indexer::{
    BLOCK, EXCHANGE_BYTES, HISTOGRAM_BYTES, IndexArgs, Lists, SELECTORS, Split, Splitting, Work,
};

use super::pipelines::{LOADERS, PLAN, Pipelines, SHAPE, ScoreBlock, TEAMS, take};
use super::selection::Selection;
use crate::indexer::packing::{SPAN, Words};
use crate::indexer::radix::Scores;
use crate::indexer::team::Team;
use crate::pipeline::ring::Ring;
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{cta, global, grid, pdl, shared, warp};

/// The whole role.
pub fn run(args: &IndexArgs) {
    let (pipelines, sizes, base) = (Pipelines::new(args), args.sizes, shared::base());
    let per_row = |count: u32| if SHAPE.is_decode { [count, 0] } else { sizes.rows.divide(count) };
    let ([warp, row], [warps, _]) = (per_row(warp::index() - LOADERS), per_row(SELECTORS));
    let team = Team::new(TEAMS.nth(1 + row), base + PLAN.exchanges + (1 + row) * EXCHANGE_BYTES, warp, warps);
    let buffer = base + PLAN.keys + sizes.stages * SHAPE.stage_bytes() + 8 * row * sizes.capacity;
    let histogram = base + PLAN.histograms + row * warps * HISTOGRAM_BYTES;
    let mut selection = Selection::new(team, args.tiles.topk, buffer, sizes.capacity, histogram);
    pdl::wait();
    clear_padding(args);
    note_split(args, args.splitting != Splitting::Never, Split::default());
    let (mut works, mut blocks_done) = (pipelines.works.consumer(), 0u32);
    loop {
        let work = take(&mut works);
        if work.rows == 0 {
            return;
        }
        let reader = Reader {
            ring: pipelines.scores,
            offset: blocks_done.wrapping_sub(work.blocks.start),
            end: work.blocks.end,
            visible: args.tiles.visible(&work, row),
            row,
            lane: selection.team.lane,
        };
        blocks_done = blocks_done.wrapping_add(work.blocks.len());
        let mut list = [0; 3];
        if work.share > 0 {
            let part = args.lists.part(&args.tiles, &work, grid::cta());
            note_split(args, part.owner == grid::cta(), part.split);
            list = args.lists.entries_from(part.owner, row, part.first);
            if part.split.has_indices == 0 {
                pass_on(&selection.team, &reader, &work, list);
                continue;
            }
        }
        selection.select([work.blocks.start * BLOCK, work.blocks.end * BLOCK], |first| reader.words(first));
        if row < work.rows && work.share == 0 {
            let unscored = if work.blocks.is_empty() { reader.visible } else { 0 };
            // SAFETY: the tile has this row.
            unsafe { selection.write(args.out.at(work.sequence, work.token + row, 0), unscored) };
        } else if row < work.rows {
            write_list(&selection, args.lists.entries, list);
        }
    }
}

/// A lane's view of one row's scores.
struct Reader {
    ring: Ring<ScoreBlock>,
    /// From a block's number in the tile to that among all of the CTA's.
    offset: u32,
    /// The first block that is not the CTA's.
    end: u32,
    visible: u32,
    row: u32,
    lane: u32,
}

impl Reader {
    /// The lane's four scores of a block, hidden keys included.
    ///
    /// The warp may not have waited for the stage's last round, but its team has, and it has met the team since.
    fn four(&self, block: u32) -> [u32; 4] {
        let number = block.wrapping_add(self.offset);
        let held = self.ring.held_at(number % SHAPE.score_stages());
        held.full().wait(number / SHAPE.score_stages() % 2);
        let scores = shared::load_words(held.buffer.score(self.row, 4 * self.lane));
        warp::sync();
        held.empty.arrive_if(self.lane == 0);
        scores
    }

    /// `four` of that `block`, with 0 for the keys that are hidden.
    fn masked(&self, block: u32, four: [u32; 4]) -> [u32; 4] {
        let left = self.visible.saturating_sub(block * BLOCK + 4 * self.lane);
        from_fn(|key| if (key as u32) < left { four[key] } else { 0 })
    }

    /// The lane's scores of the blocks that a warp takes at once, from key `first` on.
    fn words(&self, first: u32) -> Words {
        let block = |i: usize| first / BLOCK + i as u32;
        let scores: Words = from_fn(|i| if block(i) < self.end { self.four(block(i)) } else { [0; 4] });
        if first + SPAN <= self.visible {
            return scores;
        }
        core::hint::cold_path();
        from_fn(|i| self.masked(block(i), scores[i]))
    }
}

fn note_split(args: &IndexArgs, condition: bool, split: Split) {
    // SAFETY: a call that may split has a workspace.
    unsafe { global::store_as_if(condition & (cta::thread() == 32 * LOADERS), args.lists.split(grid::cta()), split) }
}

/// Leaves all the scores of a short part to the merge, which has to select anyway.
fn pass_on(team: &Team, reader: &Reader, work: &Work, list: [u64; 3]) {
    let mut block = work.blocks.start + team.warp;
    while block < work.blocks.end {
        let place = (block - work.blocks.start) * BLOCK + 4 * team.lane;
        // SAFETY: a short part has room for all its blocks.
        unsafe { write_scores(true, list, place, reader.masked(block, reader.four(block))) };
        block += team.warps;
    }
    team.sync();
}

/// Leaves a part's best keys to the merge.
fn write_list(Selection { team, buffer, .. }: &Selection, entries: u32, list: [u64; 3]) {
    let mut first = 0;
    while first < entries {
        let place = first + 4 * team.thread();
        // SAFETY: the part's list has so many entries.
        unsafe {
            write_scores(place < entries, list, place, buffer.four(place));
            global::store_if(place < entries, list[2] + 4 * u64::from(place), buffer.indices(place));
        }
        first += 4 * team.threads();
    }
}

/// Writes each lane's `four` scores, and the maximum of each chunk.
///
/// # Safety
/// In the lanes in which they `exist`, the list has the four entries from `place` on.
unsafe fn write_scores(exist: bool, [scores, maxima, _]: [u64; 3], place: u32, four: [u32; 4]) {
    let own = four.into_iter().fold(0, u32::max);
    let best = [1, 2].into_iter().fold(own, |best, mask| best.max(warp::exchange(best, mask)));
    // SAFETY: the caller's promise.
    unsafe {
        global::store_if(exist, scores + 4 * u64::from(place), four);
        let starts_chunk = exist & place.is_multiple_of(Lists::CHUNK);
        global::store_if(starts_chunk, maxima + 4 * u64::from(place / Lists::CHUNK), [best]);
    }
}

/// Fills the rows of no sequence with -1.
fn clear_padding(args: &IndexArgs) {
    let (batch, topk) = (&args.tiles.batch, args.tiles.topk);
    let rows = warp::uniform_span(batch.all_queries(ThisWarp::ON_TIME));
    let mut padding = grid::cta();
    while padding < batch.q_tokens - rows.len() {
        let (row, mut first) =
            (args.out.at(0, if padding < rows.start { padding } else { padding + rows.len() }, 0), 0);
        while first < topk {
            let place = first + cta::thread() % (32 * SELECTORS);
            // SAFETY: the result has this row and this place.
            unsafe { global::store_if(place < topk, row + 4 * u64::from(place), [u32::MAX]) };
            first += 32 * SELECTORS;
        }
        padding += grid::ctas();
    }
}
