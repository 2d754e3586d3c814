//! Products that another compiler wrote must come out right on the simulator.
//!
//! These tests need a Python with Triton 3.6, named by `FMHA_PYTHON`, and run with `--ignored`. Each that passes leaves
//! the forms that it ran in the folder `FMHA_FORMS`, if that is set.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use float8::F8E4M3;
use fmha_sim::{Arch, DataType, Form, Gpu, Launch, Module, Swizzle, TensorMap};
use half::{bf16, f16};

/// Fields of the script's `Case`, as `name=value` words.
struct Case(&'static str);

impl Case {
    fn get(&self, name: &str) -> usize {
        let value = self.0.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        value.map_or(0, |value| value.parse().unwrap())
    }

    fn compile(&self) -> String {
        let output = Command::new(std::env::var("FMHA_PYTHON").expect("FMHA_PYTHON names a Python with Triton"))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/calibration.py"))
            .args(self.0.split(' '))
            .env("TRITON_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/triton"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Small whole numbers, so that every product is exact in any order of summation.
fn element(matrix: usize, row: usize, column: usize) -> f32 {
    let mixed = ((matrix << 20 | row << 10 | column) as u32).wrapping_mul(0x9E37_79B9);
    ((mixed ^ mixed >> 15).wrapping_mul(0x85EB_CA6B) >> 27) as f32 - 16.0
}

/// A row-major matrix on the device.
struct Matrix {
    address: u64,
    shape: [usize; 2],
    data_type: DataType,
}

impl Matrix {
    fn input(gpu: &mut Gpu, case: &Case, shape: [usize; 2], value: impl Fn(usize, usize) -> f32) -> Self {
        let encode = |x| if case.get("f16") == 1 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() };
        let values = (0..shape[0] * shape[1]).map(|at| value(at / shape[1], at % shape[1]));
        let bytes: Vec<u8> = match case.get("f8") {
            0 => values.flat_map(|value| encode(value).to_le_bytes()).collect(),
            _ => values.map(|value| F8E4M3::from_f32(value).to_bits()).collect(),
        };
        let address = gpu.alloc(bytes.len()).unwrap();
        gpu.write(address, &bytes).unwrap();
        Self { address, shape, data_type: DataType::U16 }
    }

    /// A pointer, or a tensor map with the extents and strides that Triton passes after it.
    fn params(&self, map: Option<&Vec<u32>>) -> Vec<Vec<u8>> {
        let Some(map) = map else { return vec![self.address.to_le_bytes().into()] };
        let [rows, columns] = self.shape.map(|extent| extent as u64);
        let map = TensorMap {
            data_type: self.data_type,
            address: self.address,
            dims: &[columns, rows],
            strides: &[columns * if self.data_type == DataType::F32 { 4 } else { 2 }],
            box_dims: &[map[2], map[1]],
            swizzle: [Swizzle::None, Swizzle::B32, Swizzle::B64, Swizzle::B128][map[0] as usize],
        };
        let rest =
            [(rows, 4), (columns, 4), (columns, 8), (1, 8)].map(|(value, len)| value.to_le_bytes()[..len].into());
        [map.encode().unwrap().into()].into_iter().chain(rest).collect()
    }
}

/// The numbers of each comment that starts with `prefix`.
fn notes(ptx: &str, prefix: &str) -> Vec<Vec<u32>> {
    let numbers = |text: &str| text.split_whitespace().map(|word| word.parse().unwrap()).collect();
    ptx.lines().filter_map(|line| line.strip_prefix(prefix)).map(numbers).collect()
}

fn run(case: &Case, ptx: &str, seed: u64) -> (Vec<f32>, BTreeSet<Form>) {
    let [m, n, k, arch] = ["m", "n", "k", "arch"].map(|name| case.get(name));
    let mut gpu = Gpu::new([Arch::Sm80, Arch::Sm90, Arch::Sm100][arch / 10 - 8]);
    gpu.set_seed(seed);
    gpu.allow_missing_fences();
    gpu.forms();
    let mut input = |matrix, [rows, columns]: [usize; 2], transposed| match transposed {
        0 => Matrix::input(&mut gpu, case, [rows, columns], |row, column| element(matrix, row, column)),
        _ => Matrix::input(&mut gpu, case, [columns, rows], |column, row| element(matrix, row, column)),
    };
    let (a, b) = (input(0, [m, k], case.get("ta")), input(1, [k, n], case.get("tb")));
    let d = Matrix { address: gpu.alloc(4 * m * n).unwrap(), shape: [m, n], data_type: DataType::F32 };
    let maps = notes(ptx, "// map");
    let mut params: Vec<_> = [&a, &b, &d].iter().enumerate().flat_map(|(at, it)| it.params(maps.get(at))).collect();
    // Two scratch pointers, which these kernels do not use.
    params.extend([vec![0; 8], vec![0; 8]]);
    let (launch, ctas) = (&notes(ptx, "// launch")[0], [case.get("ctas").max(1) as u32, 1, 1]);
    let launch = Launch {
        grid: ctas,
        block: [32 * launch[0], 1, 1],
        cluster: ctas,
        shared_bytes: launch[1],
        programmatic: false,
    };
    let entry = if case.get("loop") == 1 { "loop" } else { "product" };
    let params: Vec<&[u8]> = params.iter().map(Vec::as_slice).collect();
    gpu.launch(&Module::parse(ptx).unwrap(), entry, launch, &params).unwrap();
    let mut bytes = vec![0; 4 * m * n];
    gpu.read(d.address, &mut bytes).unwrap();
    (bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(), gpu.forms().clone())
}

/// Checks a case, whose PTX must hold each of the `forms` that it is there to confirm.
fn check(case: &Case, forms: &[&str]) {
    let (ptx, [m, n, k]) = (case.compile(), ["m", "n", "k"].map(|name| case.get(name)));
    for form in forms {
        assert!(ptx.contains(form), "Triton did not emit `{form}`");
    }
    let mut confirmed = BTreeSet::new();
    for seed in 0..3 {
        let (result, forms) = run(case, &ptx, seed);
        confirmed.extend(forms);
        for (at, found) in result.into_iter().enumerate() {
            let (row, column) = (if case.get("gather") == 1 { m - 1 - at / n } else { at / n }, at % n);
            let expected: f32 = (0..k).map(|inner| element(0, row, inner) * element(1, inner, column)).sum();
            assert_eq!(found, expected, "row {row}, column {column}");
        }
    }
    if let Some(folder) = std::env::var_os("FMHA_FORMS") {
        std::fs::write(Path::new(&folder).join(case.0), serde_json::to_string(&confirmed).unwrap()).unwrap();
    }
}

macro_rules! cases {
    ($($name:ident: $case:literal => $forms:expr;)+) => {$(
        #[test]
        #[ignore = "needs Triton: set FMHA_PYTHON"]
        fn $name() {
            check(&Case($case), &$forms);
        }
    )+};
}

const WGMMA: &str = "wgmma.mma_async";
const ONE_CTA: &str = "tcgen05.mma.cta_group::1.kind::f16";
const PAIR: &str = "tcgen05.mma.cta_group::2.kind::f16";
const TMA_LOAD: &str = "cp.async.bulk.tensor.2d.shared::cluster.global";
const TMA_STORE: &str = "cp.async.bulk.tensor.2d.global.shared::cta";

cases! {
    sm80_loop: "arch=80 m=64 n=64 k=160 loop=1" => ["mma.sync", "cp.async.cg", "x4.trans"];
    sm80_loop_transposed: "arch=80 m=64 n=32 k=160 loop=1 ta=1 tb=1 f16=1" => ["f32.f16.f16.f32", "ldmatrix"];
    sm90_loop: "arch=90 m=64 n=64 k=160 loop=1" => [WGMMA, "cp.async.cg"];
    sm90_k_major: "arch=90 m=64 n=256 k=128 tb=1" => ["m64n256k16"];
    sm90_mn_major: "arch=90 m=128 n=128 k=64 ta=1 f16=1" => ["m64n128k16.f32.f16.f16"];
    sm90_a_in_registers: "arch=90 m=64 n=128 k=64 near=1" => [WGMMA, "ldmatrix"];
    sm90_narrow: "arch=90 m=64 n=8 k=64 tb=1 swizzle=32" => ["m64n8k16"];
    sm90_swizzle_64: "arch=90 m=64 n=64 k=64 swizzle=64 tma=1" => [WGMMA, TMA_LOAD];
    sm90_swizzle_32: "arch=90 m=64 n=64 k=64 swizzle=32 tma=1" => [WGMMA, TMA_LOAD];
    sm90_tma: "arch=90 m=128 n=128 k=128 tma=1" => [WGMMA, TMA_LOAD, TMA_STORE];
    sm90_e4m3: "arch=90 m=64 n=128 k=128 tb=1 f8=1" => ["m64n128k32.f32.e4m3.e4m3"];
    sm90_e4m3_a_in_registers: "arch=90 m=64 n=64 k=128 tb=1 near=1 f8=1" => ["m64n64k32.f32.e4m3.e4m3", "ldmatrix"];
    sm100_loop: "arch=100 m=128 n=64 k=160 loop=1" => [ONE_CTA, "cp.async.cg"];
    sm100_k_major: "arch=100 m=128 n=256 k=128 tb=1" => [ONE_CTA, "32x32b"];
    sm100_mn_major: "arch=100 m=128 n=128 k=64 ta=1 f16=1" => [ONE_CTA];
    sm100_narrow: "arch=100 m=128 n=16 k=64 tb=1 swizzle=64" => [ONE_CTA];
    sm100_m64: "arch=100 m=64 n=128 k=64" => [ONE_CTA, "16x32bx2"];
    sm100_m64_mn_major: "arch=100 m=64 n=64 k=64 ta=1 access=1" => [ONE_CTA, "16x256b"];
    sm100_a_in_tensor_memory: "arch=100 m=128 n=128 k=128 near=1" => [ONE_CTA, "tcgen05.st.sync.aligned.32x32b"];
    sm100_m64_a_in_tensor_memory: "arch=100 m=64 n=64 k=64 near=1" => [ONE_CTA, "tcgen05.st"];
    sm100_16x256b: "arch=100 m=128 n=64 k=64 near=1 access=1" => ["tcgen05.st.sync.aligned.16x256b"];
    sm100_16x128b: "arch=100 m=128 n=64 k=64 access=2" => ["16x128b"];
    sm100_16x64b: "arch=100 m=128 n=64 k=64 access=3" => ["16x64b"];
    sm100_tma: "arch=100 m=128 n=128 k=128 tma=1" => [ONE_CTA, TMA_LOAD, TMA_STORE];
    sm100_gather: "arch=100 m=128 n=64 k=128 tma=1 gather=1" => [ONE_CTA, "tile::gather4"];
    sm100_pair: "arch=100 m=256 n=128 k=64 ctas=2 tb=1" => [PAIR, "multicast::cluster"];
    sm100_pair_mn_major: "arch=100 m=256 n=256 k=64 ctas=2" => [PAIR];
    sm100_pair_m128: "arch=100 m=128 n=128 k=64 ctas=2" => [PAIR];
    sm100_pair_a_in_tensor_memory: "arch=100 m=256 n=128 k=64 ctas=2 near=1" => [PAIR, "tcgen05.st"];
    sm100_pair_tma: "arch=100 m=256 n=128 k=64 ctas=2 tma=1" => [PAIR, TMA_LOAD];
    sm100_swapped: "arch=100 m=128 n=16 k=128 tb=1 near=1 access=2" => [ONE_CTA, "tcgen05.st.sync.aligned.16x128b"];
    sm100_swapped_n32: "arch=100 m=128 n=32 k=32 tb=1 near=1 access=1 swizzle=64" => ["st.sync.aligned.16x256b.x2"];
    sm100_swapped_n16: "arch=100 m=128 n=16 k=128 tb=1 near=1 access=1" => ["ld.sync.aligned.16x256b.x2"];
    sm100_swapped_n64: "arch=100 m=128 n=64 k=128 tb=1 near=1" => [ONE_CTA, "tcgen05.st"];
    sm100_e4m3: "arch=100 m=128 n=128 k=128 tb=1 f8=1" => ["kind::f8f6f4"];
    sm100_e4m3_n64: "arch=100 m=128 n=64 k=128 tb=1 f8=1 access=1" => ["kind::f8f6f4", "16x256b"];
    sm100_e4m3_strips: "arch=100 m=128 n=64 k=128 tb=1 near=1 f8=1 access=1" => ["kind::f8f6f4", "st.sync.aligned.16x256b"];
    sm100_e4m3_k_major_a_in_tensor_memory: "arch=100 m=128 n=128 k=128 tb=1 near=1 f8=1" => ["kind::f8f6f4"];
    sm100_e4m3_n256: "arch=100 m=128 n=256 k=128 tb=1 f8=1" => ["kind::f8f6f4"];
    sm100_e4m3_mn_major: "arch=100 m=128 n=128 k=128 ta=1 f8=1" => ["kind::f8f6f4"];
    sm100_e4m3_a_in_tensor_memory: "arch=100 m=128 n=128 k=128 near=1 f8=1" => ["kind::f8f6f4", "tcgen05.st"];
    sm100_e4m3_a_in_tensor_memory_n256: "arch=100 m=128 n=256 k=128 near=1 f8=1" => ["kind::f8f6f4", "tcgen05.st"];
    sm100_pair_m128_k_major: "arch=100 m=128 n=128 k=64 ctas=2 tb=1" => [PAIR];
    sm100_k_major_n64: "arch=100 m=128 n=64 k=64 tb=1" => [ONE_CTA];
    sm100_a_in_tensor_memory_n256: "arch=100 m=128 n=256 k=64 near=1" => [ONE_CTA, "tcgen05.st"];
}
