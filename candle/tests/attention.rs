//! The adapter against fmha's reference. Most tests need a GPU: `-- --include-ignored`.

use candle_core::{Device, Result, Tensor};
use fmha::{AlibiSlopes, DType, Keys, Mask, Operand, Problem, Queries, Tensors, bf16, reference};
use fmha_candle::*;

const DIM: usize = 64;
const SCALE: f32 = 0.2;
const SLOPES: [f32; 4] = [0.5, 0.25, 0.0, 0.01];

fn values(rows: usize, seed: usize) -> Vec<bf16> {
    (0..rows * DIM).map(|index| bf16::from_f64(((index * index + seed) as f64).sin())).collect()
}

fn problem(queries: Queries, keys: Keys, mask: Mask) -> Problem {
    Problem::new(DType::Bf16, 4, DIM, queries, keys).kv_heads(2).scale(SCALE).mask(mask)
}

#[track_caller]
fn assert_right(out: Result<Tensor>, problem: Problem, inputs: Tensors) {
    let out = out.and_then(|out| out.flatten_all()?.to_vec1::<bf16>()).unwrap();
    let comparison = reference::attention(&problem, inputs).unwrap().compare(Operand::Out, &out).unwrap();
    assert!(comparison.passed(), "{comparison}");
}

#[test]
#[ignore = "needs a GPU"]
fn dense_views_need_no_copy() -> Result<()> {
    let gpu = Device::new_cuda_with_stream(0)?;
    let (host_q, host_kv) = (values(2 * 4 * 70, 1), values(2 * 150 * 4, 2));
    let q = Tensor::from_slice(&host_q, (2, 4, 70, DIM), &gpu)?.transpose(1, 2)?;
    let kv = Tensor::from_slice(&host_kv, (2, 150, 4, DIM), &gpu)?;
    let (k, v) = (kv.narrow(2, 0, 2)?, kv.narrow(2, 2, 2)?);
    let dense = |mask| problem(Queries::Dense { batch: 2, len: 70 }, Keys::Dense { len: 150 }, mask);
    let inputs = || {
        let tensors = Tensors::new().q(&host_q).k(&host_kv).v(&host_kv).offset(Operand::V, 2 * DIM);
        tensors.strides(Operand::Q, q.stride()).strides(Operand::K, k.stride()).strides(Operand::V, v.stride())
    };

    assert_right(flash_attn(&q, &k, &v, SCALE, false), dense(Mask::None), inputs());
    assert_right(flash_attn(&q, &k, &v, SCALE, true), dense(Mask::Causal), inputs());
    assert_right(flash_attn_windowed(&q, &k, &v, SCALE, Some(9), Some(0)), dense(Mask::Window(10)), inputs());
    let confined = |sms| with_max_sms(sms, || flash_attn(&q, &k, &v, SCALE, true));
    assert_right(confined(2), dense(Mask::Causal), inputs());
    assert!(confined(0).unwrap_err().to_string().contains("max_sms"));
    let capped = |slopes| flash_attn_alibi_windowed_softcap(&q, &k, &v, slopes, SCALE, Some(9), None, 1.0);
    assert_right(capped(None), dense(Mask::Band { left: 9, right: 150 }).softcap(1.0), inputs());
    assert!(capped(Some(&q)).unwrap_err().to_string().contains("alibi_slopes"));
    let slopes = Tensor::new(&SLOPES, &gpu)?;
    let sloped = |out, problem: Problem| {
        assert_right(out, problem.alibi_slopes(AlibiSlopes::PerHead), inputs().input(Operand::AlibiSlopes, &SLOPES))
    };
    sloped(capped(Some(&slopes)), dense(Mask::Band { left: 9, right: 150 }).softcap(1.0));
    sloped(flash_attn_alibi(&q, &k, &v, &slopes, SCALE, true), dense(Mask::Causal));
    sloped(
        flash_attn_alibi_windowed(&q, &k, &v, &slopes, SCALE, Some(9), Some(3)),
        dense(Mask::Band { left: 9, right: 3 }),
    );
    let (softmax_scale, alibi_slopes) = (SCALE, Some(slopes));
    let op = FlashAttn { softmax_scale, alibi_slopes, window_size_left: None, window_size_right: None, softcap: None };
    sloped(q.apply_op3(&k, &v, op), dense(Mask::None));
    assert!(flash_attn(&q, &k, &v.narrow(1, 0, 149)?, SCALE, true).unwrap_err().to_string().contains("`v`"));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn ragged_and_paged_batches() -> Result<()> {
    let gpu = Device::new_cuda(0)?;
    let (host_q, host_kv) = (values(40 * 4, 3), values(96 * 2, 4));
    let (q, kv) = (Tensor::from_slice(&host_q, (40, 4, DIM), &gpu)?, Tensor::from_slice(&host_kv, (96, 2, DIM), &gpu)?);
    let (starts_q, starts_k) = (Tensor::new(&[0_u32, 1, 40], &gpu)?, Tensor::new(&[0_u32, 20, 65], &gpu)?);
    let causal = |keys| problem(Queries::Ragged { batch: 2, total: 40, max_len: 39 }, keys, Mask::Causal);
    let inputs = || Tensors::new().q(&host_q).k(&host_kv).v(&host_kv).cu_seqlens_q(&[0, 1, 40]);

    let out = flash_attn_varlen(&q, &kv, &kv, &starts_q, &starts_k, 39, 45, SCALE, true);
    let ragged = causal(Keys::Ragged { total: 96, max_len: 45 });
    assert_right(out, ragged, inputs().cu_seqlens_k(&[0, 20, 65]));
    let (slopes, sloped) = (Tensor::new(&SLOPES, &gpu)?, ragged.alibi_slopes(AlibiSlopes::PerHead));
    let with_slopes = || inputs().cu_seqlens_k(&[0, 20, 65]).input(Operand::AlibiSlopes, &SLOPES);
    let out = flash_attn_varlen_alibi(&q, &kv, &kv, &slopes, &starts_q, &starts_k, 39, 45, SCALE, true);
    assert_right(out, sloped, with_slopes());
    let out =
        flash_attn_varlen_alibi_windowed(&q, &kv, &kv, &slopes, &starts_q, &starts_k, 39, 45, SCALE, Some(4), Some(0));
    assert_right(out, sloped.mask(Mask::Window(5)), with_slopes());

    let pages = [4, 2, 0, 0, 5, 1, 3, 0];
    let (cache, table) = (kv.reshape((6, 16, 2, DIM))?, Tensor::from_slice(&pages, (2, 4), &gpu)?);
    let paged = |ranges, left| {
        flash_attn_varlen_paged_windowed(
            &q,
            &cache,
            &cache,
            &starts_q,
            &starts_k,
            &table,
            ranges,
            39,
            45,
            SCALE,
            left,
            Some(0),
            16,
            None,
        )
    };
    let keys = Keys::Paged { pages: 6, page_size: 16, max_pages: 4 };
    assert_right(paged(None, None), causal(keys), inputs().page_table(&pages).kv_lens(&[20, 45]));

    // The first sequence's query stands at 19, and the second's at 6 to 44.
    let ranges = Tensor::new(&[[[-1_i32, 20], [0, 0]], [[10, 30], [-1, -1]]], &gpu)?;
    let own = |p: i32| if (10..30).contains(&p) { [10.min(p - 3), 30] } else { [p - 3, p + 1] };
    let seen: Vec<_> = [0, 20].into_iter().chain((6..45).flat_map(own)).collect();
    let tensors = inputs().page_table(&pages).kv_lens(&[20, 45]).input(Operand::KeyRanges, &seen);
    assert_right(paged(Some(&ranges), Some(3)), causal(keys).mask(Mask::None).key_ranges(true), tensors);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn rows_of_no_sequence_are_zero() -> Result<()> {
    let gpu = Device::new_cuda(0)?;
    load_kernels(&gpu)?;
    let (x, starts) = (Tensor::from_slice(&[bf16::ONE; 4 * DIM], (4, 1, DIM), &gpu)?, Tensor::new(&[0_u32, 2], &gpu)?);
    // The result takes this memory's place.
    drop(x.copy()?);
    let out = flash_attn_varlen(&x, &x, &x, &starts, &starts, 2, 2, SCALE, false)?;
    assert_eq!(out.flatten_all()?.to_vec1::<bf16>()?, [[bf16::ONE; 2 * DIM], [bf16::ZERO; 2 * DIM]].concat());
    Ok(())
}

#[test]
fn refusals_say_what_is_needed() -> Result<()> {
    let x = Tensor::from_slice(&values(1, 0), (1, 1, 1, DIM), &Device::Cpu)?;
    assert!(flash_attn(&x, &x, &x, SCALE, false).unwrap_err().to_string().contains("CUDA"));
    let starts = Tensor::new(&[0_i32, 1], &Device::Cpu)?;
    let out =
        flash_attn_varlen_paged_windowed(&x, &x, &x, &starts, &starts, &x, None, 1, 1, SCALE, None, None, 1, None);
    assert!(out.unwrap_err().to_string().contains("seqlens_k must be u32"));
    Ok(())
}
