//! The radix select: the threshold that leaves so many of some scores.
//!
//! Each pass counts the scores of a range in bins, from the top down, and goes on with the bin in which the last chosen
//! key lies. Every thread of the team looks after eight bins, so a larger team needs fewer passes.

use core::array::from_fn;
use core::hint::select_unpredictable;

use fmha_params::indexer::{BINS, BLOCK};

use super::packing::{BLOCKS, Words, places};
use super::team::Team;
use crate::ptx::{shared, warp};

/// Scores in the order of their keys, which can be read many times.
pub trait Scores {
    /// How many there are.
    fn len(&self) -> u32;

    /// The four from `place` on, which is a multiple of 4. Those past the end are 0.
    fn four(&self, place: u32) -> [u32; 4];

    /// Makes one of them 0, in the lanes with `condition`. All threads make the same calls.
    fn clear_if(&mut self, condition: bool, place: u32);

    /// How many of its [`BLOCKS`] a warp uses. Fewer deal a few scores to more warps.
    fn blocks(&self) -> u32 {
        BLOCKS as u32
    }

    /// This lane's in those blocks, if its warp's start at `first`.
    fn words(&mut self, team: &Team, first: u32) -> Words {
        places(team, first).map(|place| self.four(place))
    }
}

/// A team's [`BINS`] for each warp. Then come one for the scores that are out of range, and the result of a pass.
#[derive(Clone, Copy)]
pub struct Histogram(u32);

impl Histogram {
    /// Clears it. The team must meet before it is used.
    pub fn new(team: &Team, address: u32) -> Self {
        let histogram = Self(address);
        histogram.clear(team);
        histogram
    }

    /// A threshold that `topk` of the `scores` reach, or up to `spare` more. It is not 0, so fewer may.
    ///
    /// At least `topk` lie in `low..=top`, and none above. Of the ties at the threshold, those too many are cleared.
    pub fn threshold(
        self,
        team: &mut Team,
        scores: &mut impl Scores,
        [low, top]: [u32; 2],
        topk: u32,
        spare: u32,
    ) -> u32 {
        let (bits, mut top, mut wanted) = ((BINS * team.warps).trailing_zeros(), top, topk);
        // A score's bin is given by all but its lowest `shift` bits.
        let mut shift = (32 - (top - low).leading_zeros()).saturating_sub(bits);
        shift += ((top >> shift) - (low >> shift)) >> bits;
        loop {
            self.count(team, scores, top >> shift, shift);
            let [bin, missing, excess, _] = self.find(team, wanted);
            let start = ((top >> shift) - bin) << shift;
            if (excess <= spare) | (shift == 0) {
                let threshold = start.max(low).max(1);
                if excess > spare {
                    clear_ties(team, scores, threshold, missing);
                }
                return threshold;
            }
            (top, wanted, shift) = (start + ((1 << shift) - 1), missing, shift.saturating_sub(bits));
        }
    }

    fn count(self, team: &Team, scores: &mut impl Scores, top: u32, shift: u32) {
        let (span, mut first) = (scores.blocks() * BLOCK, scores.blocks() * BLOCK * team.warp);
        while first < scores.len() {
            let words = scores.words(team, first);
            for block in 0..BLOCKS {
                if (block as u32) < scores.blocks() {
                    // The assembler would branch round an atomic that is predicated.
                    let bins = words[block].map(|score| top.wrapping_sub(score >> shift).min(BINS * team.warps));
                    bins.into_iter().for_each(|bin| shared::increment(self.0 + 4 * bin));
                }
            }
            first += span * team.warps;
        }
        team.sync();
    }

    /// The bin that holds the `wanted`th best score, how many of its scores are wanted, and how many are not. It leaves
    /// the bins clear.
    fn find(self, team: &mut Team, wanted: u32) -> [u32; 4] {
        // Half the lanes start with their second half, so that no two meet in a bank.
        let is_swapped = team.lane & 4 != 0;
        let halves =
            [0, 16].map(|half| shared::load_words::<4>(self.0 + 32 * team.thread() + (half ^ (4 * (team.lane & 4)))));
        let own = halves.into_iter().map(|half| half.into_iter().sum::<u32>()).sum();
        let (in_warp, result) = (warp::sum(own), self.0 + 4 * BINS * team.warps + 16);
        let wanted = wanted.wrapping_sub(team.sums(in_warp)[0]);
        self.clear(team);
        if wanted.wrapping_sub(1) < in_warp {
            let mut sums: [u32; 8] =
                from_fn(|i| select_unpredictable(is_swapped, halves[1 - i / 4][i % 4], halves[i / 4][i % 4]));
            (1..8).for_each(|i| sums[i] += sums[i - 1]);
            let wanted = wanted.wrapping_sub(team.in_earlier_lanes(own));
            // The scores down to the end of each bin, less those wanted. Before the bin that is sought, that wraps round.
            let surplus = sums.map(|sum| sum.wrapping_sub(wanted));
            let bin = surplus.into_iter().fold(8 * team.thread(), |bin, it| bin + (it >> 31));
            let missing = surplus.into_iter().fold(wanted.wrapping_neg(), u32::max).wrapping_neg();
            let excess = surplus.into_iter().fold(u32::MAX, u32::min);
            shared::store_words_if(wanted.wrapping_sub(1) < own, result, [bin, missing, excess, 0]);
        }
        team.sync();
        shared::load_words(result).map(warp::uniform)
    }

    fn clear(self, team: &Team) {
        for half in 0..2 {
            shared::store_words_if(true, self.0 + 4 * BINS * team.warp + 16 * (32 * half + team.lane), [0; 4]);
        }
    }
}

/// Clears all but the first `allowed` of the scores that equal `threshold`.
fn clear_ties(team: &mut Team, scores: &mut impl Scores, threshold: u32, allowed: u32) {
    let (mut first, mut seen) = (0, 0);
    while first < scores.len() {
        let place = first + 4 * team.thread();
        let are_tied = scores.four(place).map(|score| score == threshold);
        let own = are_tied.into_iter().map(u32::from).sum();
        let [before, total] = team.sums(warp::sum(own));
        let mut rank = seen + before + team.in_earlier_lanes(own);
        for key in 0..4 {
            scores.clear_if(are_tied[key] & (rank >= allowed), place + key as u32);
            rank += u32::from(are_tied[key]);
        }
        (first, seen) = (first + 4 * team.threads(), seen + total);
    }
    team.sync();
}
