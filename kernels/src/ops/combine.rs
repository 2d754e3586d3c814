//! The end of split-KV: combines the partials of the tiles that were split. [`CombineGrid`] says which thread takes what.
//!
//! A warp with an SM to itself takes 5 clocks for an instruction, so all that can comes before the wait for the
//! attention kernel.
//!
//! It also clears the rows of a ragged call that are in no sequence, which spares that a launch.

use core::array::from_fn;
use core::mem::offset_of;

use fmha_params::attention::Args;
use fmha_params::epilogue::Outputs;
use fmha_params::ops::combine::{CombineGrid, Portion, is_sane};
use fmha_params::pipeline::{Header, SplitTile};
use fmha_params::tensor::{PerHead, Rows, clamped};
use fmha_params::{Span, divide};

use crate::epilogue::{OutputRow, partial};
use crate::math::combine::{combine_lanes, combine_parts};
use crate::math::softmax::RowStats;
use crate::ptx::{global, grid, pdl, pin, warp};

crate::entry!(|args: Args, layout: CombineGrid| {
    pdl::launch_dependents();
    let (workspace, warp) = (&args.schedule.workspace, grid::cta() * (CombineGrid::THREADS / 32) + warp::index());
    let [mut index, step] = layout.records(warp);
    let offset = loop {
        // The attention kernel writes a record long before its partials, so even an early look is nearly always right.
        let guess = Guess::read(&args, index);
        let tile = guess.tile();
        let portion = layout.portion(&tile, tile.tokens.wrapping_mul(args.schedule.tile_heads), warp, warp::lane());
        let has_work = warp::any((tile.count > 1) & is_sane(&args, &tile) & !portion.turns.is_empty());
        let truth = match (has_work, layout.is_wide) {
            (false, _) => guess.wait(&args),
            (_, true) => combine::<{ CombineGrid::WIDE as usize }>(&args, layout, &tile, portion, guess),
            (_, false) => combine::<{ CombineGrid::NARROW as usize }>(&args, layout, &tile, portion, guess),
        };
        index += if guess.was_right(truth) { step } else { 0 };
        if index >= warp::uniform(truth.records.min(workspace.records)) {
            break truth.offset;
        }
    };
    if args.outputs.clears_padding {
        let [start, end] = [0, 1].map(|lane| clamped(warp::from_lane(offset, lane), args.batch.q_tokens));
        clear(&args, Span::new(start, end), warp);
    }
});

/// A record, as it was while the attention kernel may still have been running. Each lane has one word.
#[derive(Clone, Copy)]
struct Guess {
    index: u32,
    address: u64,
    word: u32,
}

/// What the attention kernel has left: this lane's word of that record, how many records are in use, and by turns
/// the first and the last of `cu_seqlens_q`.
#[derive(Clone, Copy)]
struct Truth {
    word: u32,
    records: u32,
    offset: u32,
}

impl Guess {
    const WORDS: usize = size_of::<SplitTile>() / 4;

    /// Record number `index`. One that does not exist reads as zeros.
    fn read(args: &Args, index: u32) -> Self {
        let (workspace, word) = (&args.schedule.workspace, warp::lane().min(Self::WORDS as u32 - 1));
        let address = now(if index < workspace.records { workspace.record_at(index) + u64::from(4 * word) } else { 0 });
        // SAFETY: the word lies in one of the workspace's records.
        Self { index, address, word: unsafe { global::load_volatile_or(address != 0, address, 0) } }
    }

    fn tile(self) -> SplitTile {
        let words: [u32; Self::WORDS] = from_fn(|lane| warp::from_lane(self.word, lane as u32));
        // SAFETY: it is integers, for which any bits will do.
        unsafe { core::mem::transmute(words) }
    }

    /// Waits for the attention kernel, and starts loads that may be in flight together with those of the partials.
    fn wait(self, args: &Args) -> Truth {
        let (schedule, batch) = (&args.schedule, &args.batch);
        let records = now(schedule.workspace.address + offset_of!(Header, records) as u64);
        let offset = now(batch.cu_seqlens_q + u64::from(4 * batch.size * (warp::lane() % 2)));
        pdl::wait();
        // A prefetch would not do for the offsets: those of all warps would queue at one line of L2.
        // SAFETY: as in `read`; a planned schedule's workspace starts with a header; only ragged queries have padding.
        unsafe {
            Truth {
                word: global::load_volatile_or(self.address != 0, self.address, 0),
                records: global::load_or(schedule.is_planned, records, u32::MAX),
                offset: global::load_or(args.outputs.clears_padding, offset, 0),
            }
        }
    }

