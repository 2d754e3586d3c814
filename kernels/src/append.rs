//! Writes new keys and values into a paged cache, 16-bit or FP8. A thread takes eight channels of one row of each.

use fmha_params::args::{Memory, Storage};
use fmha_params::rowwise::{AppendArgs, Share};

use crate::fp8;
use crate::ptx::{cta, global, grid, math};
use crate::schedule::ThisWarp;
use crate::scores::per_head;

crate::entry!(|args: AppendArgs| {
    grid::let_next_kernel_start();
    grid::wait_for_earlier_kernels();
    if let Some(share) = args.grid.share(grid::cta(), cta::thread()) {
        append(&args, share);
    }
});

fn append(args: &AppendArgs, Share { token, head, column }: Share) {
    // A negative slot becomes one past every cache.
    let slot = ThisWarp.read(args.slots, token) as u32;
    let rows = [0, 1].map(|i| {
        let address = args.new[i].at(0, token, head) + 2 * u64::from(column);
        // SAFETY: the plan has checked that the tensor has this row, and `column` is within it.
        if column < args.caches[i].dim { unsafe { global::load::<4>(address) } } else { [0; 4] }
    });
    let (page, row) = (slot / args.page_size, slot % args.page_size);
    for i in 0..2 {
        let cache = &args.caches[i];
        let (is_stored, address) = ((page < args.pages) & (column < cache.dim), cache.rows.at(page, row, head));
        if cache.storage == Storage::Fp8 {
            let scale = per_head(cache.scale, head, 1.0);
            let values: [f32; 8] = math::unpack_all(&rows[i]);
            let words = [0, 4].map(|first| fp8::narrow(core::array::from_fn(|c| values[first + c] / scale)));
            // SAFETY: the page is one of the cache's, and `column` is within the row.
            unsafe { global::store_if(is_stored, address + u64::from(column), words) }
        } else {
            // SAFETY: likewise.
            unsafe { global::store_if(is_stored, address + 2 * u64::from(column), rows[i]) }
        }
    }
}
