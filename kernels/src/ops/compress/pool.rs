//! Pools tokens into entries, with a softmax for each channel.
//!
//! A thread takes four channels of eight tokens, and has all 16 loads in flight at once.
//!
//! | Ratio | A warp takes | An entry of 512 channels takes |
//! |---|---|---|
//! | 4 | 128 channels of all 8 terms | a CTA |
//! | 128 | 32 channels of 32 terms | 16 CTAs, each of which combines its 16 parts in shared memory |
//!
//! Which thread has which term depends on the entry alone, and a ring holds the inputs exactly. So an entry's bits do
//! not depend on which call brought a token.

use core::array::from_fn;
use core::f32::consts::LOG2_E;

use fmha_params::ops::compress::{CHANNELS, CompressArgs, PARTS, Sequence, TERMS};
use fmha_params::ops::row::{THREADS, WARPS};
use fmha_params::tensor::Memory;

use super::entry::{self, NO_SLOT};
use super::input;
use crate::ops::row::{self, Lane};
use crate::ptx::global::Global;
use crate::ptx::{cta, global, grid, math, pdl, shared, warp};

/// Where, behind a CTA's pooled channels in shared memory, each warp leaves the position and the slot of its entry.
const PLACES: u32 = 4 * CHANNELS * THREADS;
/// Weights are at most 2 to this power, so that no sum of 128 finite terms overflows.
const HEADROOM: f32 = -7.0;

type Terms<T> = [[T; CHANNELS as usize]; TERMS as usize];

crate::entry!(|args: CompressArgs| {
    let warp = grid::cta() * WARPS + warp::index();
    let (room, member) = (warp >> args.warp_bits(), warp & ((1 << args.warp_bits()) - 1));
    pdl::wait();
    // In this order, the next kernel may read the call's inputs before its own wait.
    pdl::launch_dependents();
    let place = if room < args.entries { compute(&args, room, member) } else { [0, NO_SLOT] };
    if args.overlaps {
        return store_entries(&args, place);
    }
    let is_stored = (room < args.entries) & (member == 0) & (warp::lane() == 0);
    // SAFETY: the workspace has a place for each room.
    unsafe { global::store_if(is_stored, args.places + 8 * u64::from(room), place) }
});

/// At ratio 4 a CTA has whole entries, as many channels as one warp takes through the row pipeline.
fn store_entries(args: &CompressArgs, place: [u32; 2]) {
    let lane = Lane::new(args.width);
    shared::store_words_if(warp::lane() == 0, shared::base() + PLACES + 8 * warp::index(), place);
    cta::sync();
    if warp::index() == 0 {
        let place = shared::load_words(shared::base() + PLACES + 8 * lane.row);
        let pooled = shared::base() + 4 * args.width.dim() * lane.row;
        entry::store(args, lane, place, |offset| shared::load_words(pooled + offset));
    }
}

/// The work of one of the warps of the entry in `room`. The first lane of the first gets its position and slot.
fn compute(args: &CompressArgs, room: u32, member: u32) -> [u32; 2] {
    let (index, nth) = owner(args, room);
    // SAFETY: the owner is one of the batch's.
    let sequence = unsafe { args.sequence(index, Global) };
    let (positions, bits) = (sequence.positions(), args.ratio_bits());
    let [first, end] = [positions.start, positions.end].map(|position| position >> bits);
    let exists = warp::any((nth < end - first) & (sequence.ring < args.rings));

    let entry = first.wrapping_add(nth);
    let [column, row] = args.cache.page_size.divide(entry);
    let is_first = (member == 0) & (warp::lane() == 0);
    let listed = args.page_table.at(index, 0, 0) + 4 * u64::from(column);
    // SAFETY: the table has this column.
    let page = unsafe { global::load_or(is_first & exists & (column < args.max_pages), listed, u32::MAX) };
    if exists {
        // The row pipeline finds both lines of the angles in L2.
        row::prefetch_weight(&args.transform, Lane::new(args.width));
        global::prefetch_if(
            (member == 0) & (warp::lane() < 2),
            args.transform.angles(entry << bits) + u64::from(128 * warp::lane()),
        );
        pool(args, index, sequence, entry, member, args.pooled + u64::from(room) * u64::from(4 * args.width.dim()));
    }
    [entry << bits, if page < args.pages { page * args.cache.page_size.value() + row } else { NO_SLOT }]
}

