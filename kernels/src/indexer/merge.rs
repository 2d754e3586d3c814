//! Selects among what the parts of a split row have left in the workspace. A CTA takes one row.
//!
//! The parts follow each other in the order of the keys. If they hold many scores, the best `topk` *chunks* are selected
//! first, by their maxima. No other chunk holds a chosen key, since each of those has a better one.

use fmha_params::divide;
use fmha_params::indexer::{BLOCK, IndexArgs, Lists, MergePlan, Split};

use super::packing::{self, BLOCKS, Packing, SPAN, Words};
use super::radix::{Histogram, Scores};
use super::team::Team;
use crate::ptx::{copy, global, grid, pdl, shared, warp};

crate::named_barriers! {
    /// The whole CTA.
    TEAM[1]: 512;
}

/// The scores that the CTA's registers hold.
const AT_ONCE: u32 = MergePlan::WARPS * SPAN;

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
    // Selecting chunks takes as long as reading about so many more.
    let mut takes_maxima = len / Lists::CHUNK > topk + 3 * SPAN / 4;
    let (address, len) = if takes_maxima { (maxima, len / Lists::CHUNK) } else { (scores, len) };
    let (mut source, mut range) = (Source::new(address, len, false), [0, u32::MAX]);
    let chosen = loop {
        source.copy(&team);
        let threshold = histogram.threshold(&mut team, &mut source, range, topk, 0);
        let offset = if takes_maxima { MergePlan::CHUNKS } else { MergePlan::CHOSEN };
        let (count, highest) = list(&mut team, &mut source, threshold, offset);
        if !takes_maxima {
            team.sync();
            break count;
        }
        // The team meets here too, which makes the list whole.
        range = [threshold, team.max(highest)];
        (source, takes_maxima) = (Source::new(scores, count * Lists::CHUNK, true), false);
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

/// Lists at `offset` in shared memory the places of the scores that reach `threshold`. Returns their count, and the best
/// score that this thread has met.
fn list(team: &mut Team, source: &mut Source, threshold: u32, offset: u32) -> (u32, u32) {
    let (span, mut first, mut count, mut highest) = (source.blocks * BLOCK, 0, 0, 0);
    while first < source.len {
        let start = first + span * team.warp;
        let scores = source.words(team, start);
        let packing = Packing::new(team, scores, source.blocks, threshold - 1);
        let ([before, total], own) = (team.sums(packing.count()), start + 4 * team.lane);
        packing.store(shared::base() + offset + 4 * (count + before), |block, key, is_kept, word| {
            shared::store_if(is_kept, word, own + BLOCK * block as u32 + key as u32);
        });
        if offset == MergePlan::CHUNKS {
            highest = packing::highest(scores, highest);
        }
        (first, count) = (first + span * team.warps, count + total);
    }
    (count, highest)
}

/// An array of the row's lists, or those of its chunks that are listed at [`MergePlan::CHUNKS`].
struct Source {
    address: u64,
    /// A multiple of 4.
    len: u32,
    is_listed: bool,
    blocks: u32,
    /// The scores that were read last, and where they start. Usually one reading has them all, and serves every pass.
    held: (Words, u32),
    /// Otherwise so many have a copy at [`MergePlan::COPY`]. L1 is too small beside the shared memory.
    copied: u32,
}

impl Source {
    const NOTHING: u32 = u32::MAX;

    fn new(address: u64, len: u32, is_listed: bool) -> Self {
        let blocks = len.div_ceil(MergePlan::WARPS * BLOCK).min(BLOCKS as u32);
        Self { address, len, is_listed, blocks, held: ([[0; 4]; BLOCKS], Self::NOTHING), copied: 0 }
    }

    /// Copies as many to shared memory as fit, unless the registers hold them all.
    fn copy(&mut self, team: &Team) {
        if self.len > AT_ONCE {
            self.copied = self.len.next_multiple_of(AT_ONCE).min(MergePlan::copied(crate::VARIANT.arch));
            let mut first = 0;
            while first < self.copied {
                for place in packing::places(team, first + SPAN * team.warp) {
                    let (exists, to) = (place < self.len, shared::base() + MergePlan::COPY + 4 * place);
                    // SAFETY: the array has these entries.
                    unsafe {
                        copy::exactly::<16>(true, exists, to, self.address + 4 * u64::from(self.entry(exists, place)))
                    };
                }
                first += AT_ONCE;
            }
            // Each thread reads only what it has copied.
            copy::commit();
            copy::wait::<0>();
        }
    }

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

    fn blocks(&self) -> u32 {
        self.blocks
    }

    fn words(&mut self, team: &Team, first: u32) -> Words {
        let places = packing::places(team, first);
        if first < self.copied {
            self.held.0 = places.map(|place| shared::load_words(shared::base() + MergePlan::COPY + 4 * place));
        } else if self.held.1 != first {
            for block in 0..BLOCKS {
                if (block as u32) < self.blocks {
                    self.held.0[block] = self.four(places[block]);
                }
            }
        }
        self.held.1 = first;
        self.held.0
    }

    fn clear_if(&mut self, condition: bool, place: u32) {
        (self.held.1, self.copied) = (Self::NOTHING, 0);
        // SAFETY: likewise, and no other CTA uses it.
        unsafe { global::store_if(condition, self.address + 4 * u64::from(self.entry(condition, place)), [0]) }
    }
}
