//! The copiers of half rows over sparse KV. FP8 rows wait in registers for their stage.

use fmha_params::attention::SparseArgs;
use fmha_params::kv::{Format, Place};
use fmha_params::pipeline::layout::SLAB_COLUMNS;

use crate::attention::sm100::general::config::{CTAS, KEYS, READS_FP8, next_work};
use crate::attention::sm100::general::half_rows::{CHANNELS, Copier, Half, ROWS, SLABS};
use crate::attention::sm100::general::pipelines::Pipelines;
use crate::kv::format::{self, Scales};
use crate::kv::sparse::Entry;
use crate::math::fp8;
use crate::ptx::barrier::Barrier;
use crate::ptx::{global, shared, warp};

/// The whole role.
pub fn run(call: &SparseArgs, pipelines: Pipelines, copier: u32) {
    let (mut works, (copier, mut turns)) = (pipelines.rings.works.consumer(), Copier::new(pipelines, copier));
    while let Some(work) = next_work(&mut works) {
        let entry = |block| Entry::in_shared_block(call, &work, block, KEYS, copier.looked_up_row());
        let blocks = warp::uniform_span(work.blocks);
        let mut block = blocks.start + turns.turn;
        let mut lookups = [block, block + CTAS].map(|block| entry(block).fetch(call, &work));
        copier.copy_queries(&call.args, &work, &mut turns);
        while block < blocks.end {
            let own = entry(block);
            let place = own.place(call, lookups[0]);
            block += CTAS;
            lookups = [lookups[1], entry(block + CTAS).fetch(call, &work)];
            if READS_FP8 && own.pool.format != Format::Plain {
                let codes = copier.load_codes(place);
                if block < blocks.end {
                    copier.prefetch_codes(entry(block).place(call, lookups[0]));
                }
                copier.store(codes, turns.acquire());
            } else {
                copier.copy_keys(&call.args, place.exists, place.channels, 0, &mut turns);
            }
        }
        turns.turn = block - blocks.end;
    }
}

/// A lane's 8 channels of each slab of its FP8 rows. A row that does not exist is all zeros.
struct Codes {
    /// The last slab of the second half is in bf16, and takes the last two pairs of words.
    words: [[[u32; 2]; SLABS + 1]; ROWS],
    /// Those of the looked-up row's half.
    scales: Scales<1>,
}

impl Copier {
    /// Starts the loads of rows in [`Format::V4`].
    fn load_codes(self, place: Place) -> Codes {
        let (part, has_rope) = (u64::from(warp::lane() % 8), self.half != 0);
        // SAFETY: every offset below lies within a row of that format or its scales, and the row lies in its pool.
        let load = |exists, address| unsafe { global::load_or_zeros::<2>(exists, address) };
        let words = Self::rows(place.exists, place.channels + u64::from(CHANNELS * self.half)).map(|(exists, from)| {
            let [a, b, c] = [0, 1, 2].map(|slab| load(exists, from + 8 * part + slab * u64::from(SLAB_COLUMNS)));
            let last = from + u64::from(3 * SLAB_COLUMNS) + ((8 * part) << self.half);
            [a, b, c, load(exists, last), load(exists & has_rope, last + 8)]
        });
        // SAFETY: likewise.
        let scales = unsafe { global::load_or(place.exists, place.scales + u64::from(4 * self.half), 0) };
        Codes { words, scales: Scales([scales]) }
    }

    /// Brings the next such rows into L2, as the registers hold too few to wait for DRAM. Two lanes have each `place`.
    fn prefetch_codes(self, place: Place) {
        let (first, is_second) = (place.channels + u64::from(CHANNELS * self.half), warp::lane() & ROWS as u32 != 0);
        global::prefetch(first + if is_second { 128 } else { 0 });
        global::prefetch(if is_second { place.scales } else { first + u64::from(CHANNELS - 1 + 64 * self.half) });
    }

    /// Dequantises them into a stage.
    fn store(self, Codes { words, scales }: Codes, (tile, full): (Half, Barrier)) {
        // The last byte of a row's scales is padding, and may hold anything.
        let scales = Scales([scales.0[0] & u32::MAX >> (8 * self.half)]);
        let store_with = |decode: fn([u32; 2], Scales<1>, u32) -> [u32; 4]| {
            for row in 0..ROWS {
                let scales = Scales([warp::from_neighbour::<8>(scales.0[0], row as u32)]);
                for slab in 0..SLABS {
                    let is_rope = slab == SLABS - 1 && self.half != 0;
                    let ([a, b], [c, d]) = (words[row][slab], words[row][SLABS]);
                    let pairs = if is_rope { [a, b, c, d] } else { decode([a, b], scales, slab as u32) };
                    shared::store_words_if(true, self.target(tile, row, slab), pairs);
                }
            }
        };
        if warp::any(scales.large()[0] != 0) {
            core::hint::cold_path();
            store_with(|words, scales, slab| format::decode_any(words, scales.of(Format::V4, slab)));
        } else {
            store_with(|words, scales, slab| {
                format::pairs_times(words, (scales.exponent(slab) << 7) + (fp8::UNIT - (127 << 7)))
            });
        }
        shared::fence_for_async();
        full.arrive_if(true);
    }
}
