//! What a kernel is specialised on. Everything else (lengths, masks, group sizes) is a run-time value.

use core::fmt;

use crate::few::Few;
use crate::gathered::Gathering;
use crate::schedule::Joining;
use crate::sm100::{self, Form};
use crate::transposed::Transposed;
use crate::{decode, rowwise, sm80, sm90, transposed, wide};

/// A GPU architecture with kernels of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// Ampere and everything after it: `mma.sync` and `cp.async`.
    Sm80,
    /// Hopper: TMA and `wgmma`.
    Sm90,
    /// Data-centre Blackwell: TMA and `tcgen05`.
    Sm100,
}

impl Arch {
    /// Every architecture.
    pub const ALL: [Self; 3] = [Self::Sm80, Self::Sm90, Self::Sm100];

    /// The name of its bundle, and the prefix of its kernels' names.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sm80 => "sm80",
            Self::Sm90 => "sm90",
            Self::Sm100 => "sm100",
        }
    }
}

/// The 16-bit type of queries and outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
}

impl Element {
    /// Its name in PTX.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }
}

/// How keys and values reach shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// As they are stored, by the architecture's asynchronous copies.
    Direct,
    /// By threads' copies, in any format: the threads then widen FP8 or transpose V.
    Converted,
    /// In FP8, by TMA. They are widened in registers.
    Fp8,
}

/// The tile sizes of an attention kernel over dense, ragged or paged keys.
///
/// A *panel* is the query rows that one group of threads works on: some heads of one KV group times some tokens.
/// A *tile* is `panels` of them, for consecutive tokens. It meets the keys one *block* at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Channels of Q and K, a multiple of 64. Narrower heads are padded with zeros.
    pub qk_dim: u32,
    /// Channels of V and the output, likewise.
    pub v_dim: u32,
    /// Query rows in a panel.
    pub panel_rows: u32,
    /// Panels in a tile.
    pub panels: u32,
    /// Keys in a block.
    pub keys: u32,
    /// Blocks of K, and as many of V, that shared memory holds.
    pub stages: u32,
    /// How they get there.
    pub source: Source,
    /// False in the two-products diagnostic, which computes `(Q K^T) V`.
    pub softmax: bool,
}

impl Tiling {
    /// The width of a row of K in shared memory, in units of 16 bits.
    pub const fn stored_columns(self) -> u32 {
        if matches!(self.source, Source::Fp8) { self.qk_dim / 2 } else { self.qk_dim }
    }

    /// Whether it can load K once and use it as V too.
    pub const fn takes_keys_as_values(self) -> bool {
        self.qk_dim == self.v_dim || self.qk_dim == 576
    }

    /// Whether, on Hopper, a panel leaves out the last blocks of a tile if none of its rows sees them. With two
    /// panels that gains less than the drained pipeline costs.
    pub const fn trims_panels(self) -> bool {
        self.panels > 2
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "d{}v{}_m{}x{}_n{}", self.qk_dim, self.v_dim, self.panels, self.panel_rows, self.keys)?;
        f.write_str(match self.source {
            Source::Direct => "",
            Source::Converted => "_converted",
            Source::Fp8 => "_fp8",
        })?;
        if !self.softmax {
            f.write_str("_products")?;
        }
        Ok(())
    }
}

/// A kernel's source module, with the constants that it is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Attention with `mma.sync`, which takes every format and every V.
    Sm80Attention(Tiling),
    /// Hopper attention for heads of up to 256 channels.
    Sm90Attention(Tiling),
    /// Hopper attention for values of 512 channels.
    Sm90Wide(Tiling),
    /// The same over gathered keys of exactly this many channels.
    Sm90WideGathered(u32),
    /// Hopper attention over gathered keys of 512 channels, with the keys as the tall side of the products.
    Sm90Transposed(Transposed),
    /// Blackwell attention.
    Sm100Attention(Tiling, Form),
    /// The same over gathered keys.
    Sm100Gathered,
    /// Attention for sequences of at most 8 rows to a KV head, from Hopper on.
    Decode(Tiling),
    /// Attention over gathered keys for tiles of few rows, on any architecture.
    Few(Few),
    /// Joins the pieces of tiles whose keys were split.
    Combine,
    /// Joins normalised results over disjoint keys.
    Merge,
    /// Writes new rows into a cache or a pool, of any format.
    Append,
}

/// What a launch of a kernel must ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Threads in a CTA.
    pub threads: u32,
    /// Dynamic shared memory of a CTA.
    pub shared_bytes: u32,
    /// CTAs that must fit on an SM together, which bounds a thread's registers.
    pub ctas_per_sm: u32,
}

