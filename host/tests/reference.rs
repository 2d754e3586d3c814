//! The reference against values worked out on paper.
//!
//! Most cases use the probe: Q is 0 and value row j is filled with j + 1, so `out` is the mean of the visible values
//! and `lse` the logarithm of their number.

use fmha::Operand::*;
use fmha::reference::{self, Expected};
use fmha::{
    Append, DType, Error, Format, Keys, Mask, Merge, Pool, Problem, Queries, Selection, TensorFault, Tensors, bf16,
};

const NO_KEY: (f64, usize) = (0.0, 0);

/// Rows of `width` channels, each filled with one of `values`.
fn filled(width: usize, values: impl IntoIterator<Item = f32>) -> Vec<bf16> {
    values.into_iter().flat_map(|value| vec![bf16::from_f32(value); width]).collect()
}

fn counting(width: usize, rows: usize) -> Vec<bf16> {
    filled(width, (1..=rows).map(|row| row as f32))
}

fn problem(queries: usize, keys: Keys) -> Problem {
    Problem::new(DType::Bf16, 1, 8, Queries::Dense { batch: 1, len: queries }, keys).k_as_v(true)
}

fn probe(problem: Problem, k: &Vec<bf16>, tensors: Tensors) -> Expected {
    let q = vec![bf16::ZERO; problem.queries.tokens() * problem.heads * problem.head_dim];
    reference::attention(&problem, tensors.q(&q).k(k)).unwrap()
}

#[track_caller]
fn assert_close(found: f64, right: f64) {
    assert!(found == right || (found - right).abs() < 1e-6, "{found} is not {right}");
}

/// Checks each row's mean value and number of keys.
#[track_caller]
fn assert_rows(expected: &Expected, rows: &[(f64, usize)]) {
    assert_eq!(expected.lse.len(), rows.len());
    for (row, &(mean, keys)) in rows.iter().enumerate() {
        expected.out[row * expected.width..][..expected.width].iter().for_each(|&out| assert_close(out, mean));
        assert_close(expected.lse[row], (keys as f64).ln());
    }
}

#[test]
fn masks_show_the_right_keys() {
    let masked =
        |queries, len, mask| probe(problem(queries, Keys::Dense { len }).mask(mask), &counting(8, len), Tensors::new());
    assert_rows(&masked(2, 0, Mask::None), &[NO_KEY; 2]);
    assert_rows(&masked(1, 100, Mask::None), &[(50.5, 100)]);
    assert_rows(&masked(4, 2, Mask::Causal), &[NO_KEY, NO_KEY, (1.0, 1), (1.5, 2)]);
    assert_rows(&masked(2, 5, Mask::Causal), &[(2.5, 4), (3.0, 5)]);
    assert_rows(&masked(1, 10, Mask::Window(4)), &[(8.5, 4)]);
    assert_rows(&masked(1, 10, Mask::Window(usize::MAX)), &[(5.5, 10)]);
    assert_rows(&masked(3, 6, Mask::Band { left: 2, right: 1 }), &[(3.5, 4), (4.5, 4), (5.0, 3)]);
    let segmented = Mask::Segmented { n_comp: 2, swa_len: Some(2), causal: true };
    assert_rows(&masked(3, 10, segmented), &[(2.0, 3), (2.5, 4), (2.5, 4)]);
}

#[test]
fn the_sink_joins_the_denominator_and_the_bias_joins_the_scores() {
    let (two, k, ln_2) = (problem(1, Keys::Dense { len: 2 }), counting(8, 2), [2_f32.ln()]);
    assert_rows(&probe(two.sink(true), &k, Tensors::new().sink(&ln_2)), &[(0.75, 2)]);
    assert_rows(&probe(two.sink(true), &k, Tensors::new().sink(&[f32::INFINITY])), &[(0.0, 2)]);
    let biased =
        two.mask(Mask::Segmented { n_comp: 1, swa_len: None, causal: false }).sink_bias(fmha::SinkBias::Shared);
    assert_rows(&probe(biased, &k, Tensors::new().input(SinkBias, &ln_2)), &[(5.0 / 3.0, 3)]);
}