    fn was_right(self, truth: Truth) -> bool {
        !warp::any((self.word != truth.word) | (self.index >= truth.records))
    }
}

/// Combines this warp's `portion` of `tile`, `N` channels for each thread at a time, and stores it if the `guess` was right.
fn combine<const N: usize>(
    args: &Args,
    layout: CombineGrid,
    tile: &SplitTile,
    portion: Portion,
    guess: Guess,
) -> Truth {
    let (schedule, dim, rows) = (&args.schedule, args.v.dim, tile.tokens * args.schedule.tile_heads);
    let Span { start: mut turn, end } = warp::uniform_span(portion.turns);
    let (lanes, first_turn, mut truth) = (warp::uniform(portion.lanes), turn, Truth { word: 0, records: 0, offset: 0 });
    loop {
        let [row, first_column] = layout.place(turn + portion.offset);
        let column = |four: usize| first_column + four as u32 * layout.stride();
        let (exists, row) = (portion.stores & (row < rows), row.min(rows - 1));
        let [token, head] = schedule.by.tile_heads.divide(row);
        let outputs = from_here(&args.outputs, [tile.place[0], tile.place[1] + token, tile.place[2] + head]);
        let partial = |index: u32| schedule.workspace.row_at(tile.first_row(portion.partials.start + index) + row);
        let stride = schedule.workspace.row_at(tile.stride) - schedule.workspace.row_at(0);
        let [first, others, stride] = [partial(0), partial(1).wrapping_sub(stride), stride].map(now);

        if turn == first_turn {
            truth = guess.wait(args);
        }
        let part = |index| {
            let address = if index == 0 { first } else { others.wrapping_add(u64::from(index) * stride) };
            // SAFETY: the record is sane.
            unsafe { partial::load(address, dim, column) }
        };
        // Stream-K cuts most large tiles just once, and their many turns are bound by instructions.
        let (sums, stats) = match N == CombineGrid::WIDE as usize && warp::any(tile.count == 2) {
            true => combine_parts::<N, 2>(portion.partials.len(), part),
            false => combine_parts::<N, { CombineGrid::BATCH as usize }>(portion.partials.len(), part),
        };
        warp::sync();
        let (sums, stats) = combine_lanes(sums, stats, lanes);
        let channels = if guess.was_right(truth) & exists { dim } else { 0 };
        // SAFETY: likewise.
        let target = unsafe { OutputRow::of_result(&outputs, [0; 3], channels, stats, first_column == 0) };
        let target = target.with_value_scale(args, tile.kv_head);
        for four in 0..N / 4 {
            target.store::<4>(column(four), from_fn(|i| sums[4 * four + i]));
        }
        turn += lanes;
        if turn >= end {
            return truth;
        }
    }
}

/// The `outputs` from one row on.
fn from_here(outputs: &Outputs, [outer, token, head]: [u32; 3]) -> Outputs {
    let [out, lse, row_max, row_sum] = [outputs.out, outputs.lse, outputs.row_max, outputs.row_sum].map(|rows| Rows {
        address: now(if rows.exists() { rows.at(outer, token, head) } else { 0 }),
        ..Rows::default()
    });
    let sink = PerHead { address: now(if outputs.sink.exists() { outputs.sink.at(head) } else { 0 }), stride: 0 };
    Outputs { out, lse, row_max, row_sum, sink, ..*outputs }
}

/// Keeps the compiler from putting off the computation of `value`.
fn now(value: u64) -> u64 {
    let mut halves = [value as u32, (value >> 32) as u32];
    pin(&mut halves);
    u64::from(halves[1]) << 32 | u64::from(halves[0])
}

/// Gives the rows outside the `owned` tokens the results of rows that see no key. A warp takes a row at a time.
fn clear(args: &Args, owned: Span, warp: u32) {
    let heads = args.schedule.head_tiles * args.schedule.tile_heads;
    let (rows, mut row) = (warp::uniform((args.batch.q_tokens - owned.len()) * heads), warp);
    while row < rows {
        let (token, head) = divide(row, heads);
        let place = [0, if token < owned.start { token } else { token + owned.len() }, head];
        // SAFETY: the token is one of the call's.
        let target =
            unsafe { OutputRow::of_result(&args.outputs, place, args.v.dim, RowStats::EMPTY, warp::lane() == 0) };
        for first in [0, 256] {
            target.store(first + 8 * warp::lane(), [0.0; 8]);
        }
        row += grid::ctas() * (CombineGrid::THREADS / 32);
    }
}
