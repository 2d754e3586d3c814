//! Copies queries, or keys and values, into the workspace: out of their pages, and perhaps from e4m3 to 16 bits.
//!
//! The values do not change, as their scales are left to the attention kernel. A page that does not exist gives zeros.

use fmha_params::ops::repack::{FOOTPRINT, RepackArgs};
use fmha_params::tensor::Memory;

use crate::math::{fp8, per_head};
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{cta, global, grid, pdl};

crate::entry!(|args: RepackArgs| {
    pdl::launch_dependents();
    pdl::wait();
    let mut head = cta::thread();
    while grid::cta() == 0 && head < args.scale_count {
        let product = per_head::load(args.scales[0], head, 1.0) * per_head::load(args.sources[0].scale, head, 1.0);
        // SAFETY: the workspace has room for them.
        unsafe { global::store_if(true, args.scales[1].at(head), [product.to_bits()]) };
        head += FOOTPRINT.threads;
    }
    let mut row = grid::cta() * args.cta_rows() + (cta::thread() >> args.width);
    while row < args.rows {
        copy(&args, row, cta::thread() & ((1 << args.width) - 1));
        row += grid::ctas() * args.cta_rows();
    }
});

/// Copies two chunks, from the `first` on, of one `row` of each source.
fn copy(args: &RepackArgs, row: u32, first: u32) {
    let [of_all, head] = args.heads.divide(row);
    let [sequence, token] = args.tokens.divide(of_all);
    let keys = args.batch.keys(sequence, ThisWarp::ON_TIME);
    let has_length = (args.lengths != 0) & (token | head | first == 0);
    // SAFETY: the workspace has room for each sequence's.
    unsafe { global::store_if(has_length, args.lengths + 4 * u64::from(sequence), [keys.len()]) };
    if token >= keys.len() {
        return;
    }
    let (mut outer, mut stored_token, pages) = (sequence, token, &args.pages);
    if pages.table != 0 {
        let [page, within] = args.page_size.divide(token);
        let entry = pages.table + u64::from(sequence) * pages.table_stride + 4 * u64::from(keys.start + page);
        // SAFETY: the table has room for all the keys that a sequence can have.
        (outer, stored_token) = (unsafe { ThisWarp::ON_TIME.read_as(entry) }, within);
    }
    let exists = (pages.table == 0) | (outer < pages.count);
    // Neighbouring lanes store neighbouring chunks, and so whole sectors.
    let chunks = [first, first + (1 << args.width)];
    let is_in_row = |i: usize, chunk: u32| chunk < args.chunks[i];
    let words = [0, 1].map(|i| {
        let from = args.sources[i].rows.at(outer, stored_token, head);
        // SAFETY: the row is one of the source's, and holds the chunk.
        chunks.map(|chunk| unsafe {
            let is_read = exists & is_in_row(i, chunk);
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
        let to = args.targets[i].at(sequence, token, head) + u64::from(16 * chunk);
        // SAFETY: the workspace has room for every row of each source.
        unsafe { global::store_if(is_in_row(i, chunk), to, words) };
    }
}
