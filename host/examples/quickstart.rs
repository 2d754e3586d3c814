//! Causal attention over 128 tokens, with 8 heads of 64 channels.

use fmha::{DType, Device, Keys, Mask, Problem, Queries, Tensors, bf16};

fn main() -> fmha::Result<()> {
    let device = Device::open("auto")?;
    let problem = Problem::new(DType::Bf16, 8, 64, Queries::Dense { batch: 1, len: 128 }, Keys::Dense { len: 128 });
    let plan = problem.mask(Mask::Causal).plan(&device)?;
    let x = device.upload(&vec![bf16::ONE; 128 * 8 * 64])?;
    let (mut out, mut workspace) = (device.alloc::<bf16>(x.len())?, device.alloc::<u8>(plan.workspace_bytes())?);
    plan.run(&device.stream()?, Tensors::new().q(&x).k(&x).v(&x).out(&mut out).workspace(&mut workspace))?;
    assert!(out.to_vec()? == x.to_vec()?, "a mean of ones is one");
    println!("attention ran on {device}");
    Ok(())
}
