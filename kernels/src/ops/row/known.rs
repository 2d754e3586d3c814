//! Reading the format at run time takes a fifth of the instructions, and Hopper's memory is fast enough for that to
//! show. So the formats that take the most rows get copies of a kernel's code, in which the compiler knows them.

use fmha_params::kv::Record;
use fmha_params::ops::row::{Destination, Known, Transform, Width};

/// The same `transform` and `destination`, and their width, with constants for all that `format` implies.
pub fn knowing(format: Option<Known>, transform: Transform, to: Destination, width: Width) -> (Transform, Destination, Width) {
    match format {
        Some(Known::Window) => {
            let record = Record { group: to.record.group, ..Record::V4 };
            let to = Destination { record, pow2_scale: true, through_fp4: false, is_aligned: true, ..to };
            (Transform { hadamard: false, ..transform }, to, Width::new(record.channels))
        }
        Some(Known::Index) => {
            let record = Record::FP8_INDEX;
            let through_fp4 = to.through_fp4 && cfg!(family = "norm_rope");
            (transform, Destination { record, quantised: record.channels, through_fp4, ..to }, Width::new(record.channels))
        }
        None => {
            let through_fp4 = to.through_fp4 && cfg!(all(family = "norm_rope", arch = "sm80"));
            (transform, Destination { through_fp4, ..to }, width)
        }
    }
}
