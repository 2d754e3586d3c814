//! Attention as one of candle's custom operations.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{CudaSlice, CudaView, DeviceRepr};
use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::{CpuStorage, CudaStorage, CustomOp3, D, Error, Layout, Result, Shape, Storage, Tensor, bail};
use fmha::{DType, Keys, Memory, Operand, Plan, Problem, Queries, Scalar, Tensors, bf16, f16};

use crate::contexts;
use crate::options::FlashAttn;

pub struct Attention {
    pub queries: Queries,
    pub keys: Keys,
    pub indices: Vec<(Operand, Tensor)>,
    pub options: FlashAttn,
}

type Input<'a> = (&'a CudaStorage, &'a Layout);

/// Makes a custom operation of a type that has a method `forward`.
macro_rules! custom_op {
    ($type:ty) => {
        impl CustomOp3 for $type {
            fn name(&self) -> &'static str {
                "fmha"
            }

            fn cpu_fwd(
                &self,
                _: &CpuStorage,
                _: &Layout,
                _: &CpuStorage,
                _: &Layout,
                _: &CpuStorage,
                _: &Layout,
            ) -> Result<(CpuStorage, Shape)> {
                bail!("fmha needs tensors on a CUDA device")
            }

            fn cuda_fwd(
                &self,
                q: &CudaStorage,
                q_layout: &Layout,
                k: &CudaStorage,
                k_layout: &Layout,
                v: &CudaStorage,
                v_layout: &Layout,
            ) -> Result<(CudaStorage, Shape)> {
                self.forward([(q, q_layout), (k, k_layout), (v, v_layout)])
            }
        }
    };
}

custom_op!(FlashAttn);
custom_op!(Attention);

impl FlashAttn {
    fn forward(&self, inputs @ [(_, q), (_, k), _]: [Input; 3]) -> Result<(CudaStorage, Shape)> {
        let (queries, keys) = (Queries::Dense { batch: q.dim(0)?, len: q.dim(1)? }, Keys::Dense { len: k.dim(1)? });
        Attention { queries, keys, indices: Vec::new(), options: self.clone() }.forward(inputs)
    }
}

impl Attention {
    fn forward(&self, inputs: [Input; 3]) -> Result<(CudaStorage, Shape)> {
        match inputs[0].0.slice {
            CudaStorageSlice::BF16(_) => self.run::<bf16>(DType::Bf16, inputs),
            CudaStorageSlice::F16(_) => self.run::<f16>(DType::F16, inputs),
            _ => bail!("fmha needs bf16 or f16"),
        }
    }

    fn plan(&self, dtype: DType, [(storage, q), (_, k), (_, v)]: [Input; 3]) -> Result<Arc<Plan>> {
        let problem = Problem::new(dtype, q.dim(D::Minus2)?, q.dim(D::Minus1)?, self.queries, self.keys)
            .kv_heads(k.dim(D::Minus2)?)
            .v_dim(v.dim(D::Minus1)?)
            .key_ranges(self.indices.iter().any(|(operand, _)| *operand == Operand::KeyRanges))
            .clear_padding(matches!(self.queries, Queries::Ragged { .. }));
        contexts::plan(&storage.device, self.options.apply(problem))
    }

    fn run<T: Scalar + CudaDType + DeviceRepr>(
        &self,
        dtype: DType,
        inputs: [Input; 3],
    ) -> Result<(CudaStorage, Shape)> {
        let (plan, device) = (self.plan(dtype, inputs)?, &inputs[0].0.device);
        let storages: Vec<_> = self.indices.iter().map(|(_, tensor)| tensor.storage_and_layout().0).collect();
        let indices = storages.iter().map(|storage| as_indices(storage)).collect::<Result<Vec<_>>>()?;
        let slopes = self.options.alibi_slopes.as_ref().map(Tensor::storage_and_layout);

        let mut tensors = Tensors::new();
        if let Some((storage, layout)) = &slopes {
            let Storage::Cuda(CudaStorage { slice: CudaStorageSlice::F32(slopes), .. }) = &**storage else {
                bail!("alibi_slopes must be f32, on a CUDA device");
            };
            tensors = with_view(tensors, &plan, Operand::AlibiSlopes, slopes, layout)?;
        }
        for (operand, (storage, layout)) in [Operand::Q, Operand::K, Operand::V].into_iter().zip(inputs) {
            tensors = with_view(tensors, &plan, operand, storage.as_cuda_slice::<T>()?, layout)?;
        }
        for ((operand, tensor), memory) in self.indices.iter().zip(&indices) {
            tensors = with_view(tensors, &plan, *operand, memory, tensor.layout())?;
        }
        let shape = Shape::from(shape_of(&plan, Operand::Out));
        // SAFETY: any bits are valid in both, and neither is used as more than numbers.
        let (mut out, mut workspace): (CudaSlice<T>, CudaSlice<u8>) =
            unsafe { (device.alloc(shape.elem_count())?, device.alloc(plan.workspace_bytes().max(1))?) };
        plan.run(&device.cuda_stream(), tensors.out(&mut out).workspace(&mut workspace)).map_err(Error::wrap)?;
        Ok((CudaStorage::wrap_cuda_slice(out, device.clone()), shape))
    }
}

fn shape_of(plan: &Plan, operand: Operand) -> &[usize] {
    plan.layouts().iter().find(|layout| layout.operand() == operand).map_or(&[], fmha::Layout::shape)
}

fn with_view<'a>(
    tensors: Tensors<'a>,
    plan: &Plan,
    operand: Operand,
    memory: &'a dyn Memory,
    layout: &Layout,
) -> Result<Tensors<'a>> {
    if layout.dims() != shape_of(plan, operand) {
        bail!("`{operand}` must have the shape {:?}, not {:?}", shape_of(plan, operand), layout.dims());
    }
    Ok(tensors.input(operand, memory).offset(operand, layout.start_offset()).strides(operand, layout.stride()))
}

fn as_indices(storage: &Storage) -> Result<CudaView<'_, i32>> {
    let view = match storage {
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::I32(slice), .. }) => Some(slice.as_view()),
        // SAFETY: the two types have the same size, and any bits are valid in both.
        Storage::Cuda(CudaStorage { slice: CudaStorageSlice::U32(slice), .. }) => unsafe {
            slice.transmute(slice.len())
        },
        _ => None,
    };
    view.ok_or_else(|| Error::msg("lengths and block tables must be u32 or i32, on a CUDA device"))
}
