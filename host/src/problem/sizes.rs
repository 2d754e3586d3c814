//! A checked problem's sizes, as the kernels count them.

use fmha_params::kv::Rope;
use fmha_params::math::mask;

use super::Problem;
use super::parts::{Keys, Mask, Pool, Queries, Selection};

/// A number past `u32` is as good as unbounded.
pub(crate) fn saturate(number: usize) -> u32 {
    u32::try_from(number).unwrap_or(u32::MAX)
}

impl Problem {
    /// Its mask, with the bounds that `chunk` and the width of `bias` set for all queries.
    pub(crate) fn device_mask(&self) -> mask::Mask {
        let mask = self.mask.on_device().up_to(self.bias.map_or(u32::MAX, |bias| saturate(bias.keys)));
        self.chunk.map_or(mask, |chunk| mask.within_chunks(saturate(chunk).min(i32::MAX as u32)))
    }

    /// Whether all the tiles of a sequence meet the same keys.
    pub(crate) fn is_uniform(&self) -> bool {
        self.device_mask().is_uniform() && !self.key_ranges
    }
}

impl Mask {
    fn on_device(self) -> mask::Mask {
        match self {
            Self::None => mask::Mask::NONE,
            Self::Causal => mask::Mask::CAUSAL,
            Self::Window(keys) => mask::Mask::band(saturate(keys - 1), 0),
            Self::Band { left, right } => mask::Mask::band(saturate(left), saturate(right)),
            Self::Segmented { n_comp, swa_len, causal } => {
                mask::Mask::segmented(saturate(n_comp), swa_len.map(saturate), causal)
            }
        }
    }
}

impl Keys {
    /// The most keys that one sequence can have, unless they are sparse.
    pub(crate) fn capacity(self) -> u32 {
        saturate(match self {
            Self::Dense { len } => len,
            Self::Ragged { total, max_len } => total.min(max_len),
            Self::Paged { pages: 0, .. } | Self::Gathered { .. } => 0,
            Self::Paged { page_size, max_pages, .. } => page_size * max_pages,
        })
    }

    /// The pools of sparse keys.
    pub(crate) fn pools(self) -> impl Iterator<Item = Pool> {
        let pools = if let Self::Gathered { pool, extra } = self { [Some(pool), extra] } else { [None; 2] };
        pools.into_iter().flatten()
    }

    /// Whether each query has a list of them.
    pub(crate) fn are_listed(self) -> bool {
        self.pools().any(|pool| pool.selection.list().is_some())
    }
}

impl Selection {
    /// The `topk` and the `lens` of its lists, if it has them.
    pub(crate) fn list(self) -> Option<(usize, bool)> {
        match self {
            Self::Listed { topk, lens } | Self::Logical { topk, lens, .. } => Some((topk, lens)),
            Self::Window { .. } | Self::Compressed { .. } => None,
        }
    }

    /// The columns of its page table, if it has one.
    pub(crate) fn max_pages(self) -> Option<usize> {
        match self {
            Self::Listed { .. } => None,
            Self::Logical { max_pages, .. } | Self::Window { max_pages, .. } | Self::Compressed { max_pages, .. } => {
                Some(max_pages)
            }
        }
    }
}

impl Pool {
    /// The entries that a token's list or a sequence's page table has room for.
    pub(crate) fn capacity(self) -> u32 {
        saturate(match self.selection {
            Selection::Listed { topk, .. } | Selection::Logical { topk, .. } => topk,
            Selection::Window { max_pages, .. } | Selection::Compressed { max_pages, .. } => max_pages * self.page_size,
        })
    }
}

impl Queries {
    pub(crate) fn are_ragged(self) -> bool {
        matches!(self, Self::Ragged { .. })
    }

    /// The extents of `q`'s outer and token dimensions.
    pub(crate) fn extents(self) -> [u32; 2] {
        match self {
            Self::Dense { batch, len } => [batch, len].map(saturate),
            Self::Ragged { total, .. } => [1, saturate(total)],
        }
    }
}

/// The channels of `q_rope` and `k_rope`.
pub(crate) const ROPE_DIM: usize = Rope::CHANNELS as usize;

/// The channels that are left in `q` or `k`, beside any tensor of rotary ones.
pub(crate) fn dim_beside(has_rope: bool, head_dim: usize) -> usize {
    if has_rope { head_dim - ROPE_DIM } else { head_dim }
}