/// The sequence that `room` belongs to, and how many of its rooms come before. With senseless offsets, any sequence.
fn owner(args: &CompressArgs, room: u32) -> (u32, u32) {
    if args.search_step == 0 {
        return args.entries_each.divide(room).into();
    }
    let (mut found, mut step) = (0, args.search_step);
    loop {
        let sequence = found + warp::lane() * step;
        // SAFETY: there is an offset for each sequence, and one more.
        let row =
            unsafe { Global.read_clamped(args.batch.cu_seqlens_q, sequence.min(args.batch.size), args.batch.q_tokens) };
        let first = args.first_entry(sequence, row);
        let lane = 31 - (warp::ballot((sequence < args.batch.size) & (first <= room)) | 1).leading_zeros();
        (found, step) = (found + lane * step, step / 32);
        if step == 0 {
            return (found, room.wrapping_sub(warp::from_lane(first, lane)));
        }
    }
}

/// Writes this warp's channels of `entry` to the row at `pooled` or, at ratio 4, to shared memory.
fn pool(args: &CompressArgs, index: u32, sequence: Sequence, entry: u32, member: u32, pooled: u64) {
    let (column, part) = match args.overlaps {
        true => (CHANNELS * (32 * member + warp::lane()), 0),
        false => (32 * (member / WARPS) + CHANNELS * (cta::thread() % 8), cta::thread() / 8),
    };
    // Before the first entry at ratio 4, this wraps round.
    let first = (entry << args.ratio_bits()).wrapping_sub(if args.overlaps { 4 } else { 0 }) + TERMS * part;
    let (values, scores) = load(args, index, sequence, first, column);
    let partials: [Partial; CHANNELS as usize] =
        from_fn(|c| Partial::over(from_fn::<_, { TERMS as usize }, _>(|term| (scores[term][c], values[term][c]))));
    if args.overlaps {
        let means = partials.map(|it| it.mean().to_bits());
        return shared::store_words_if(true, shared::base() + 4 * CHANNELS * cta::thread(), means);
    }
    // Each of a partial's three numbers is an array of `[part, channel]`.
    let array = |field: usize| shared::base() + field as u32 * (4 * 32 * PARTS);
    for field in 0..3 {
        let words = partials.map(|it| [it.max, it.weight, it.sum][field].to_bits());
        shared::store_words_if(true, array(field) + 4 * CHANNELS * cta::thread(), words);
    }
    cta::sync();
    if member.is_multiple_of(WARPS) {
        let whole = Partial::combine(from_fn(|part| {
            let read = |field| f32::from_bits(shared::load(array(field) + 4 * (32 * part as u32 + warp::lane())));
            Partial { max: read(0), weight: read(1), sum: read(2) }
        }));
        let column = 32 * (member / WARPS) + warp::lane();
        // SAFETY: the workspace has this row.
        unsafe { global::store_if(true, pooled + u64::from(4 * column), [whole.mean().to_bits()]) }
    }
}

