//! Normalises, rotates and quantises rows of bf16, into a tensor of their shape or into the slots of a pool.

mod by_heads;
mod by_tokens;

use fmha_params::kv::Record;
use fmha_params::ops::norm_rope::NormRopeArgs;
use fmha_params::ops::row::{Destination, Known, Transform, Width};

use crate::ptx::pdl;

// Reading the format at run time takes a fifth of the instructions, and Hopper's memory is fast enough for that to show.
// So the formats that take the most rows get code in which the compiler knows them.
crate::entry!(|args: NormRopeArgs| {
    pdl::launch_dependents();
    match args.destination.known(crate::VARIANT.arch) {
        Some(Known::Window) => by_tokens::run(&window_rows(args)),
        Some(Known::Index) => by_heads::run(&index_rows(args)),
        None => {
            let through_fp4 = args.destination.through_fp4 && cfg!(arch = "sm80");
            by_heads::run(&NormRopeArgs { destination: Destination { through_fp4, ..args.destination }, ..args });
        }
    }
});

/// The same arguments, for [`Known::Window`].
fn window_rows(args: NormRopeArgs) -> NormRopeArgs {
    let record = Record { group: args.destination.record.group, ..Record::V4 };
    NormRopeArgs {
        transform: Transform { hadamard: false, ..args.transform },
        destination: Destination { record, pow2_scale: true, through_fp4: false, is_aligned: true, ..args.destination },
        width: Width::new(record.channels),
        ..args
    }
}

/// The same arguments, for [`Known::Index`].
fn index_rows(args: NormRopeArgs) -> NormRopeArgs {
    let record = Record::FP8_INDEX;
    let destination = Destination { record, quantised: record.channels, is_aligned: true, ..args.destination };
    NormRopeArgs { destination, width: Width::new(record.channels), has_tail: false, ..args }
}
