//! Attention on cudarc's own context, stream and buffers, with Q, K and V as views of one fused projection.

mod common;

use cudarc::driver::CudaContext;
use fmha::Operand::{K, Q, V};
use fmha::{DType, Device, Keys, Mask, Memory, Problem, Queries, Tensors, bf16};

const TOKENS: usize = 300;
const HEADS: usize = 4;
const DIM: usize = 128;

/// The thirds of `[1, TOKENS, 3, HEADS, DIM]`.
fn views(qkv: &dyn Memory) -> Tensors<'_> {
    [Q, K, V].into_iter().enumerate().fold(Tensors::new(), |tensors, (third, operand)| {
        tensors.input(operand, qkv).offset(operand, third * HEADS * DIM).strides(operand, &[0, 3 * HEADS * DIM, DIM, 1])
    })
}

fn main() -> common::Result {
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let problem =
        Problem::new(DType::Bf16, HEADS, DIM, Queries::Dense { batch: 1, len: TOKENS }, Keys::Dense { len: TOKENS });
    let problem = problem.mask(Mask::Window(100));
    let plan = problem.plan(&Device::from_cudarc(&context)?)?;

    // With cudarc's `f16` feature, these could be buffers of bf16.
    let qkv: Vec<u16> = common::activations("qkv", TOKENS * 3 * HEADS * DIM).into_iter().map(bf16::to_bits).collect();
    let device_qkv = stream.clone_htod(&qkv)?;
    let mut out = stream.alloc_zeros::<u16>(TOKENS * HEADS * DIM)?;
    let mut workspace = stream.alloc_zeros::<u8>(plan.workspace_bytes().max(1))?;
    plan.run(&stream, views(&device_qkv).out(&mut out).workspace(&mut workspace))?;

    let out: Vec<_> = stream.clone_dtoh(&out)?.into_iter().map(bf16::from_bits).collect();
    common::check(&problem, views(&qkv), &out)?;
    println!("right on {}", plan.device());
    Ok(())
}
