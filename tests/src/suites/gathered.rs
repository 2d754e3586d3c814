//! Gathered keys, one feature at a time, and then the layers of DeepSeek-V4 and V3.2.

use fmha::{DType, Format, Problem};

use super::GATHERING;
use crate::harness::{Case, Data, Strides, Suite};

pub fn register(suite: &mut Suite) {
    let mut add = |name: &str, cases: Vec<Case>| {
        suite.cases(name, cases).needs(GATHERING);
    };
    // Seven tokens have every kind of list, from full to empty.
    let listed =
        |heads, dim, format, topk| Case::gathered(&[(7, 0)], heads, dim, Case::listed(format, 64, topk, false), None);
    for heads in [1, 8, 16, 20, 32, 64, 96, 128] {
        let plain = listed(heads, 512, Format::Plain, 150);
        add(&format!("{heads}_heads_probe"), vec![listed(heads, 512, Format::Plain, 64).data(Data::Probe)]);
        add(&format!("{heads}_heads_bf16"), vec![plain.clone()]);
        add(&format!("{heads}_heads_f16"), vec![plain.dtype(DType::F16)]);
        add(&format!("{heads}_heads_fp8"), vec![listed(heads, 512, Format::Fp8V4, 150)]);
        add(
            &format!("{heads}_heads_d576"),
            [Format::Plain, Format::Fp8V32].map(|format| listed(heads, 576, format, 150)).into(),
        );
    }
    for heads in [8, 64] {
        let name = |feature| format!("{heads}_heads_{feature}");
        let case = listed(heads, 512, Format::Fp8V4, 200);
        let option = |change: fn(Problem) -> Problem| vec![case.clone().with(change)];
        add(&name("any_topk"), [0, 1, 63, 65].map(|topk| listed(heads, 512, Format::Fp8V4, topk)).into());
        add(&name("narrow_rows"), [64, 128, 200].map(|dim| listed(heads, dim, Format::Plain, 70)).into());
        add(&name("sink"), option(|problem| problem.sink(true)));
        add(&name("softcap"), option(|problem| problem.softcap(2.0)));
        add(&name("splits"), option(|problem| problem.splits(3).sink(true)));
        add(&name("unnormalised"), option(|problem| problem.unnormalised(true)));
        add(&name("row_max"), option(|problem| problem.row_max(true)));
        add(
            &name("inverse_rope"),
            [1, 2].map(|splits| case.clone().with(|it| it.inverse_rope(50).splits(splits))).into(),
        );
        add(
            &name("strides"),
            [Strides::Padded, Strides::HeadMajor(1)].map(|strides| case.clone().strides(strides)).into(),
        );
        add(&name("inexact_scales"), vec![inexact_scales(heads)]);
        layers(heads).into_iter().for_each(|(layer, cases)| add(&name(layer), cases));
    }
}

/// One full list: bf16 cannot hold these rows, and over few keys that alone would exceed the tolerance of `lse`.
fn inexact_scales(heads: usize) -> Case {
    let case = Case::gathered(&[(1, 0)], heads, 576, Case::listed(Format::Fp8V32, 64, 512, false), None);
    Case { inexact_scales: true, ..case }
}

/// Each kind of layer, decoding and in a mixed batch.
fn layers(heads: usize) -> [(&'static str, Vec<Case>); 4] {
    let batches = [vec![(1, 1000), (1, 3), (1, 0), (1, 128)], vec![(11, 11), (0, 50), (9, 389), (1, 700)]];
    let each = |make: &dyn Fn(&[(usize, usize)]) -> Case| {
        batches.iter().map(|lengths| make(lengths).with(|problem| problem.sink(true))).collect()
    };
    let window = |lengths: &[_]| Case::window(lengths, Format::Fp8V4, 64, 128);
    let csa = |formats: [Format; 2], lengths: &[_]| {
        let extra = Case::listed(formats[1], 53, 130, true);
        Case::gathered(lengths, heads, 512, Case::listed(formats[0], 256, 128, true), Some(extra))
    };
    let compressed = |lengths: &[_]| Case::compressed(lengths, Format::Fp8V4, 2, 128);
    [
        ("window_layer", each(&|lengths| Case::gathered(lengths, heads, 512, window(lengths), None))),
        ("hca_layer", each(&|lengths| Case::gathered(lengths, heads, 512, window(lengths), Some(compressed(lengths))))),
        ("csa_layer", each(&|lengths| csa([Format::Fp8V4; 2], lengths))),
        ("pools_of_two_formats", each(&|lengths| csa([Format::Plain, Format::Fp8V4], lengths))),
    ]
}
