//! The ways in which callers lay tensors out.

use fmha::{DType, Layout, Operand};

/// The unit of addresses and strides of the tensors that hold channels.
const VECTOR_BYTES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strides {
    /// As tight as alignment allows.
    Packed,
    /// Heads before tokens, with the tokens of each head padded to a multiple of this.
    HeadMajor(usize),
    /// A gap after each row, token and page.
    Padded,
    /// K and V, and Q if it fits beside them, as views of one buffer.
    Fused,
    /// Each page, or dense sequence, of K is followed by that of V, or of `k_rope`, in one buffer.
    Interleaved { head_major: bool },
    /// K and V with a head stride of 0.
    SharedHeads,
    /// Q, K and V with a stride of 0 in their first dimension.
    SharedOuter,
}

impl Strides {
    pub const ALL: [Self; 8] = [
        Self::Packed,
        Self::HeadMajor(1),
        Self::Padded,
        Self::Fused,
        Self::SharedHeads,
        Self::SharedOuter,
        Self::Interleaved { head_major: false },
        Self::Interleaved { head_major: true },
    ];

    /// The first element and the strides of each tensor that it puts in one buffer.
    pub(super) fn shared(self, layouts: &[Layout], transposed_v: bool) -> Vec<(Operand, usize, Vec<usize>)> {
        match self {
            Self::Fused => fuse(layouts, transposed_v),
            Self::Interleaved { head_major } if !transposed_v => interleave(layouts, head_major).unwrap_or_default(),
            _ => Vec::new(),
        }
    }

    /// A tensor's strides, in elements. `transposed` is for a V of `[batch, heads, channels, keys]`.
    pub(super) fn of(self, layout: &Layout, transposed: bool) -> Vec<usize> {
        let (shape, (free, unit)) = (layout.shape(), freedom(layout));
        let mut order: Vec<_> = (0..shape.len()).collect();
        let tokens = free.checked_sub(2).filter(|_| unit > 1);
        if let (Self::HeadMajor(_), Some(tokens)) = (self, tokens) {
            order.swap(tokens, tokens + 1);
        }
        let (mut strides, mut inner) = (vec![0; shape.len()], 1_usize);
        for dimension in order.into_iter().rev() {
            if dimension < free {
                inner = inner.next_multiple_of(unit) + if self == Self::Padded { unit } else { 0 };
            }
            strides[dimension] = inner;
            inner *= match self {
                Self::HeadMajor(multiple) if tokens == Some(dimension) => shape[dimension].next_multiple_of(multiple),
                _ => shape[dimension],
            };
        }
        match (self, layout.operand(), tokens) {
            _ if layout.is_written() => {}
            (Self::SharedHeads, Operand::K | Operand::V, Some(_)) => strides[if transposed { 1 } else { free - 1 }] = 0,
            (Self::SharedOuter, Operand::Q | Operand::K | Operand::V, Some(_)) => strides[0] = 0,
            _ => {}
        }
        strides
    }
}

/// How many leading dimensions take any stride, and the elements that those strides are a multiple of.
fn freedom(layout: &Layout) -> (usize, usize) {
    use Operand::*;
    let (outer, vector) = (layout.shape().len() - 1, VECTOR_BYTES / layout.dtype().size());
    match layout.operand() {
        _ if is_record(layout) => (1, if matches!(layout.shape()[outer], 132 | 68) { 4 } else { vector }),
        Weights | QScale => (outer, 1),
        Out if layout.dtype() == DType::I32 => (outer, 1),
        Q | K | V | ExtraK | Out | PartialOut | NewK | NewV | X | Kv | Gate | State | EntryPool => (outer, vector),
        QRope | KRope | NewKRope => (outer, vector),
        KeyRanges | AlibiSlopes => (outer, 1),
        // That of a compressor is packed.
        Bias if outer > 1 => (outer, 1),
        PageTable | ExtraPageTable | Indices | ExtraIndices => (outer, 1),
        PartialLse => (1, 1),
        _ => (0, 1),
    }
}

/// Whether it is a pool of records.
fn is_record(layout: &Layout) -> bool {
    matches!(
        (layout.operand(), layout.dtype(), layout.shape()),
        (Operand::K | Operand::ExtraK | Operand::EntryPool, DType::U8, [.., 584 | 656 | 132 | 68 | 528] | [.., 1, 288])
    )
}

fn interleave(layouts: &[Layout], head_major: bool) -> Option<Vec<(Operand, usize, Vec<usize>)>> {
    let shape = |operand| layouts.iter().find(|layout| layout.operand() == operand)?.shape().try_into().ok();
    let second =
        [Operand::V, Operand::KRope].into_iter().find(|&operand| layouts.iter().any(|it| it.operand() == operand))?;
    let [[_, rows, heads, k_dim], [.., v_dim]]: [[usize; 4]; 2] = [shape(Operand::K)?, shape(second)?];
    let page = rows * heads * (k_dim + v_dim);
    let strides = |dim| if head_major { vec![page, dim, rows * dim, 1] } else { vec![page, heads * dim, dim, 1] };
    Some(vec![(Operand::K, 0, strides(k_dim)), (second, rows * heads * k_dim, strides(v_dim))])
}

fn fuse(layouts: &[Layout], transposed_v: bool) -> Vec<(Operand, usize, Vec<usize>)> {
    let k = layouts.iter().find(|layout| layout.operand() == Operand::K);
    let Some(k) = k.filter(|k| k.shape().len() > 2 && !is_record(k)) else { return Vec::new() };
    let outer = &k.shape()[..k.shape().len() - 2];
    let fits = |layout: &&Layout| {
        (matches!(layout.operand(), Operand::Q | Operand::K | Operand::KRope)
            || (layout.operand() == Operand::V && !transposed_v))
            && (layout.dtype(), layout.shape().len()) == (k.dtype(), k.shape().len())
            && layout.shape().iter().zip(outer).all(|(extent, room)| extent <= room)
    };
    let width = |layout: &Layout| layout.shape()[outer.len()..].iter().product::<usize>();
    let token: usize = layouts.iter().filter(fits).map(width).sum();
    let outer_strides = (0..outer.len()).map(|dimension| token * outer[dimension + 1..].iter().product::<usize>());
    let mut end = 0;
    let place = |layout: &Layout| {
        end += width(layout);
        let strides = outer_strides.clone().chain([layout.shape()[outer.len() + 1], 1]).collect();
        (layout.operand(), end - width(layout), strides)
    };
    layouts.iter().filter(fits).map(place).collect()
}
