//! The checks of a safe run, against wide arithmetic and brute force, on buffers that claim any address and size.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Lend, Loan, Operands};
use crate::Operand::{Lse, Out, Q, Sink};
use crate::TensorFault::*;
use crate::device::StreamParts;
use crate::{DType, Device, Error, Layout, Result, TensorFault, Tensors};

/// `len` 16-bit elements at `address`, which nothing may read.
#[derive(Debug, Clone, Copy)]
struct Claim {
    address: u64,
    len: usize,
}

impl Lend for Claim {
    fn lend_mut<'a>(&'a mut self, _: &Device, _: StreamParts<'a>) -> Option<Loan<'a>> {
        None
    }

    fn lend_to_host(&self) -> Option<Loan<'_>> {
        Some(Loan::new::<u16>(self.address, self.len))
    }

    fn lend_to_host_mut(&mut self) -> Option<Loan<'_>> {
        self.lend_to_host().map(Loan::writable)
    }
}

fn check(layouts: &[Layout], mut tensors: Tensors) -> Result<Operands> {
    tensors.check(layouts, |buffer| buffer.lend_to_host()).map(|(operands, _)| operands)
}

/// Small numbers, and the neighbours of every power of two.
fn edgy() -> impl Strategy<Value = usize> {
    let near_a_power = (0..=64_u32, -2..=2_i128).prop_map(|(bits, by)| ((1 << bits) + by) as usize);
    prop_oneof![3 => 0..5_usize, 2 => near_a_power]
}

/// The same, and mostly a multiple of `step`.
fn edgy_in(step: usize) -> impl Strategy<Value = usize> {
    prop_oneof![9 => edgy().prop_map(move |count| count.wrapping_mul(step)), 1 => edgy()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_tensor_is_accepted_exactly_when_it_is_aligned_and_in_bounds(
        [a, b, c] in [edgy(), edgy(), edgy()],
        [sa, sb, sc] in [edgy_in(8), edgy_in(8), edgy_in(8)],
        address in edgy_in(16),
        offset in edgy_in(8),
        slack in prop_oneof![-1..=1_i128, edgy().prop_map(|len| len as i128)],
    ) {
        let steps = [(a, sa), (b, sb), (c, sc)].map(|(extent, stride)| (extent as i128, 2 * stride as i128));
        let span = steps.iter().fold(16_i128, |span, &(extent, stride)| span.saturating_add(stride.saturating_mul(extent - 1)));
        let (start, needed) = (address as i128 + 2 * offset as i128, span.saturating_add(2 * offset as i128));
        let len = (needed / 2).saturating_add(slack).clamp(0, (usize::MAX / 2) as i128);
        let fits = start > 0
            && start % 16 == 0
            && start.saturating_add(span) < 1 << 64
            && needed <= 2 * len
            && steps.iter().all(|&(extent, stride)| extent == 1 || (stride % 16 == 0 && stride < 1 << 40));

        let buffer = Claim { address: address as u64, len: len as usize };
        let tensors = Tensors::new().q(&buffer).offset(Q, offset).strides(Q, &[sa, sb, sc, 1]);
        let found = check(&[Layout::vectors(Q, DType::Bf16, &[a, b, c, 8])], tensors).map(|operands| operands[Q]);
        if a == 0 || b == 0 || c == 0 {
            prop_assert!(found.is_err() || found.unwrap().address == 0);
        } else {
            prop_assert_eq!(found.ok().map(|q| (q.address as i128, q.span as i128)), fits.then_some((start, span)));
        }
    }

    #[test]
    fn no_element_of_an_output_is_written_twice(shape in [1..4_usize, 1..4, 1..4], steps in [0..12_usize, 0..12, 0..12]) {
        let layout = Layout::vectors(Out, DType::F16, &[shape[0], shape[1], shape[2], 16]).written();
        let mut buffer = Claim { address: 256, len: 1 << 20 };
        let tensors = Tensors::new().out(&mut buffer).strides(Out, &[8 * steps[0], 8 * steps[1], 8 * steps[2], 1]);
        let rows = (0..shape.iter().product()).map(|n: usize| {
            n % shape[0] * steps[0] + n / shape[0] % shape[1] * steps[1] + n / shape[0] / shape[1] * steps[2]
        });
        let halves: HashSet<_> = rows.flat_map(|start| [start, start + 1]).collect();
        prop_assert!(check(&[layout], tensors).is_err() || 8 * halves.len() == layout.elements());
    }
}

#[test]
fn each_fault_names_its_tensor() {
    let layouts = [
        Layout::vectors(Q, DType::Bf16, &[2, 8]),
        Layout::vectors(Out, DType::Bf16, &[2, 8]).written(),
        Layout::packed(Lse, DType::F32, &[2]).written().optional(),
    ];
    let (q, short) = (Claim { address: 0x100, len: 64 }, Claim { address: 0x100, len: 15 });
    let refuses = |operand, fault: TensorFault, change: &dyn for<'a> Fn(Tensors<'a>, &'a Claim) -> Tensors<'a>| {
        let mut out = Claim { address: 0x140, len: 64 };
        let found = check(&layouts, change(Tensors::new().q(&q).out(&mut out), &short));
        assert_eq!(found.err(), Some(Error::Tensor { operand, fault }));
    };
    refuses(Q, Missing, &|_, _| Tensors::new());
    refuses(Sink, Unexpected, &|tensors, other| tensors.sink(other));
    refuses(Out, ReadOnly, &|tensors, other| tensors.input(Out, other));
    refuses(Q, WrongType { expected: DType::Bf16, found: "f32" }, &|tensors, _| tensors.q(&[0_f32; 16]));
    refuses(Q, TooSmall { needed: 32, found: 30 }, &|tensors, short| tensors.q(short));
    refuses(Q, Rank { expected: 2, found: 5 }, &|tensors, _| tensors.strides(Q, &[1; 5]));
    refuses(Q, NotContiguous { dimension: 1 }, &|tensors, _| tensors.strides(Q, &[16, 2]));
    refuses(Q, MisalignedStride { dimension: 0, bytes: 18, alignment: 16 }, &|tensors, _| tensors.strides(Q, &[9, 1]));
    refuses(Q, Misaligned { address: 0x102, alignment: 16 }, &|tensors, _| tensors.offset(Q, 1));
    refuses(Q, Unaddressable, &|tensors, _| tensors.offset(Q, usize::MAX));
    refuses(Out, Overlap(Out), &|tensors, _| tensors.strides(Out, &[0, 1]));
    refuses(Out, Overlap(Q), &|tensors, _| tensors.offset(Q, 24));

    let mut out = Claim { address: 0x140, len: 64 };
    let operands = check(&layouts, Tensors::new().q(&q).offset(Q, 16).out(&mut out).strides(Out, &[24, 1])).unwrap();
    assert_eq!((operands[Q].address, operands[Out].strides, operands[Lse].address), (0x120, [48, 2, 0, 0], 0));
}
