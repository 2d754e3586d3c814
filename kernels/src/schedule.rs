//! The schedule of [`fmha_params::schedule`], walked by a warp and handed on through shared memory.

use fmha_params::args::Memory;
use fmha_params::schedule::{Call, Order, Pieces, Walk, Warp, Work};

use crate::ptx::{global, grid, shared, warp};
use crate::tile::Shared;

/// The calling warp.
#[derive(Clone, Copy)]
pub struct ThisWarp;

impl Memory for ThisWarp {
    fn read(self, address: u64, index: u32) -> i32 {
        // SAFETY: the schedule reads only the lengths of the batch's sequences, and the plan has checked those tensors.
        let [word] = unsafe { global::load(address + 4 * u64::from(index)) };
        word as i32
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

    fn running_sum(self, value: u32) -> u32 {
        [1, 2, 4, 8, 16].into_iter().fold(value, |sum, distance| {
            let earlier = warp::from_lane(sum, warp::lane().wrapping_sub(distance) % 32);
            sum + if warp::lane() >= distance { earlier } else { 0 }
        })
    }

    fn draw_ticket(self, address: u64) -> u32 {
        // SAFETY: the counter is the start of the workspace.
        warp::uniform(unsafe { global::increment_if(warp::lane() == 0, address) })
    }

    fn record(self, address: u64, pieces: Pieces) {
        // The combine kernel of the call before may still be reading this place.
        grid::wait_for_earlier_kernels();
        // SAFETY: the workspace has such a record for every tile.
        unsafe { global::store_if(warp::lane() == 0, address, [pieces.first_slot, pieces.count]) }
    }
}

/// Starts this CTA's walk. With no lengths to read, that overlaps the end of the kernel before.
pub fn start_walk(call: &impl Call, keys: u32) -> Walk {
    Walker::ON_TIME.start(call, keys)
}

/// The calling warp, which may be a [scout](crate::source::scout): one that neither waits for the kernels before nor
/// writes, and so may read lengths that are stale.
#[derive(Clone, Copy)]
pub struct Walker {
    /// Whether it is one.
    pub is_scout: bool,
}

impl Walker {
    /// A warp whose walk counts.
    pub const ON_TIME: Self = Self { is_scout: false };

    /// As [`start_walk`].
    pub fn start(self, call: &impl Call, keys: u32) -> Walk {
        if !self.is_scout && (call.has_device_lengths() || call.args().schedule.order == Order::Tickets) {
            grid::wait_for_earlier_kernels();
        }
        Walk::new(call, keys, grid::cta(), grid::ctas(), self)
    }
}

impl Memory for Walker {
    fn read(self, address: u64, index: u32) -> i32 {
        if !self.is_scout {
            return ThisWarp.read(address, index);
        }
        // SAFETY: lengths are clamped before they index anything, so even stale ones stay within the checked tensors.
        unsafe { global::glance(address + 4 * u64::from(index)) as i32 }
    }
}

impl Warp for Walker {
    const LANES: u32 = ThisWarp::LANES;

    fn lane(self) -> u32 {
        ThisWarp.lane()
    }

    fn sum(self, value: u32) -> u32 {
        ThisWarp.sum(value)
    }

    fn running_sum(self, value: u32) -> u32 {
        ThisWarp.running_sum(value)
    }

    /// A scout gets one past every tile.
    fn draw_ticket(self, address: u64) -> u32 {
        if self.is_scout { i32::MAX as u32 } else { ThisWarp.draw_ticket(address) }
    }

    fn record(self, address: u64, pieces: Pieces) {
        if !self.is_scout {
            ThisWarp.record(address, pieces);
        }
    }
}

const WORDS: usize = size_of::<Work>() / 4;

/// A [`Work`] in shared memory. Roles read it when they need it, rather than keep it in registers.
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
        for i in 0..WORDS {
            shared::store_if(warp::lane() == 0, self.0 + 4 * i as u32, words[i]);
        }
    }

    /// Loads it. The assembler drops the loads of fields that are not used.
    pub fn read(self) -> Work {
        let words = core::array::from_fn(|i| shared::load(self.0 + 4 * i as u32));
        // SAFETY: `Work` is 32-bit integers, for which any bits will do.
        unsafe { core::mem::transmute::<[u32; WORDS], Work>(words) }
    }
}
