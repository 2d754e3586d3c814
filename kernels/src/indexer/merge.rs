//! Selects among what the parts of a split row have left in the workspace. A CTA takes one row.
//!
//! The parts follow each other in the order of the keys. If they hold many scores, the best `topk` *chunks* are selected
//! first, by their maxima. No other chunk holds a chosen key, since each of those has a better one. Every pass reads the
//! scores again, and all but the first find them in L1.

use fmha_params::divide;
use fmha_params::indexer::{BLOCK, IndexArgs, Lists, MergePlan, Split};

use super::packing::{Packing, SPAN};
use super::radix::{Histogram, Scores};
use super::team::Team;
use crate::ptx::{global, grid, pdl, shared, warp};

crate::named_barriers! {
    /// The whole CTA.
    TEAM[1]: 512;
}

crate::entry!(|args: IndexArgs| {
    pdl::launch_dependents();
    let (lists, topk, base) = (args.lists, args.tiles.topk, shared::base());
    let (cta, row) = divide(grid::cta(), lists.rows);
    let mut team = Team::new(TEAM, base + MergePlan::EXCHANGE, warp::index(), MergePlan::WARPS);
    let (histogram, [scores, maxima, indices]) = (Histogram::new(&team, base), lists.of(cta, row));
    team.sync();
    pdl::wait();
    // SAFETY: each CTA of the kernel before has written one.
    let split: Split = unsafe { global::load_as(lists.split(cta)) };
    if row >= warp::uniform(split.rows) {
        return;
    }
    let len = warp::uniform(split.len);
    let mut takes_maxima = len / Lists::CHUNK > (2 * topk).max(SPAN);
    let (address, len) = if takes_maxima { (maxima, len / Lists::CHUNK) } else { (scores, len) };
    let (mut source, mut threshold) = (Source { address, len, is_listed: false }, 0);
    let chosen = loop {
        threshold = histogram.threshold(&mut team, &source, [threshold, u32::MAX], topk, 0);
        let count =
            list(&mut team, &source, threshold, if takes_maxima { MergePlan::CHUNKS } else { MergePlan::CHOSEN });
        if !takes_maxima {
            break count;
        }
        (source, takes_maxima) = (Source { address: scores, len: count * Lists::CHUNK, is_listed: true }, false);
    };

    let (out, mut first) = (args.out.at(split.sequence, split.token + row, 0), 0);
    while first < topk {
        let place = first + team.thread();
        let (exists, listed) = (place < chosen, shared::load(base + MergePlan::CHOSEN + 4 * place));
        let entry = source.entry(exists, listed);
        // SAFETY: the row's lists have this entry, and the tile has this row.
        unsafe {
            let index = global::load_or(exists & (split.has_indices != 0), indices + 4 * u64::from(entry), entry);
            global::store_if(place < topk, out + 4 * u64::from(place), [if exists { index } else { u32::MAX }]);
        }
        first += team.threads();
    }
});

/// Lists at `offset` in shared memory the places of the scores that reach `threshold`, and returns their count.
fn list(team: &mut Team, source: &Source, threshold: u32, offset: u32) -> u32 {
    let (mut first, mut count) = (0, 0);
    while first < source.len {
        let start = first + SPAN * team.warp;
        let packing = match start < source.len {
            true => Packing::new(team, source.words(team, start), threshold - 1),
            false => Packing::default(),
        };
        let ([before, total], own) = (team.sums(packing.count()), start + 4 * team.lane);
        packing.store(shared::base() + offset + 4 * (count + before), |block, key, is_kept, word| {
            shared::store_if(is_kept, word, own + BLOCK * block as u32 + key as u32);
        });
        count += total;
        first += SPAN * team.warps;
    }
    team.sync();
    count
}

/// An array of the row's lists, or those of its chunks that are listed at [`MergePlan::CHUNKS`].
struct Source {
    address: u64,
    /// A multiple of 4.
    len: u32,
    is_listed: bool,
}

impl Source {
    /// Where the score at `place` lies in the array, if it `exists`.
    fn entry(&self, exists: bool, place: u32) -> u32 {
        let listed = shared::base() + MergePlan::CHUNKS + place / Lists::CHUNK * 4;
        shared::load_or(exists & self.is_listed, listed, place / Lists::CHUNK) * Lists::CHUNK + place % Lists::CHUNK
    }
}

impl Scores for Source {
    fn len(&self) -> u32 {
        self.len
    }

    fn four(&self, place: u32) -> [u32; 4] {
        let exists = place < self.len;
        // SAFETY: the array has these entries.
        unsafe { global::load_or_zeros(exists, self.address + 4 * u64::from(self.entry(exists, place))) }
    }

    fn clear_if(&self, condition: bool, place: u32) {
        // SAFETY: likewise, and no other CTA uses it.
        unsafe { global::store_if(condition, self.address + 4 * u64::from(self.entry(condition, place)), [0]) }
    }
}
