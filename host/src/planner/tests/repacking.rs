//! Where a prefill from an FP8 cache copies its keys.

use crate::lowering::Target;
use crate::{Arch, DType, Format, Keys, Mask, Problem, Queries, planner};

/// On an H200, a chunk of 512 tokens gains about as much over 4,096 keys as it loses with no context.
#[test]
fn under_a_wide_page_table_only_long_chunks_are_copied() {
    for (chunk, is_copied) in [(16, false), (128, false), (256, false), (1024, true), (8192, true)] {
        for decodes in [0, 63] {
            let queries = Queries::Ragged { batch: 1 + decodes, total: chunk + decodes, max_len: chunk };
            let keys = Keys::Paged { pages: 1 << 16, page_size: 16, max_pages: 1 << 13 };
            let problem = Problem::new(DType::Bf16, 32, 128, queries, keys).kv_heads(8).mask(Mask::Causal);
            let (repacking, _) =
                planner::plan_with_copies(&problem.format(Format::Fp8), Target::usual(Arch::Sm90)).unwrap();
            assert_eq!(repacking.keys, is_copied, "{chunk} tokens beside {decodes} decodes");
        }
    }
}
