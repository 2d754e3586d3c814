//! Copies queries, or keys and values, into the workspace: out of their pages or their transpose, and perhaps from e4m3 to
//! 16 bits.
//!
//! The values do not change, as their scales are left to the attention kernel. A page that does not exist gives zeros.
//!
//! Every warp goes through the lengths by itself, 32 sequences at a time, and takes its turns among their rows.

use core::array::from_fn;

use fmha_params::Span;
use fmha_params::kv::{Operand, Storage};
use fmha_params::ops::repack::{FOOTPRINT, RepackArgs};

use crate::math::{fp8, per_head};
use crate::ptx::global::Global;
use crate::ptx::{cta, global, grid, pdl, warp};

const WARPS: u32 = FOOTPRINT.threads / 32;

crate::entry!(|args: RepackArgs| {
    pdl::launch_dependents();
    pdl::wait();
    multiply_scales(&args);
    let mut turn = grid::cta() * WARPS + warp::index();
    let (writes_offsets, mut first, mut earlier_tokens, mut earlier_turns) = (turn == 0, 0, 0, 0);
    while first < args.batch.size {
        let index = first + warp::lane();
        let (queries, keys) = (args.batch.queries(index, Global), args.batch.keys(index, Global));
        let wanted = if (index < args.batch.size) & (queries.len() >= args.least_queries) { keys.len() } else { 0 };
        let end = earlier_tokens + warp::running_sum(wanted);
        let len = if end <= args.room { wanted } else { 0 };
        if writes_offsets {
            write_offsets(&args, index, queries, end);
        }
        let unseen = if args.offsets.keys == 0 { 0 } else { args.mask.seen(queries.len(), len).start.min(len) };
        let turns = args.turns(len - unseen);
        let end_turn = earlier_turns + warp::running_sum(turns);
        (earlier_tokens, earlier_turns) = (warp::from_lane(end, 31).min(args.room + 1), warp::from_lane(end_turn, 31));
        while turn < earlier_turns {
            let owner = warp::ballot(end_turn <= turn).count_ones();
            let [start, len, unseen, copy_start, first_turn] =
                [keys.start, len, unseen, end - len, end_turn - turns].map(|own| warp::from_lane(own, owner));
            let [token, head, chunk] = args.place(turn - first_turn, warp::lane());
            let token = unseen + token;
            if token < len {
                copy(&args, find(&args, first + owner, start, token), [copy_start + token, head], chunk);
            }
            warp::sync();
            turn += grid::ctas() * WARPS;
        }
        first += 32;
    }
});

fn multiply_scales(args: &RepackArgs) {
    let mut head = cta::thread();
    while grid::cta() == 0 && head < args.scale_count {
        let product = per_head::load(args.scales[0], head, 1.0) * per_head::load(args.sources[0].scale, head, 1.0);
        // SAFETY: the workspace has room for them.
        unsafe { global::store_if(true, args.scales[1].at(head), [product.to_bits()]) };
        head += FOOTPRINT.threads;
    }
    warp::sync();
}

/// Writes those of sequence `index`, whose copy would `end` there.
fn write_offsets(args: &RepackArgs, index: u32, queries: Span, end: u32) {
    let (offsets, size, fits) = (&args.offsets, args.batch.size, end <= args.room);
    let write = |tensor: u64, condition: bool, entry: u32, offset: u32| {
        // SAFETY: each that exists has an entry for every sequence, and one more.
        unsafe { global::store_if((tensor != 0) & (index < size) & condition, tensor + 4 * u64::from(entry), [offset]) }
    };
    write(offsets.keys, index == 0, 0, 0);
    write(offsets.keys, true, index + 1, end.min(args.room));
    write(offsets.fitting_queries, index == 0, 0, queries.start);
    write(offsets.fitting_queries, true, index + 1, if fits { queries.end } else { 0 });
    write(offsets.other_queries, true, index, if fits { args.batch.q_tokens } else { queries.start });
    write(offsets.other_queries, index + 1 == size, size, queries.end);
}

/// The outer index and the token of a sequence's `token` in the sources. Its keys `start` there.
fn find(args: &RepackArgs, sequence: u32, start: u32, token: u32) -> [u32; 2] {
    let ([page, within], pages) = (args.page_size.divide(token), &args.pages);
    if pages.table == 0 {
        return [sequence + page, within];
    }
    let entry = pages.table + u64::from(sequence) * pages.table_stride + 4 * u64::from(start + page);
    // SAFETY: the table has room for all the keys that a sequence can have.
    [unsafe { global::load_as(entry) }, within]
}

/// Copies two chunks, from the `first` on, of one row of each source.
fn copy(args: &RepackArgs, [outer, stored_token]: [u32; 2], [token, head]: [u32; 2], first: u32) {
    let exists = (args.pages.table == 0) | (outer < args.pages.count);
    // Neighbouring lanes store neighbouring chunks, and so whole sectors.
    let chunks = [first, first + (1 << args.width)];
    let is_in_row = |i: usize, chunk: u32| chunk < args.chunks[i];
    let words = [0, 1].map(|i| {
        let (source, from) = (&args.sources[i], args.sources[i].rows.at(outer, stored_token, head));
        // SAFETY: the row is one of the source's, and holds the chunk.
        chunks.map(|chunk| unsafe {
            let is_read = exists & is_in_row(i, chunk);
            if i == 1 && args.token_bits != 0 {
                return gather(source, is_read, [outer, stored_token, head], 8 * chunk);
            }
            if !args.widens {
                return global::load_or_zeros::<4>(is_read, from + u64::from(16 * chunk));
            }
            let [low, high] = global::load_or_zeros(is_read, from + u64::from(8 * chunk));
            [low, high, 0, 0]
        })
    });
    for (i, turn) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let (chunk, mut words) = (chunks[turn], words[i][turn]);
        if args.widens {
            let [[a, b], [c, d]] = [words[0], words[1]].map(fp8::dequantise);
            words = [a, b, c, d];
        }
        let to = args.targets[i].at(0, token, head) + u64::from(16 * chunk);
        // SAFETY: the workspace has room for every row of each source.
        unsafe { global::store_if(is_in_row(i, chunk), to, words) };
    }
}

/// Eight channels of a transposed `source`, from the `first` on, as they would lie in a row.
///
/// # Safety
/// Where they are `read`, they exist.
unsafe fn gather(source: &Operand, is_read: bool, [outer, token, head]: [u32; 3], first: u32) -> [u32; 4] {
    let at = |channel: usize, size: u32| source.rows.at(outer, first + channel as u32, head) + u64::from(size * token);
    // SAFETY: the caller's promise.
    unsafe {
        if source.storage == Storage::TransposedFp8 {
            let bytes: [u32; 8] = from_fn(|i| global::load_byte_or_zero(is_read, at(i, 1)) << (i % 4 * 8));
            return from_fn(|word| if word < 2 { (0..4).fold(0, |all, i| all | bytes[4 * word + i]) } else { 0 });
        }
        let halves: [u32; 8] = from_fn(|i| global::load_half_or_zero(is_read, at(i, 2)));
        from_fn(|word| halves[2 * word] | halves[2 * word + 1] << 16)
    }
}