#[test]
fn scores_are_scaled_and_capped_for_each_head_of_a_group() {
    let problem = Problem::new(DType::Bf16, 4, 8, Queries::Dense { batch: 1, len: 1 }, Keys::Dense { len: 1 });
    let problem = problem.kv_heads(2).scale(0.125).softcap(4.0).unnormalised(true).transposed_v(true);
    let (q, k, v) = (counting(8, 4), counting(8, 2), counting(1, 16));
    let expected = reference::attention(&problem, Tensors::new().q(&q).k(&k).v(&v)).unwrap();
    assert_eq!(expected.row_max, [1.0, 2.0, 6.0, 8.0].map(|z: f64| 4.0 * (z / 4.0).tanh()));
    assert_eq!(expected.row_sum, [1.0; 4]);
    assert_eq!([expected.out[8], expected.out[15], expected.out[16]], [1.0, 8.0, 9.0]);
}

#[test]
fn ragged_and_paged_sequences_see_their_own_keys() {
    let mut ragged = problem(0, Keys::Ragged { total: 5, max_len: 3 });
    ragged.queries = Queries::Ragged { batch: 3, total: 3, max_len: 1 };
    for cleared in [false, true] {
        let starts = Tensors::new().cu_seqlens_q(&[0, 1, 1, 2]).cu_seqlens_k(&[0, 2, 2, 5]);
        let expected = probe(ragged.clear_padding(cleared), &counting(8, 5), starts);
        assert_rows(&expected, &[(1.5, 2), (4.0, 3), NO_KEY]);
        assert_eq!(expected.written, [true, true, cleared]);
    }

    let paged = problem(1, Keys::Paged { pages: 2, page_size: 2, max_pages: 3 });
    let cache = filled(8, [3.0, f32::NAN, 1.0, 2.0]);
    assert_rows(&probe(paged, &cache, Tensors::new().page_table(&[1, 0, -7]).kv_lens(&[3])), &[(2.0, 3)]);
    let tensors = Tensors::new().q(&cache).k(&cache).page_table(&[1, 2, 0]).kv_lens(&[3]);
    let fault = TensorFault::BadValue { index: 1, value: 2 };
    assert_eq!(reference::attention(&paged, tensors), Err(Error::Tensor { operand: PageTable, fault }));

    let lists = || Tensors::new().input(PageOffsets, &[1, 3]).input(PageIndices, &[-7, 1, 0]);
    assert_rows(&probe(paged.page_indices(3), &cache, lists().input(LastPageLens, &[1])), &[(2.0, 3)]);
    assert_rows(&probe(paged.page_indices(3).kv_lens(true), &cache, lists().kv_lens(&[2])), &[(1.5, 2)]);
}

#[test]
fn sparse_keys_follow_their_lists_or_their_positions() {
    let pool = |selection| Pool::new(Format::Plain, 16, 4, selection);
    let listed = problem(1, Keys::Gathered { pool: pool(Selection::Listed { topk: 7, lens: true }), extra: None });
    let tensors = Tensors::new().indices(&[3, 64, -1, 2143289344, 6, 6, 9]).input(TopkLens, &[6]);
    assert_rows(&probe(listed, &counting(8, 64), tensors), &[(6.0, 3)]);

    let logical = pool(Selection::Logical { topk: 7, lens: false, max_pages: 3 });
    let tensors = Tensors::new().indices(&[1, 12, -1, 4, 11, 11, 7]).page_table(&[2, 16, 0]);
    let listed = problem(1, Keys::Gathered { pool: logical, extra: None });
    assert_rows(&probe(listed, &counting(8, 64), tensors), &[((10.0 + 4.0 + 4.0) / 3.0, 3)]);

    let extra = Some(pool(Selection::Compressed { ratio: 4, max_pages: 1 }));
    let layer = problem(2, Keys::Gathered { pool: pool(Selection::Window { len: 2, max_pages: 2 }), extra });
    let rows = counting(8, 64);
    let tensors = Tensors::new().kv_lens(&[8]).page_table(&[-1, 0]).input(ExtraK, &rows).input(ExtraPageTable, &[2]);
    assert_rows(&probe(layer, &rows, tensors), &[((2.0 + 3.0 + 9.0) / 3.0, 3), ((3.0 + 4.0 + 9.0 + 10.0) / 4.0, 4)]);
}