impl Family {
    /// The value of `cfg(family)` that selects its source.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sm80Attention(_) => "mma",
            Self::Sm90Attention(_) => "attention",
            Self::Sm90Wide(_) => "wide",
            Self::Sm90WideGathered(_) | Self::Sm100Gathered => "wide_gathered",
            Self::Sm100Attention(..) => "attention",
            Self::Decode(_) => "decode",
            Self::Sm90Transposed(_) => "transposed",
            Self::Few(_) => "few",
            Self::Combine => "combine",
            Self::Merge => "merge",
            Self::Append => "append",
        }
    }

    /// Its tile sizes, if it is attention over dense, ragged or paged keys.
    pub const fn tiling(self) -> Option<Tiling> {
        match self {
            Self::Sm80Attention(tiling) | Self::Sm90Attention(tiling) | Self::Sm90Wide(tiling) => Some(tiling),
            Self::Sm100Attention(tiling, _) | Self::Decode(tiling) => Some(tiling),
            _ => None,
        }
    }

    /// Its tile sizes and the form of its products, if it uses `tcgen05`.
    pub const fn blackwell(self) -> Option<(Tiling, Form)> {
        match self {
            Self::Sm100Attention(tiling, form) => Some((tiling, form)),
            Self::Sm100Gathered => Some((sm100::GATHERED, Form::FOLDED)),
            _ => None,
        }
    }

    /// Whether two CTAs share each product, so that it can run in no order but `Paired`.
    pub const fn shares_products(self) -> bool {
        matches!(self.blackwell(), Some((_, form)) if form.ctas > 1)
    }

    /// What it can do, if it is attention over gathered keys.
    pub const fn gathering(self) -> Option<Gathering> {
        match self {
            Self::Few(few) => Some(few.gathering()),
            Self::Sm90Transposed(transposed) => Some(transposed.gathering()),
            Self::Sm90WideGathered(qk_dim) => Some(wide::gathering(qk_dim)),
            Self::Sm100Gathered => Some(sm100::GATHERING),
            _ => None,
        }
    }

    /// Whether it takes gathered keys that are narrower than its tile.
    pub const fn pads_gathered_keys(self) -> bool {
        !matches!(self, Self::Sm90WideGathered(_) | Self::Sm90Transposed(_))
    }

    /// Whether it can run in [`Order::Paired`](crate::schedule::Order::Paired).
    pub const fn shares_loads(self) -> bool {
        matches!(self, Self::Sm90Attention(tiling) if tiling.panels > 1 && tiling.qk_dim % 128 == 0 && matches!(tiling.source, Source::Direct))
            || self.shares_products()
            || matches!(self, Self::Sm90Wide(tiling) if tiling.qk_dim == 512)
    }

    /// Whether it can cut tiles into pieces. Beside three panels, a warp has too few registers left to plan that.
    pub const fn can_split(self) -> bool {
        !matches!(self, Self::Sm90Attention(Tiling { panels: 3, .. }))
    }

    /// The element types that it is compiled for. The two-products diagnostic and FP8 pools have only one.
    pub const fn elements(self) -> &'static [Element] {
        match (self, self.tiling()) {
            (Self::Sm90Transposed(Transposed { is_fp8: true, .. }), _) | (_, Some(Tiling { softmax: false, .. })) => {
                &[Element::Bf16]
            }
            _ => &[Element::Bf16, Element::F16],
        }
    }

    /// Its threads and shared memory.
    pub const fn footprint(self) -> Footprint {
        match self {
            Self::Sm80Attention(tiling) => sm80::footprint(tiling),
            Self::Sm90Attention(tiling) => sm90::footprint(tiling),
            Self::Sm90Wide(tiling) => wide::footprint(tiling.qk_dim),
            Self::Sm90WideGathered(qk_dim) => wide::footprint(qk_dim),
            Self::Sm100Attention(tiling, form) => sm100::footprint(tiling, form),
            Self::Sm100Gathered => sm100::footprint(sm100::GATHERED, Form::FOLDED),
            Self::Decode(tiling) => decode::footprint(tiling),
            Self::Sm90Transposed(_) => transposed::FOOTPRINT,
            Self::Few(few) => few.footprint(),
            Self::Combine => Footprint { threads: Joining::THREADS, shared_bytes: 0, ctas_per_sm: 2 },
            Self::Merge | Self::Append => Footprint { threads: rowwise::THREADS, shared_bytes: 0, ctas_per_sm: 1 },
        }
    }
}

/// One compiled kernel. It displays as the name of its entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// The bundle that it belongs to.
    pub arch: Arch,
    /// Its source and constants.
    pub family: Family,
    /// Its element type.
    pub element: Element,
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}_{}_{}", self.arch.name(), self.family.name(), self.element.name())?;
        match (self.family.tiling(), self.family.gathering()) {
            (Some(tiling), _) => write!(f, "_{tiling}"),
            (_, Some(shape)) => write!(f, "_d{}_m{}_n{}", shape.qk_dim, shape.rows, shape.keys),
            _ => Ok(()),
        }?;
        if let Family::Sm90Transposed(Transposed { is_fp8: true, .. }) = self.family {
            f.write_str("_fp8")?;
        }
        self.family.blackwell().map_or(Ok(()), |(_, form)| write!(f, "{form}"))
    }
}
