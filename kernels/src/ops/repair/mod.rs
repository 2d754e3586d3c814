//! Keeps NaN in hidden keys from the results, in calls with `bias` or `key_ranges`.
//!
//! A probability of 0 does not hide a NaN in V. The loaders clear what lies before the first key that a tile sees and
//! after its last, but these two options can also hide keys in between. So this kernel follows the others, looks for
//! rows that are not finite, and computes each of them again from the keys that it sees. Usually it finds none.

mod row;

use fmha_params::attention::Args;
use fmha_params::ops::repair::{RepairArgs, THREADS};
use fmha_params::pipeline::{Call, TokenTile, Work};
use fmha_params::tensor::Memory;
use fmha_params::{Span, divide};

use crate::ptx::global::Global;
use crate::ptx::{cta, global, grid, math, pdl, warp};

crate::named_barriers! {
    EVERYONE[1]: THREADS;
}

crate::entry!(|args: Args, repair: RepairArgs| run(&args, &repair));

fn run(args: &Args, repair: &RepairArgs) {
    pdl::launch_dependents();
    pdl::wait();
    let first = grid::cta() * repair.share;
    let rows = Span::new(first, (first + repair.share).min(repair.tokens * repair.heads));
    if !args.score_mod.bias.is_active() && !may_have_gaps(args, repair, rows) {
        return;
    }
    // Eight lanes look at each of four rows.
    let mut first = rows.start + 4 * warp::index();
    while first < rows.end {
        let own = first + warp::lane() / 8;
        let mut spoiled =
            warp::ballot(is_spoiled(args, divide(own.min(rows.end - 1), repair.heads)) & (own < rows.end));
        while spoiled != 0 {
            let index = spoiled.trailing_zeros() / 8;
            let (token, head) = divide(first + index, repair.heads);
            let work = work_of(args, token);
            if warp::any(work.tokens != 0) {
                row::compute(args, Work { head, kv_head: divide(head, args.schedule.group).0, ..work });
            }
            spoiled &= !(0xFF << (8 * index));
        }
        first += THREADS / 8;
    }
}

/// Whether `key_ranges` may have left a gap in a tile that holds some of `rows`. There is none if each token sees its own key.
fn may_have_gaps(args: &Args, repair: &RepairArgs, rows: Span) -> bool {
    let [first, last] = [rows.start, rows.end - 1].map(|row| divide(row, repair.heads).0);
    let (mut token, end) = (first.saturating_sub(repair.reach), repair.tokens.min(last + repair.reach));
    let mut misses_itself = false;
    while token < end {
        let work = work_of(args, (token + cta::thread()).min(end - 1));
        if work.tokens != 0 {
            misses_itself |= !args.keys_of(&work, 0, Global).contains(args.mask.position(work.view) as u32);
        }
        token += THREADS;
    }
    EVERYONE.any(misses_itself)
}

/// Whether this lane's eighth of the output for `(token, head)` holds an infinity or a NaN.
fn is_spoiled(args: &Args, (token, head): (u32, u32)) -> bool {
    let ((outer, token), is_f32) = (divide(token, args.batch.q_tokens), args.outputs.unnormalised);
    let (row, bytes) = (args.outputs.out.at(outer, token, head), args.v.dim * if is_f32 { 4 } else { 2 });
    let (mut passed, mut sum) = (0, 0.0);
    while passed < bytes {
        for offset in [0, 128].map(|part| passed + part + warp::lane() % 8 * 16) {
            // SAFETY: the row is one of the output's, and has those bytes.
            for word in unsafe { global::load_or_zeros::<4>(offset < bytes, row + u64::from(offset)) } {
                let values = if is_f32 { [f32::from_bits(word); 2] } else { math::unpack(word) };
                sum = math::fma(values[0], 0.0, math::fma(values[1], 0.0, sum));
            }
        }
        passed += 256;
    }
    sum != 0.0
}

/// The tile that holds just this one among all the tokens of `q`. It is empty if that is in no sequence.
fn work_of(args: &Args, token: u32) -> Work {
    let (batch, (mut sequence, token)) = (&args.batch, divide(token, args.batch.q_tokens));
    let mut count = if batch.cu_seqlens_q == 0 { 1 } else { batch.size };
    while count > 1 {
        count = count.div_ceil(2);
        let later = (sequence + count).min(batch.size - 1);
        // SAFETY: there is an offset for each sequence.
        sequence =
            if unsafe { Global.read_clamped(batch.cu_seqlens_q, later, u32::MAX) } <= token { later } else { sequence };
    }
    let queries = batch.queries(sequence, Global);
    let first = token.saturating_sub(queries.start);
    let tokens = Span::new(first, first + u32::from(queries.contains(token)));
    args.work(&TokenTile { sequence, queries, tokens }, 0, row::KEYS, Global)
}
