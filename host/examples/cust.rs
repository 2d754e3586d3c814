//! Attention on cust alone: `cargo run --example cust --no-default-features --features cust`.

mod common;

use cust::prelude::{DeviceBuffer, Stream, StreamFlags};
use fmha::{DType, Device, Keys, Mask, Problem, Queries, Tensors, bf16};

fn main() -> common::Result {
    let context = cust::quick_init()?;
    let stream = Stream::new(StreamFlags::DEFAULT, None)?;
    let problem = Problem::new(DType::Bf16, 8, 128, Queries::Dense { batch: 1, len: 200 }, Keys::Dense { len: 200 });
    let problem = problem.kv_heads(2).mask(Mask::Causal);
    let plan = problem.plan(&Device::from_cust(&context)?)?;

    // cust has no bf16, and a buffer of u16 stands for it.
    let bits =
        |name, heads: usize| common::activations(name, 200 * heads * 128).into_iter().map(bf16::to_bits).collect();
    let (q, k, v): (Vec<_>, Vec<_>, Vec<_>) = (bits("q", 8), bits("k", 2), bits("v", 2));
    let inputs = (DeviceBuffer::from_slice(&q)?, DeviceBuffer::from_slice(&k)?, DeviceBuffer::from_slice(&v)?);
    let mut out = DeviceBuffer::<u16>::zeroed(q.len())?;
    let mut workspace = DeviceBuffer::<u8>::zeroed(plan.workspace_bytes())?;
    plan.run(&stream, Tensors::new().q(&inputs.0).k(&inputs.1).v(&inputs.2).out(&mut out).workspace(&mut workspace))?;
    stream.synchronize()?;

    let out: Vec<_> = out.as_host_vec()?.into_iter().map(bf16::from_bits).collect();
    common::check(&problem, Tensors::new().q(&q).k(&k).v(&v), &out)?;
    println!("right on {}", plan.device());
    Ok(())
}
