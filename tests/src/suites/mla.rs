//! MLA's heads of 512 and 576 channels, whose kernels share no main loop with the others: each feature again.
//!
//! They also pad every head of over 256 channels. One of 296 ends within a slab, and leaves three slabs empty.

use fmha::{DType, Format, Mask, Problem, SinkBias};

use crate::harness::{Case, Strides, Suite};

pub fn register(suite: &mut Suite) {
    for (dim, k_as_v) in [(296, false), (296, true), (512, false), (512, true), (576, false), (576, true)] {
        let name = format!("d{dim}{}", if k_as_v { "_k_as_v" } else { "" });
        for (feature, case) in dense(dim) {
            suite.case(&format!("{name}_{feature}"), case.with(|problem| problem.k_as_v(k_as_v)));
        }
    }
    let apart = |problem: Problem| problem.k_as_v(true).q_rope(true).k_rope(true);
    let decode =
        |heads, page_size| Case::paged(&[(1, 150), (1, 3), (1, 64)], heads, 576, page_size).kv_heads(1).with(apart);
    let others = [
        ("128_heads", decode(128, 16)),
        ("fp8", decode(16, 16).with(|problem| problem.format(Format::Fp8))),
        ("in_one_buffer", decode(16, 64).strides(Strides::Fused)),
        ("only_k", decode(16, 1).with(|problem| problem.q_rope(false))),
        ("only_q", decode(128, 64).with(|problem| problem.k_rope(false))),
        ("only_q_with_v", decode(16, 64).with(|problem| problem.k_rope(false).k_as_v(false))),
    ];
    for (feature, case) in dense(576).map(|(feature, case)| (feature, case.with(apart))).into_iter().chain(others) {
        suite.case(&format!("two_tensors_{feature}"), case);
    }
}

fn dense(dim: usize) -> [(&'static str, Case); 7] {
    let mixed = [(9, 200), (0, 9), (1, 130), (3, 0)];
    let decode = Case::paged(&[(1, 900), (1, 3), (1, 300)], 16, dim, 64).kv_heads(1);
    let segmented = Mask::Segmented { n_comp: 100, swa_len: Some(90), causal: true };
    let scored = |problem: Problem| problem.sink_bias(SinkBias::PerHead).softcap(30.0).scale(0.3);
    [
        ("even_tiles", Case::dense(&[(128, 130); 2], 3, dim)),
        ("tiles_of_one_block", Case::dense(&[(1, 20); 21], 1, dim).dtype(DType::F16)),
        ("uneven_tiles", Case::dense(&[(200, 200)], 3, dim).kv_heads(1).mask(Mask::Causal)),
        ("ragged", Case::ragged(&mixed, 2, dim).mask(Mask::Window(70)).strides(Strides::ALL[1])),
        ("small_pages", Case::paged(&mixed, 7, dim, 3).kv_heads(1).with(|problem| problem.unnormalised(true))),
        ("split", decode.with(|problem| problem.sink(true))),
        ("segmented", Case::dense(&[(20, 260)], 2, dim).kv_heads(1).mask(segmented).with(scored)),
    ]
}
