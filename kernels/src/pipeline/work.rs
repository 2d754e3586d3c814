//! The queue through which the tile scheduler hands each [`Work`] to the other warps.

use fmha_params::pipeline::Work;

use super::ring::{Consumer, Producer};
use super::tile::Shared;
use crate::ptx::{Register, shared, warp};

const WORDS: usize = size_of::<Work>() / 4;

/// A [`Work`] in shared memory, aligned to 16 bytes. Roles read it when they need it, rather than keep it in registers.
#[derive(Clone, Copy)]
pub struct SharedWork(u32);

impl Shared for SharedWork {
    const BYTES: u32 = size_of::<Work>() as u32;

    fn at(address: u32) -> Self {
        Self(address)
    }
}

impl SharedWork {
    /// Stores `work`, from lane 0.
    pub fn write(self, work: Work) {
        // SAFETY: `Work` is 32-bit integers with no padding.
        let words = unsafe { core::mem::transmute::<Work, [u32; WORDS]>(work) };
        for i in 0..WORDS / 4 {
            shared::store_words_if(warp::lane() == 0, self.0 + 16 * i as u32, words.as_chunks::<4>().0[i]);
        }
    }

    /// Sends `work`, from lane 0, to the same place in CTA `rank`, and counts its bytes on that CTA's `arrived`.
    #[cfg(arch = "sm100")]
    pub fn send(self, work: Work, rank: u32, arrived: crate::ptx::barrier::Barrier) {
        // SAFETY: `Work` is 32-bit integers with no padding.
        let words = unsafe { core::mem::transmute::<Work, [f32; WORDS]>(work) };
        for i in 0..WORDS / 4 {
            let (address, words) = (self.0 + 16 * i as u32, words.as_chunks::<4>().0[i]);
            crate::ptx::cluster::send_if(warp::lane() == 0, rank, address, words, arrived);
        }
    }

    /// The same, unknown to the compiler, which would otherwise keep each field's address in a register.
    pub fn afresh(mut self) -> Self {
        self.0.pin();
        self
    }

    /// Loads it. The assembler drops the loads of fields that are not used.
    pub fn read(self) -> Work {
        let words = core::array::from_fn(|i| shared::load(self.0 + 4 * i as u32));
        // SAFETY: `Work` is 32-bit integers, for which any bits will do.
        unsafe { core::mem::transmute::<[u32; WORDS], Work>(words) }
    }
}

impl Producer<SharedWork> {
    /// Hands `work` to the other warps, and says where it lies.
    pub fn publish(&mut self, work: Work) -> SharedWork {
        let (slot, published) = self.acquire();
        slot.write(work);
        published.arrive_if(warp::lane() == 0);
        slot
    }
}

impl Consumer<SharedWork> {
    /// The next tile, for a warp that keeps all it needs of it in registers.
    pub fn take(&mut self) -> Work {
        let held = self.wait();
        let work = held.buffer.read();
        warp::sync();
        held.release();
        work
    }
}
