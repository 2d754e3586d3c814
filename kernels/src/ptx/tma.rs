//! The tensor memory accelerator, which copies boxes of a four-dimensional tensor.
//!
//! It checks every coordinate against the map: what is out of range loads as zeros and is not stored.

use fmha_params::kv::tma::TensorMap;

use super::barrier::Barrier;

/// How long L2 should keep what a load brings.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Reuse {
    /// It is read once.
    Never = 0x12F0_0000_0000_0000,
    /// Other CTAs will want it.
    Likely = 0x1000_0000_0000_0000,
}

impl Reuse {
    /// That of a call's keys and values.
    pub fn of_keys(are_read_once: bool) -> Self {
        if are_read_once { Self::Never } else { Self::Likely }
    }
}

/// A tensor map in the kernel's parameters.
#[derive(Clone, Copy)]
pub struct Map(u64);

impl Map {
    /// `map` must be part of the kernel's [`first_parameter`](super::grid::first_parameter).
    pub fn new(map: &TensorMap) -> Self {
        Self(core::ptr::from_ref(map) as u64)
    }

    /// Fetches the map itself, ahead of its first use.
    pub fn warm(self) {
        // SAFETY: it changes only a cache.
        unsafe { ordered!("prefetch.tensormap [{}];", in(reg64) self.0) }
    }

    /// Brings the box at `[x, y, z, w]` into L2.
    pub fn prefetch(self, [x, y, z, w]: [u32; 4]) {
        // SAFETY: it changes only a cache.
        unsafe {
            ordered!(
                "cp.async.bulk.prefetch.tensor.4d.L2.global [{}, {{{}, {}, {}, {}}}];",
                in(reg64) self.0, in(reg32) x, in(reg32) y, in(reg32) z, in(reg32) w
            )
        }
    }

    /// The same, for a box that is then loaded with [`Reuse::Never`]. It pushes out nothing that will be wanted again.
    pub fn prefetch_for_one_use(self, [x, y, z, w]: [u32; 4]) {
        // SAFETY: it changes only a cache.
        unsafe {
            ordered!(
                "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [{}, {{{}, {}, {}, {}}}], {};",
                in(reg64) self.0, in(reg32) x, in(reg32) y, in(reg32) z, in(reg32) w, in(reg64) Reuse::Never as u64
            )
        }
    }

    /// Copies a box to shared memory, and counts its bytes on `arrived`.
    pub fn load(self, [x, y, z, w]: [u32; 4], to: u32, arrived: Barrier, reuse: Reuse) {
        // SAFETY: the map bounds the source, and no Rust reference points into shared memory.
        unsafe {
            ordered!(
                "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint \
                 [{}], [{}, {{{}, {}, {}, {}}}], [{}], {};",
                in(reg32) to, in(reg64) self.0, in(reg32) x, in(reg32) y, in(reg32) z, in(reg32) w,
                in(reg32) arrived.0, in(reg64) reuse as u64
            )
        }
    }

    /// Like [`load`](Self::load), to the same place and barrier in both CTAs of a pair.
    pub fn load_for_pair(self, [x, y, z, w]: [u32; 4], to: u32, arrived: Barrier, reuse: Reuse) {
        // SAFETY: as for `load`.
        unsafe {
            ordered!(
                "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster\
                 .L2::cache_hint [{}], [{}, {{{}, {}, {}, {}}}], [{}], {}, {};",
                in(reg32) to, in(reg64) self.0, in(reg32) x, in(reg32) y, in(reg32) z, in(reg32) w,
                in(reg32) arrived.0, in(reg16) 0b11u16, in(reg64) reuse as u64
            )
        }
    }

    /// Like [`load`](Self::load), for four `rows` of a matrix whose box has one row. Only the probes time it.
    #[cfg(arch = "sm100")]
    pub fn gather(self, column: u32, [a, b, c, d]: [u32; 4], to: u32, arrived: Barrier) {
        // SAFETY: as for `load`.
        unsafe {
            ordered!(
                "cp.async.bulk.tensor.2d.shared::cluster.global.tile::gather4.mbarrier::complete_tx::bytes \
                 [{}], [{}, {{{}, {}, {}, {}, {}}}], [{}];",
                in(reg32) to, in(reg64) self.0, in(reg32) column, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                in(reg32) arrived.0
            )
        }
    }

    /// Copies a box from shared memory, in the lanes with `condition`.
    pub fn store_if(self, condition: bool, [x, y, z, w]: [u32; 4], from: u32) {
        // SAFETY: the map bounds the destination, which is an output of the call.
        unsafe {
            only_if!(
                condition, "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [{1}, {{{2}, {3}, {4}, {5}}}], [{6}];",
                in(reg64) self.0, in(reg32) x, in(reg32) y, in(reg32) z, in(reg32) w, in(reg32) from
            )
        }
    }
}

/// Closes this thread's batch of stores.
pub fn commit_stores() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("cp.async.bulk.commit_group;") }
}

/// Waits until this thread's committed stores have read their shared memory.
pub fn wait_for_stores() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("cp.async.bulk.wait_group.read 0;") }
}
