//! A launch of the `norm_rope` kernel.

use fmha_params::Divisor;
use fmha_params::kv::Format;
use fmha_params::ops::norm_rope::NormRopeArgs;
use fmha_params::ops::row::{Destination, Slots, Width};
use fmha_params::table::Family;
use fmha_params::tensor::Rows;

use super::RowTransform;
use super::destination::slot_list;
use crate::lowering::{Lowering, OneLaunch, Target};
use crate::tensors::Operands;
use crate::{DType, Operand};

/// More steps for each CTA would leave SMs idle for longer at the end. Narrow rows are bound by instructions, and take
/// twice as many.
const MOST_STEPS: u32 = 4;

/// What [`NormRope`](crate::NormRope) and [`Append`](crate::Append) ask of that kernel. Its sizes are within the limits.
pub(crate) struct RowLaunch {
    /// The rows, as `[outer, tokens, heads]`. None is 0.
    pub shape: [usize; 3],
    /// 128, 512, or 576 on their way to records of 656 bytes.
    pub dim: usize,
    pub transform: Option<RowTransform>,
    /// The slots of the destination, if it is a cache.
    pub cache: Slots,
    /// Whether a warp steps through tokens, and not heads, as the kernel does for one format.
    pub by_tokens: bool,
}

impl RowLaunch {
    /// `ends` finds the source and the destination among the tensors of a run.
    pub fn lower(
        self,
        target: Target,
        ends: impl Fn(&Operands) -> (Rows, Destination) + Send + Sync + 'static,
    ) -> Box<dyn Lowering> {
        let Self { shape, dim, transform, cache, by_tokens } = self;
        let [outer, tokens, heads] = shape.map(|size| size as u32);
        let (all_tokens, width) = (outer * tokens, Width::new((dim as u32).min(Format::V32.quantised())));
        // A CTA takes a second step only once the GPU is full.
        let waves = all_tokens * heads / width.rows() / target.slots(Family::NormRope);
        let groups = heads.div_ceil(waves.clamp(1, if width.dim() == 128 { 2 * MOST_STEPS } else { MOST_STEPS }));
        let for_tokens = all_tokens.div_ceil(width.rows() * target.slots(Family::NormRope)).min(MOST_STEPS);
        let (items, steps) = (all_tokens * groups, if by_tokens { for_tokens } else { heads.div_ceil(groups) });
        let ctas = items.div_ceil(width.rows() * if by_tokens { steps } else { 1 });
        let [tokens, groups] = [tokens, groups].map(Divisor::new);
        let arguments = move |tensors: &Operands| {
            let (source, destination) = ends(tensors);
            NormRopeArgs {
                source,
                positions: tensors[Operand::Positions].address,
                slots: slot_list(&tensors[Operand::Slots]),
                transform: transform.map(|transform| transform.on_device(tensors)).unwrap_or_default(),
                destination,
                cache,
                // The step past a group's last head is never followed, and may overflow.
                step_bytes: [source, destination.data, destination.scales]
                    .map(|rows| rows.strides[2].wrapping_mul(groups.value().into())),
                items,
                heads,
                groups,
                tokens,
                width,
                steps,
                has_tail: dim as u32 > width.dim(),
            }
        };
        let variant = target.variant(Family::NormRope, DType::Bf16);
        Box::new(OneLaunch { variant, ctas, arguments })
    }
}
