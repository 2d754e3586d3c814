//! What the driver would refuse, and global memory.

use fmha_sim::{Arch, DataType, FaultKind, Gpu, Launch, Module, Swizzle, TensorMap};

#[test]
fn a_large_allocation_holds_what_was_written_and_poison_elsewhere() {
    let mut gpu = Gpu::new(Arch::Sm90);
    let pool = gpu.alloc(8 << 30).unwrap();
    assert_eq!(pool % 256, 0);
    gpu.fill(pool, 1, (5 << 30) + 2).unwrap();
    gpu.write(pool + (5 << 30) - 1, &[2, 3]).unwrap();
    let mut bytes = [0; 6];
    gpu.read(pool + (5 << 30) - 2, &mut bytes).unwrap();
    assert_eq!(bytes, [1, 2, 3, 1, 0xFF, 0x7F]);
    assert_eq!(gpu.write(pool + (8 << 30) - 1, &[0; 2]).unwrap_err().kind(), FaultKind::OutOfBounds);
    assert_eq!(gpu.free(pool + 256).unwrap_err().kind(), FaultKind::OutOfBounds);
    gpu.free(pool).unwrap();
    assert_eq!(gpu.read(pool, &mut bytes).unwrap_err().kind(), FaultKind::OutOfBounds);
    assert_eq!(gpu.alloc(usize::MAX).unwrap_err().kind(), FaultKind::OutOfMemory);
}

#[test]
fn illegal_tensor_maps_are_refused() {
    let (dims, strides, box_dims) = (&[64, 9, 9], &[4096, 0], &[64, 8, 1]);
    let good = TensorMap { data_type: DataType::Bf16, address: 256, dims, strides, box_dims, swizzle: Swizzle::B128 };
    good.encode().unwrap();
    for bad in [
        TensorMap { address: 8, ..good },
        TensorMap { dims: &[64, 0, 9], ..good },
        TensorMap { dims: &[1; 6], strides: &[16; 5], box_dims: &[8; 6], ..good },
        TensorMap { strides: &[4096], ..good },
        TensorMap { strides: &[4104, 0], ..good },
        TensorMap { strides: &[1 << 40, 0], ..good },
        TensorMap { box_dims: &[64, 257, 1], ..good },
        TensorMap { box_dims: &[4, 8, 1], ..good },
        TensorMap { swizzle: Swizzle::B64, ..good },
    ] {
        assert_eq!(bad.encode().unwrap_err().kind(), FaultKind::TensorMap, "{bad:?}");
    }
}

#[test]
fn illegal_launches_are_refused() {
    let module =
        |target| Module::parse(&format!(".target {target}\n.entry k(.param .u32 p) .maxntid 128 {{ }}")).unwrap();
    let good = Launch {
        grid: [4, 1, 1],
        block: [128, 1, 1],
        cluster: [2, 1, 1],
        shared_bytes: 227 << 10,
        programmatic: false,
    };
    let outcome = |arch, target, entry, launch, param: &[u8]| {
        Gpu::new(arch).launch(&module(target), entry, launch, &[param]).map_err(|fault| fault.kind())
    };
    assert_eq!(outcome(Arch::Sm90, "sm_90a", "k", good, &[0; 4]), Ok(()));
    let bad_shapes = [
        Launch { shared_bytes: good.shared_bytes + 1, ..good },
        Launch { grid: [0, 1, 1], ..good },
        Launch { grid: [3, 1, 1], ..good },
        Launch { grid: [4, 1 << 16, 1], ..good },
        Launch { block: [160, 1, 1], ..good },
    ];
    let others = [
        outcome(Arch::Sm100, "sm_90a", "k", good, &[0; 4]),
        outcome(Arch::Sm90, "sm_90a", "other", good, &[0; 4]),
        outcome(Arch::Sm90, "sm_90a", "k", good, &[0; 8]),
        outcome(Arch::Sm80, "sm_80", "k", Launch { shared_bytes: 0, ..good }, &[0; 4]),
        outcome(Arch::Sm80, "sm_80", "k", Launch { shared_bytes: 100 << 10, cluster: [1; 3], ..good }, &[0; 4]),
    ];
    for refused in bad_shapes.map(|bad| outcome(Arch::Sm90, "sm_90a", "k", bad, &[0; 4])).into_iter().chain(others) {
        assert_eq!(refused, Err(FaultKind::Launch));
    }
}
