//! The exact top-k of a stream of scores, with a running threshold.
//!
//! Keys come in rising order, and those that beat the threshold are appended to a buffer. When that is full, a radix
//! select raises the threshold, and a stable compaction drops what lies below. So the buffer is always in the order of
//! the keys, ties go to the first, and nothing depends on timing.

use core::array::from_fn;

use fmha_params::indexer::BLOCK;

use crate::indexer::packing::{self, BLOCKS, Packing, SPAN, Words, places};
use crate::indexer::radix::{Histogram, Scores};
use crate::indexer::team::Team;
use crate::ptx::{global, shared};

/// The candidates of a row, in shared memory.
#[derive(Clone, Copy)]
pub struct Buffer {
    /// `capacity` scores, and then as many indices.
    address: u32,
    capacity: u32,
    /// How many there are. Scores of 0 follow them, up to a multiple of 4.
    count: u32,
}

impl Scores for Buffer {
    fn len(&self) -> u32 {
        self.count
    }

    fn four(&self, place: u32) -> [u32; 4] {
        shared::load_words_or_zeros(place < self.count, self.address + 4 * place)
    }

    fn clear_if(&mut self, condition: bool, place: u32) {
        shared::store_if(condition, self.address + 4 * place, 0);
    }
}

impl Buffer {
    /// The numbers of the keys whose scores [`four`](Scores::four) gives.
    pub fn indices(&self, place: u32) -> [u32; 4] {
        shared::load_words_or_zeros(place < self.count, self.address + 4 * (self.capacity + place))
    }

    /// Appends, in their order, the keys that beat `bar`, and says whether they fit. If not, it appends none. The team
    /// meets before it writes, so they may have come from the buffer.
    fn append(&mut self, team: &mut Team, scores: Words, index: impl Fn(usize, usize) -> u32, bar: u32) -> bool {
        let packing = Packing::new(team, scores, BLOCKS as u32, bar);
        let [before, total] = team.sums(packing.count());
        if self.count + total > self.capacity {
            return false;
        }
        packing.store(self.address + 4 * (self.count + before), |block, key, is_kept, word| {
            shared::store_if(is_kept, word, scores[block][key]);
            shared::store_if(is_kept, word + 4 * self.capacity, index(block, key));
        });
        self.count += total;
        let padding = self.count + team.thread();
        self.clear_if(padding < self.count.next_multiple_of(4), padding);
        true
    }

    /// Keeps the candidates that beat `bar`.
    fn compact(&mut self, team: &mut Team, bar: u32) {
        let (old, mut first) = (*self, 0);
        self.count = 0;
        while first < old.count {
            let places = places(team, first + SPAN * team.warp);
            let (scores, indices) = (places.map(|place| old.four(place)), places.map(|place| old.indices(place)));
            self.append(team, scores, |block, key| indices[block][key], bar);
            first += SPAN * team.warps;
        }
    }
}

/// The best keys of one row so far.
pub struct Selection {
    /// The warps that select.
    pub team: Team,
    /// Their candidates.
    pub buffer: Buffer,
    histogram: Histogram,
    topk: u32,
}

impl Selection {
    /// `buffer` has room for `capacity` candidates: a multiple of 4, and at least `topk` and a [`SPAN`] for each warp.
    pub fn new(team: Team, topk: u32, buffer: u32, capacity: u32, histogram: u32) -> Self {
        let (buffer, histogram) = (Buffer { address: buffer, capacity, count: 0 }, Histogram::new(&team, histogram));
        Self { team, buffer, histogram, topk }
    }

    /// Leaves in the buffer the best `topk` of the keys from `start` to `end`. `read` gives the scores of this warp's from
    /// a key on.
    pub fn select(&mut self, [start, end]: [u32; 2], mut read: impl FnMut(u32) -> Words) {
        let Self { team, buffer, histogram, topk } = self;
        let (mut first, mut scores, mut is_full) = (start, [[0; 4]; BLOCKS], false);
        // At least `topk` candidates reach the threshold, unless it is 0. This thread has met no score above `highest`.
        let (mut threshold, mut highest) = (0, 0);
        buffer.count = 0;
        loop {
            while first < end {
                if !is_full {
                    scores = read(first + SPAN * team.warp);
                }
                highest = packing::highest(scores, highest);
                let own = first + SPAN * team.warp + 4 * team.lane;
                is_full = !buffer.append(team, scores, |block, key| own + BLOCK * block as u32 + key as u32, threshold);
                if is_full {
                    break;
                }
                first += SPAN * team.warps;
            }
            if buffer.count > *topk {
                // Until the end, a threshold that is a little low saves passes.
                let (room, range) = (buffer.capacity - *topk, [threshold, team.max(highest)]);
                let spare = if is_full { (room / 8).min(room - SPAN * team.warps) } else { 0 };
                threshold = histogram.threshold(team, buffer, range, *topk, spare);
                buffer.compact(team, threshold - 1);
            }
            if !is_full {
                return team.sync();
            }
        }
    }

    /// Writes a row of the result: the chosen keys, and then -1. `unscored` keys were chosen with no selection.
    ///
    /// # Safety
    /// `row` is a row of the call's result.
    pub unsafe fn write(&self, row: u64, unscored: u32) {
        let (Self { team, buffer, .. }, mut first) = (self, SPAN / 4 * self.team.warp);
        while first < self.topk {
            let places: [u32; BLOCKS] = from_fn(|i| first + team.lane + 32 * i as u32);
            let chosen = places.map(|place| shared::load(buffer.address + 4 * (buffer.capacity + place)));
            for i in 0..BLOCKS {
                let otherwise = if places[i] < unscored { places[i] } else { u32::MAX };
                let index = if places[i] < buffer.count { chosen[i] } else { otherwise };
                let address = row + 4 * u64::from(places[0]) + 128 * i as u64;
                // SAFETY: the caller's promise.
                unsafe { global::store_if(places[i] < self.topk, address, [index]) };
            }
            first += SPAN / 4 * team.warps;
        }
    }
}