/// What a query gets that sees only slot 1 of a pool with one page of two rows.
fn read_back(format: Format, dim: usize, bytes: &Vec<u8>, rope_table: Option<&Vec<f32>>) -> Vec<f64> {
    let pool = Pool::new(format, 1, 2, Selection::Listed { topk: 1, lens: false });
    let problem =
        Problem::new(DType::Bf16, 1, dim, Queries::Dense { batch: 1, len: 1 }, Keys::Gathered { pool, extra: None });
    let q = vec![bf16::ZERO; dim];
    let mut tensors = Tensors::new().q(&q).k(bytes).indices(&[1]);
    if let Some(table) = rope_table {
        tensors = tensors.input(RopeTable, table).input(Positions, &[0]);
    }
    reference::attention(&problem.inverse_rope(rope_table.map(|_| 1)), tensors).unwrap().out
}

fn append_to_slot_1(format: Format, row: &Vec<bf16>, pool: &mut Vec<u8>) {
    let append = Append::new(DType::Bf16, 1, 1, row.len(), 1, 2).format(format);
    reference::append(&append, Tensors::new().input(NewK, row).input(Slots, &[1]).output(K, pool)).unwrap();
}

#[test]
fn rows_of_584_bytes_keep_their_scales_behind_the_page() {
    let (row, mut pool) = (filled(64, [448.0, 3.5, -1.0, 0.0, 1.0, 1.0, 896.0, 2.0]), vec![0xff; 2 * 584]);
    append_to_slot_1(Format::Fp8V4, &row, &mut pool);
    assert!(pool[..576].iter().chain(&pool[1152..1160]).all(|&byte| byte == 0xff));
    assert_eq!(pool[1160..], [127, 120, 119, 105, 119, 119, 128, 0]);
    assert_eq!([576, 640, 704, 768, 1024, 1025].map(|at| pool[at]), [0x7e, 0x7e, 0xf8, 0, 0, 0x40]);
    assert_eq!(read_back(Format::Fp8V4, 512, &pool, None), row.iter().map(|value| value.to_f64()).collect::<Vec<_>>());

    let quarter_turn = [[0.0; 32], [1.0; 32]].concat();
    assert_eq!(read_back(Format::Fp8V4, 512, &pool, Some(&quarter_turn))[447..450], [896.0, 2.0, -2.0]);
}

#[test]
fn rows_of_656_bytes_are_contiguous() {
    let (row, mut pool) = (filled(64, [1.0, 448.0, 7.0, 7.0, 0.0, 0.0, -2.0, 1.0, 2.0]), vec![0xff; 2 * 656]);
    append_to_slot_1(Format::Fp8V32, &row, &mut pool);
    assert_eq!(pool[1168..1176], [1_f32.to_le_bytes(), 0.015625_f32.to_le_bytes()].concat());
    assert_eq!([655, 656, 720, 1184, 1185].map(|at| pool[at]), [0xff, 0x38, 0x7e, 0, 0x40]);
    assert_eq!(read_back(Format::Fp8V32, 576, &pool, None), row[..512].iter().map(|v| v.to_f64()).collect::<Vec<_>>());
}

#[test]
fn an_fp8_cache_is_scaled_for_each_head() {
    let (mut cache, scales, new) = (vec![0_u8; 32], [0.5_f32, 4.0], filled(16, [3.0, 1e4, 9.0, 9.0]));
    let append = Append::new(DType::Bf16, 2, 2, 16, 1, 1).format(Format::Fp8).k_as_v(true);
    let tensors = Tensors::new().input(NewK, &new).input(Slots, &[0, 1]).input(KScale, &scales).output(K, &mut cache);
    reference::append(&append, tensors).unwrap();
    let problem = Problem::new(DType::Bf16, 2, 16, Queries::Dense { batch: 1, len: 1 }, Keys::Dense { len: 1 });
    let tensors = Tensors::new().q(&[bf16::ZERO; 32]).k(&cache).input(KScale, &scales);
    assert_rows(
        &reference::attention(&problem.format(Format::Fp8).k_as_v(true), tensors).unwrap(),
        &[(3.0, 1), (1792.0, 1)],
    );
}

