//! A warp's 32 keys, from shared memory to registers.

use core::array::from_fn;

use fmha_params::indexer::KeyFormat;

use super::fp4::{self, Group};
use crate::indexer::topk::pipelines::{FORMAT, KeyBlock, Thread};
use crate::ptx::{Register, math, mma, shared};

const IS_FP4: bool = matches!(FORMAT, KeyFormat::Fp4);
/// A lane's loads of 16 bytes. Blackwell's products take all but FP4 keys from shared memory.
const LOADS: usize = if cfg!(arch = "sm100") && !IS_FP4 { 0 } else { FORMAT.data_bytes() as usize / 16 };

/// A lane's part of a block, as it is stored. Nothing waits for these loads before they are used.
#[derive(Default)]
pub struct Stored {
    words: [[u32; 4]; LOADS],
    /// For FP4 those of the lane's group in each of its quad's keys. Otherwise as [`Scales`].
    scales: [u32; 4],
}

impl Stored {
    /// With `every_scale` the thread will score all four keys of its quad, and else only its own.
    pub fn load(block: KeyBlock, thread: Thread, every_scale: bool) -> Self {
        let (group, key) = (thread.0 % 4, thread.quad_key(0));
        if IS_FP4 {
            let words =
                from_fn(|i| shared::load_words(block.data(key, 16 * group) + 8 * FORMAT.data_bytes() * i as u32));
            return Self { words, scales: from_fn(|i| shared::load_byte(block.scales(key) + group + 32 * i as u32)) };
        }
        let first = block.tile().place(thread.first_key() + thread.0 % 16, thread.lane() / 16 * 8);
        let steps = FORMAT.data_bytes() / 32;
        let words = from_fn(|i| mma::load_matrices(first.at(i as u32 / steps * 16, i as u32 % steps * 16)));
        let scales = match every_scale {
            true => from_fn(|i| shared::load(block.scales(key) + 32 * i as u32)),
            false => [shared::load(block.scales(thread.own_key())); 4],
        };
        Self { words, scales }
    }
}

/// The factors of the scores of a quad's keys, or four times that of the thread's own. For FP4 the first word has a
/// UE8M0 byte for each key.
#[derive(Clone, Copy)]
pub struct Scales([u32; 4]);

impl Scales {
    /// That of key number `index` of the quad.
    #[cfg(not(arch = "sm80"))]
    pub fn of(self, index: usize) -> f32 {
        if IS_FP4 { self.unpack(index as u32) } else { f32::from_bits(self.0[index]) }
    }

    /// That of the thread's own key.
    pub fn own(self, thread: Thread) -> f32 {
        if IS_FP4 { self.unpack(thread.0 % 4) } else { f32::from_bits(self.0[0]) }
    }

    fn unpack(self, index: u32) -> f32 {
        fp4::scale(math::permute_bytes([self.0[0], 0], 0x4440 + index))
    }
}

/// A lane's part of a block, ready for the products.
pub struct Keys {
    words: [[u32; 4]; LOADS],
    /// For FP4, the lane's group in each of its quad's keys.
    groups: [Group; 4],
    pub scales: Scales,
}

impl Keys {
    pub fn new(Stored { words, scales }: Stored) -> Self {
        if !IS_FP4 {
            return Self { words, groups: Default::default(), scales: Scales(scales) };
        }
        let groups = Group::of_quad(from_fn(|i| words.get(i).copied().unwrap_or_default()), scales);
        let mut bytes = groups.into_iter().rev().fold(0, |bytes, group| math::multiply_add(bytes, 256, group.largest));
        bytes.pin();
        Self { words, groups, scales: Scales([bytes; 4]) }
    }

    /// This lane's 32 channels of FP4 key number `index` of its quad, in e4m3.
    pub fn widen(&self, index: usize) -> [u32; 8] {
        self.groups[index].widen(self.words.get(index).copied().unwrap_or_default())
    }

    /// The [`fragments`](Self::fragments) of a `half`, complete before the product that reads them starts.
    #[cfg(arch = "sm90")]
    pub fn pinned_fragments<const N: usize>(&self, half: usize) -> [[u32; 4]; N] {
        let mut fragments = self.fragments(half);
        fragments.iter_mut().for_each(crate::ptx::pin);
        fragments
    }

    /// A `half` of the keys as the left operand of `N` steps of 32 bytes: in bf16 if they are stored so, and else e4m3.
    #[cfg(not(arch = "sm100"))]
    pub fn fragments<const N: usize>(&self, half: usize) -> [[u32; 4]; N] {
        if IS_FP4 {
            let keys = [0, 1].map(|lower| self.widen(2 * half + lower));
            return from_fn(|step| from_fn(|i| keys[i % 2][(2 * step + i / 2) % 8]));
        }
        from_fn(|step| self.words[(N * half + step) % LOADS])
    }
}
