//! Every operation in plain f64 on the host, and the comparison that says whether a kernel agrees.
//!
//! It takes the same operations and [`Tensors`] as a plan, over `Vec`s, arrays or slices, and shares no masks, schedules
//! or number formats with the kernels. So options that only steer those, such as `splits`, `max_sms` and
//! `reuse_schedule`, change nothing here.
//!
//! ```
//! use fmha::{DType, Keys, Operand, Problem, Queries, Tensors, bf16, reference};
//!
//! let problem = Problem::new(DType::Bf16, 1, 8, Queries::Dense { batch: 1, len: 1 }, Keys::Dense { len: 2 });
//! let (q, kv) = ([bf16::ZERO; 8], [[bf16::ZERO; 8], [bf16::ONE; 8]].concat());
//! let expected = reference::attention(&problem, Tensors::new().q(&q).k(&kv).v(&kv))?;
//! assert!(expected.compare(Operand::Out, &[0.5_f32; 8])?.passed());
//! assert!(!expected.compare(Operand::Out, &[0.6_f32; 8])?.passed());
//! # Ok::<(), fmha::Error>(())
//! ```

mod attention;
mod compare;
mod e2m1;
mod e4m3;
mod formats;
mod index_topk;
mod math;
mod memory;
mod ranking;
mod rows;
mod view;
mod visible;

pub use attention::attention;
pub use compare::{Comparison, Expected};
pub use index_topk::index_topk;
pub use ranking::{ListComparison, Ranking};
pub use rows::{compress, norm_rope, quantise};

use half::bf16;

use crate::Operand::{K, PartialLse, PartialOut, Positions, Q, Sink, Slots};
use crate::{Append, DType, Merge, Result, Tensors, TwoProducts};
use math::{Softmax, add_scaled, dot};
use view::Views;

/// What a [`Merge`] gives. `inputs` are its tensors that are read.
pub fn merge(merge: &Merge, mut inputs: Tensors<'_>) -> Result<Expected> {
    const EMPTY: f64 = f64::NEG_INFINITY;
    let views = Views::inputs(merge.layouts()?, &mut inputs)?;
    let mut expected = Expected::new(merge.dtype, merge.tokens * merge.heads, merge.v_dim)?;
    let (mut part_out, mut lses) = (vec![0.0; merge.v_dim], memory::filled(0.0, merge.parts)?);
    for (row, out) in expected.out.chunks_exact_mut(merge.v_dim).enumerate() {
        let (token, head) = (row / merge.heads, row % merge.heads);
        for (part, lse) in lses.iter_mut().enumerate() {
            // Either infinity marks a part that saw no key.
            *lse =
                Some(views[PartialLse].float(&[part, token, head])).filter(|lse| !lse.is_infinite()).unwrap_or(EMPTY);
        }
        let sink = if merge.sink { views[Sink].float(&[head]) } else { f64::NEG_INFINITY };
        let softmax = Softmax::over(&lses);
        for (part, &lse) in lses.iter().enumerate().filter(|&(_, &lse)| lse != EMPTY) {
            views[PartialOut].floats(&[part, token, head], &mut part_out);
            add_scaled(out, softmax.weight(lse) / softmax.denominator(sink), &part_out);
        }
        expected.lse[row] = softmax.lse();
    }
    Ok(expected)
}

/// Does an [`Append`] on the host, which also makes it the encoder of every cache format.
pub fn append(append: &Append, mut tensors: Tensors<'_>) -> Result<()> {
    let mut views = Views::all(append.layouts()?, &mut tensors)?;
    for ([new, cache, scale], dim) in append.caches().into_iter().filter(|&(_, dim)| dim > 0) {
        let mut row = vec![0.0; dim];
        for token in 0..append.tokens {
            let slot = usize::try_from(views[Slots].wide_int(&[token])).ok();
            let Some(slot) = slot.filter(|&slot| slot < append.pages * append.page_size) else { continue };
            for head in 0..append.kv_heads {
                views[new].floats(&[token, head], &mut row);
                if let Some(steps) = append.transform {
                    rows::transform(steps, &views, views[Positions].int(&[token]), &mut row);
                    row = rows::rounded(&row);
                }
                let scale = views[scale].float_or(1.0, &[head]);
                let place = [slot / append.page_size, slot % append.page_size, head];
                formats::encode(append.format, &mut views[cache], place, scale, append.pow2_scale, &row);
            }
        }
    }
    Ok(())
}

/// What [`TwoProducts`] gives. `inputs` are `q` and `k`.
pub fn two_products(mut inputs: Tensors<'_>) -> Result<Expected> {
    const SIZE: usize = TwoProducts::SIZE;
    let views = Views::inputs(TwoProducts::new().layouts()?, &mut inputs)?;
    let mut expected = Expected::new(DType::Bf16, SIZE, SIZE)?;
    let (mut query, mut key) = ([0.0; SIZE], [0.0; SIZE]);
    for (i, out) in expected.out.chunks_exact_mut(SIZE).enumerate() {
        views[Q].floats(&[i], &mut query);
        for j in 0..SIZE {
            views[K].floats(&[j], &mut key);
            add_scaled(out, bf16::from_f64(dot(&query, &key)).into(), &key);
        }
    }
    Ok(expected)
}