#[test]
fn merging_weighs_parts_by_their_keys() {
    let (outs, lses) = (filled(8, [2.0, 4.0, f32::NAN, f32::NAN]), [3_f32.ln(), 0.0, f32::NEG_INFINITY, f32::INFINITY]);
    let tensors = || Tensors::new().input(PartialOut, &outs).input(PartialLse, &lses);
    let merge = Merge::new(DType::Bf16, 4, 1, 1, 8);
    assert_rows(&reference::merge(&merge, tensors()).unwrap(), &[(2.5, 4)]);
    assert_rows(&reference::merge(&merge.sink(true), tensors().sink(&[0_f32])).unwrap(), &[(2.0, 4)]);
}

#[test]
fn two_products_use_k_twice() {
    let mut k = vec![bf16::ZERO; 128 * 128];
    (k[0], k[1]) = (bf16::from_f32(2.0), bf16::from_f32(3.0));
    let expected = reference::two_products(Tensors::new().q(&counting(128, 128)).k(&k)).unwrap();
    assert_eq!(expected.out[128..131], [20.0, 30.0, 0.0]);
}

#[test]
fn one_bad_row_fails_a_comparison() {
    let expected = probe(problem(3, Keys::Dense { len: 2 }).mask(Mask::Causal), &counting(8, 2), Tensors::new());
    let failing = |operand, found: Vec<f32>| {
        let comparison = expected.compare(operand, &found).unwrap();
        (!comparison.passed()).then_some(comparison.row)
    };
    let rows = |values: [f32; 3]| values.map(|value| [value; 8]).concat();
    assert_eq!(failing(Out, rows([0.0, 1.0078, 1.5])), None);
    assert_eq!(failing(Out, rows([0.0, 1.0, 1.53])), Some(2));
    assert_eq!(failing(Out, rows([1e-20, 1.0, 1.5])), Some(0));
    assert_eq!(failing(Out, rows([0.0, f32::NAN, 9.0])), Some(1));
    assert_eq!(failing(Lse, vec![f32::NEG_INFINITY, 0.0, 0.6934]), None);
    assert_eq!(failing(Lse, vec![-1e30, 0.0, 0.6934]), Some(0));
    assert_eq!(failing(RowSum, vec![0.0, 1.0, 2.1]), Some(2));
    assert!(expected.compare(Lse, &[0_f32]).is_err());
}

#[test]
fn a_nan_or_an_infinity_passes_only_where_it_is_right() {
    let (problem, mut v) = (problem(1, Keys::Dense { len: 1 }).k_as_v(false), counting(8, 1));
    (v[0], v[1]) = (bf16::NAN, bf16::INFINITY);
    let expected = probe(problem, &counting(8, 1), Tensors::new().v(&v));
    let passes = |start: [f32; 3]| expected.compare(Out, &[&start[..], &[1.0; 5]].concat()).unwrap().passed();
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    assert!(passes([nan, infinity, 1.0]) && passes([nan, infinity, 1.0078]));
    for wrong in [[0.0, infinity, 1.0], [infinity, infinity, 1.0], [nan, nan, 1.0], [nan, -infinity, 1.0]] {
        assert!(!passes(wrong), "{wrong:?}");
    }
    assert!(!passes([nan, 3e38, 1.0]) && !passes([nan, infinity, nan]) && !passes([nan, infinity, 1.1]));

    let expected = probe(problem, &filled(8, [nan]), Tensors::new().v(&v));
    for operand in [Lse, RowSum] {
        let passes = |found: f32| expected.compare(operand, &[found]).unwrap().passed();
        assert!(passes(nan) && !passes(0.0) && !passes(f32::NEG_INFINITY), "{operand}");
    }
}
