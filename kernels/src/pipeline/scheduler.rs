//! Runs the tile scheduler of [`fmha_params::pipeline`] on a warp.

use core::array::from_fn;

use fmha_params::attention::{AttentionCall, PlainDecode};
use fmha_params::pipeline::{Call, Progress, SplitTile, TileScheduler, Warp, Work, Workspace};
use fmha_params::tensor::Memory;

use crate::ptx::global::Global;
use crate::ptx::{global, grid, pdl, shared, warp};

/// The calling warp, which may be *early*, for the [PDL prefetch](crate::kv::prefetch). It then neither waits for the
/// kernels before nor writes, and so may read lengths that are stale.
#[derive(Clone, Copy)]
pub struct ThisWarp {
    /// Whether it is early.
    pub is_early: bool,
}

impl ThisWarp {
    /// A warp that is not.
    pub const ON_TIME: Self = Self { is_early: false };

    /// Starts the scheduler of this CTA. With no lengths to read, that overlaps the end of the kernel before.
    pub fn start(self, call: &impl Call, keys: u32) -> TileScheduler {
        self.start_as(call, keys, [grid::cta(), grid::ctas()])
    }

    /// The same for CTA number `cta` out of `ctas`.
    pub fn start_as(self, call: &impl Call, keys: u32, [cta, ctas]: [u32; 2]) -> TileScheduler {
        if !self.is_early && (call.has_device_lengths() || call.schedule().is_planned) {
            pdl::wait();
        }
        TileScheduler::new(call, keys, cta, ctas, self)
    }

    /// [`Self::start`], by the short way of a [`PlainDecode`] where there is one.
    pub fn start_soon(self, call: &impl AttentionCall, keys: u32) -> TileScheduler {
        match plain_decode(call) {
            Some(call) => self.start(&call, keys),
            None => self.start(call, keys),
        }
    }

    /// The next work of such a scheduler.
    pub fn next_soon(self, scheduler: &mut TileScheduler, call: &impl AttentionCall) -> Work {
        match plain_decode(call) {
            Some(call) => scheduler.next(&call, self),
            None => scheduler.next(call, self),
        }
    }
}

/// Only the kernels that are made for decode have room for a second copy of the scheduler.
fn plain_decode(call: &impl AttentionCall) -> Option<PlainDecode> {
    PlainDecode::of(call.args()).filter(|_| cfg!(any(family = "sm90_decode", family = "sm90_mla")))
}

impl Memory for ThisWarp {
    const HAS_ORIGINS: bool = Global::HAS_ORIGINS;

    unsafe fn read_as<T: Copy>(self, address: u64) -> T {
        // SAFETY: the caller's promise. Even stale values are clamped before they index anything.
        unsafe {
            if self.is_early && size_of::<T>() == 4 {
                return core::mem::transmute_copy(&global::load_volatile(address));
            }
            global::load_as(address)
        }
    }
}

impl Warp for ThisWarp {
    const LANES: u32 = 32;

    fn lane(self) -> u32 {
        warp::lane()
    }

    fn sum(self, value: u32) -> u32 {
        warp::sum(value)
    }

    fn max(self, value: u32) -> u32 {
        warp::max(value)
    }

    fn running_sum(self, value: u32) -> u32 {
        warp::running_sum(value)
    }

    fn keep_rolled(self) {
        crate::ptx::keep_rolled();
    }

    /// An early warp gets one past every item.
    fn take_turn(self, workspace: &Workspace, counter: u32, last: u32) -> u32 {
        if self.is_early {
            return i32::MAX as u32;
        }
        // The kernel before clears the counter.
        pdl::wait();
        // SAFETY: the counters are the start of the workspace.
        warp::uniform(unsafe {
            global::increment_if(warp::lane() == 0, workspace.address + u64::from(4 * counter), last)
        })
    }

    fn record(self, workspace: &Workspace, index: u32, tile: SplitTile) {
        if !self.is_early {
            // The combine kernel of the call before may still be reading this place.
            pdl::wait();
            // SAFETY: only a schedule that may split records anything, and its workspace has so many records.
            unsafe {
                global::store_as_if(warp::lane() == 0, workspace.record_at(index.min(workspace.records - 1)), tile)
            }
        }
    }
}

/// Keeps a scheduler's progress at an address in shared memory, for a warp that has no registers for it.
#[derive(Clone, Copy)]
pub struct SavedProgress(pub u32);

impl SavedProgress {
    /// The scheduler of CTA number `cta` out of `ctas`, as it was saved.
    pub fn resume(self, keys: u32, [cta, ctas]: [u32; 2]) -> TileScheduler {
        let words = from_fn(|i| warp::uniform(shared::load(self.0 + 4 * i as u32)));
        // SAFETY: `Progress` is 32-bit integers, for which any bits will do.
        TileScheduler::resume(keys, cta, ctas, unsafe { core::mem::transmute::<[u32; WORDS], Progress>(words) })
    }

    /// Saves `scheduler`.
    pub fn save(self, scheduler: TileScheduler) {
        // SAFETY: `Progress` is 32-bit integers with no padding.
        let words = unsafe { core::mem::transmute::<Progress, [u32; WORDS]>(scheduler.progress()) };
        // Every lane has read the old progress.
        warp::sync();
        (0..WORDS).for_each(|i| shared::store_if(warp::lane() == 0, self.0 + 4 * i as u32, words[i]));
        warp::sync();
    }
}

const WORDS: usize = size_of::<Progress>() / 4;