/// The values and the biased gates of the tokens from position `first` on, for the channels from `column` on.
fn load(args: &CompressArgs, index: u32, sequence: Sequence, first: u32, column: u32) -> (Terms<f32>, Terms<f32>) {
    let position = |term: usize| first.wrapping_add(term as u32);
    let exists = |term: usize| term >= 4 || first as i32 >= 0;
    let is_new = |term: usize| position(term) as i32 >= sequence.positions().start as i32;
    // At ratio 4 an entry's own tokens give their second halves.
    let skipped = |term: usize| if term >= 4 { args.columns() - args.width.dim() } else { 0 };

    let bias = args.bias + u64::from(4 * ((first & ((1 << args.ratio_bits()) - 1)) * args.columns() + column));
    let load_biases = || -> Terms<u32> {
        from_fn(|term| {
            let row = term as u32 & ((1 << args.ratio_bits()) - 1);
            // SAFETY: the bias has a row for each token of an entry.
            unsafe { global::load(bias + u64::from(4 * (row * args.columns() + skipped(term)))) }
        })
    };
    let token = |term: usize, input: usize| args.inputs[input].at(index, sequence.row(position(term)), 0);
    // The usual case in prefill, in which an address is one addition. What is read once leaves L2 to the pooled rows.
    let new = |term: usize, input: usize, size: u32| {
        let step = term as u64 * args.inputs[input].strides[1] + u64::from(size * skipped(term));
        token(0, input) + u64::from(size * column) + step
    };
    let (inputs, biases): ([[[f32; 4]; 2]; TERMS as usize], _) = if warp::any(!is_new(0)) {
        let ring = args.state.at(sequence.ring, 0, 0) + u64::from(4 * column);
        let words: [[_; 2]; TERMS as usize] = from_fn(|term| {
            let row = ring + u64::from(args.ring_rows.divide(position(term))[1]) * args.state.strides[1];
            from_fn(|input| {
                let kept = row + u64::from(4 * (input as u32 * args.columns() + skipped(term)));
                let new = token(term, input) + input::offset(args, column) + input::offset(args, skipped(term));
                // SAFETY: the entry ends within the call's tokens, and the ring is one of the state's.
                unsafe { global::load_or_zeros(exists(term), if is_new(term) { new } else { kept }) }
            })
        });
        let biases = load_biases();
        (from_fn(|term| words[term].map(|input| input::widen(args.is_bf16 & is_new(term), column, input))), biases)
    } else if args.is_bf16 {
        // SAFETY: all of the tokens are the call's.
        let pairs = from_fn(|term| from_fn(|input| unsafe { global::load_once::<2>(new(term, input, 2)) }));
        let biases = load_biases();
        (pairs.map(|term: [_; 2]| term.map(|input| math::unpack_all(&input))), biases)
    } else {
        // SAFETY: likewise.
        (
            from_fn(|term| from_fn(|input| unsafe { global::load_once(new(term, input, 4)) }.map(f32::from_bits))),
            load_biases(),
        )
    };
    let score = |term: usize, c: usize| inputs[term][1][c] + f32::from_bits(biases[term][c]);
    (
        inputs.map(|term| term[0]),
        from_fn(|term| from_fn(|c| if exists(term) { score(term, c) } else { f32::NEG_INFINITY })),
    )
}

/// One channel's softmax over some of its terms.
#[derive(Clone, Copy)]
struct Partial {
    /// The largest score. It is finite if all are minus infinity, so that their weights are 0.
    max: f32,
    /// The sum of the weights.
    weight: f32,
    /// The sum of the weighted values.
    sum: f32,
}

impl Partial {
    /// Over pairs of a score and a value.
    fn over<const N: usize>(terms: [(f32, f32); N]) -> Self {
        let max = terms.into_iter().fold(f32::MIN, |max, (score, _)| max.max(score));
        terms.into_iter().fold(Self { max, weight: 0.0, sum: 0.0 }, |it, (score, value)| {
            let weight = math::exp2(math::fma(score - max, LOG2_E, HEADROOM));
            Self { max, weight: it.weight + weight, sum: math::fma(weight, value, it.sum) }
        })
    }

    fn combine(parts: [Self; PARTS as usize]) -> Self {
        let max = parts.into_iter().fold(f32::MIN, |max, part| max.max(part.max));
        parts.into_iter().fold(Self { max, weight: 0.0, sum: 0.0 }, |it, part| {
            let factor = math::exp(part.max - max);
            Self { max, weight: math::fma(part.weight, factor, it.weight), sum: math::fma(part.sum, factor, it.sum) }
        })
    }

    fn mean(self) -> f32 {
        self.sum * math::reciprocal(self.weight)
    }
}
