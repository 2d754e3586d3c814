//! Global memory, in aligned groups of 1, 2 or 4 words.
//!
//! Loads are never `.nc`: the assembler may lift those above the wait for the kernel that writes their data.

use fmha_params::tensor::Memory;

/// Global memory, once the kernels before this one have ended.
#[derive(Clone, Copy)]
pub struct Global;

impl Memory for Global {
    const HAS_ORIGINS: bool = cfg!(family = "sm90_dense");

    unsafe fn read_as<T: Copy>(self, address: u64) -> T {
        // SAFETY: the caller's promise.
        unsafe { load_as(address) }
    }
}

/// Loads `N` words.
///
/// # Safety
/// They must lie in a tensor of the call, aligned to their size.
pub unsafe fn load<const N: usize>(address: u64) -> [u32; N] {
    let [mut a, mut b, mut c, mut d] = [0u32; 4];
    // SAFETY: the caller's promise.
    unsafe {
        match N {
            1 => ordered!("ld.global.b32 {}, [{}];", out(reg32) a, in(reg64) address),
            2 => ordered!("ld.global.v2.b32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b, in(reg64) address),
            4 => ordered!(
                "ld.global.v4.b32 {{{}, {}, {}, {}}}, [{}];",
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address
            ),
            _ => const { assert!(matches!(N, 1 | 2 | 4)) },
        }
    }
    core::array::from_fn(|i| [a, b, c, d][i])
}

/// Loads 2 or 4 words that will not be read again, so that the caches drop them first.
///
/// # Safety
/// As for [`load`].
pub unsafe fn load_once<const N: usize>(address: u64) -> [u32; N] {
    let [mut a, mut b, mut c, mut d] = [0u32; 4];
    // SAFETY: the caller's promise.
    unsafe {
        match N {
            2 => ordered!("ld.global.cs.v2.b32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b, in(reg64) address),
            4 => ordered!(
                "ld.global.cs.v4.b32 {{{}, {}, {}, {}}}, [{}];",
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address
            ),
            _ => const { assert!(matches!(N, 2 | 4)) },
        }
    }
    core::array::from_fn(|i| [a, b, c, d][i])
}

/// Loads one word in the lanes with `condition`. The others get `otherwise`.
///
/// # Safety
/// In those lanes, as for [`load`].
pub unsafe fn load_or(condition: bool, address: u64, otherwise: u32) -> u32 {
    let mut word = otherwise;
    // SAFETY: the caller's promise.
    unsafe { only_if!(condition, "ld.global.b32 {1}, [{2}];", inout(reg32) word, in(reg64) address) };
    word
}

/// Loads 16 bits in the lanes with `condition`. The others get 0.
///
/// # Safety
/// In those lanes, as for [`load`].
pub unsafe fn load_half_or_zero(condition: bool, address: u64) -> u32 {
    let mut half = 0;
    // SAFETY: the caller's promise.
    unsafe { only_if!(condition, "ld.global.u16 {1}, [{2}];", inout(reg32) half, in(reg64) address) };
    half
}

/// The same for 8 bits.
///
/// # Safety
/// Likewise.
pub unsafe fn load_byte_or_zero(condition: bool, address: u64) -> u32 {
    let mut byte = 0;
    // SAFETY: the caller's promise.
    unsafe { only_if!(condition, "ld.global.u8 {1}, [{2}];", inout(reg32) byte, in(reg64) address) };
    byte
}

/// Loads a word that an earlier kernel may still be writing, and leaves no stale copy of it in L1.
///
/// # Safety
/// As for [`load`].
pub unsafe fn load_volatile(address: u64) -> u32 {
    let word;
    // SAFETY: the caller's promise.
    unsafe { ordered!("ld.volatile.global.b32 {}, [{}];", out(reg32) word, in(reg64) address) };
    word
}

/// [`load_volatile`] in the lanes with `condition`. The others get `otherwise`.
///
/// # Safety
/// In those lanes, as for [`load`].
pub unsafe fn load_volatile_or(condition: bool, address: u64, otherwise: u32) -> u32 {
    let mut word = otherwise;
    // SAFETY: the caller's promise.
    unsafe { only_if!(condition, "ld.volatile.global.b32 {1}, [{2}];", inout(reg32) word, in(reg64) address) };
    word
}

/// The same for four words. The other lanes get zeros.
///
/// # Safety
/// In those lanes, as for [`load`].
pub unsafe fn load_volatile_or_zeros(condition: bool, address: u64) -> [u32; 4] {
    let [mut a, mut b, mut c, mut d] = [0u32; 4];
    // SAFETY: the caller's promise.
    unsafe {
        only_if!(
            condition, "ld.volatile.global.v4.b32 {{{1}, {2}, {3}, {4}}}, [{5}];",
            inout(reg32) a, inout(reg32) b, inout(reg32) c, inout(reg32) d, in(reg64) address
        )
    };
    [a, b, c, d]
}

/// Loads 2 or 4 words in the lanes with `condition`. The others get zeros.
///
/// # Safety
/// In those lanes, as for [`load`].
pub unsafe fn load_or_zeros<const N: usize>(condition: bool, address: u64) -> [u32; N] {
    let [mut a, mut b, mut c, mut d] = [0u32; 4];
    // SAFETY: the caller's promise.
    unsafe {
        match N {
            2 => only_if!(
                condition, "ld.global.v2.b32 {{{1}, {2}}}, [{3}];", inout(reg32) a, inout(reg32) b, in(reg64) address
            ),
            4 => only_if!(
                condition, "ld.global.v4.b32 {{{1}, {2}, {3}, {4}}}, [{5}];",
                inout(reg32) a, inout(reg32) b, inout(reg32) c, inout(reg32) d, in(reg64) address
            ),
            _ => const { assert!(matches!(N, 2 | 4)) },
        }
    }
    core::array::from_fn(|i| [a, b, c, d][i])
}

/// Loads one `f32`.
///
/// # Safety
/// As for [`load`].
pub unsafe fn load_f32(address: u64) -> f32 {
    // SAFETY: the caller's promise.
    f32::from_bits(unsafe { load::<1>(address) }[0])
}

/// Stores `words` in the lanes with `condition`.
///
/// # Safety
/// In those lanes they must lie in an output of the call or its workspace, aligned to their size.
pub unsafe fn store_if<const N: usize>(condition: bool, address: u64, words: [u32; N]) {
    let [a, b, c, d] = core::array::from_fn(|i| words[i % N]);
    // SAFETY: the caller's promise.
    unsafe {
        match N {
            1 => only_if!(condition, "st.global.b32 [{1}], {2};", in(reg64) address, in(reg32) a),
            2 => {
                only_if!(condition, "st.global.v2.b32 [{1}], {{{2}, {3}}};", in(reg64) address, in(reg32) a, in(reg32) b)
            }
            4 => only_if!(
                condition, "st.global.v4.b32 [{1}], {{{2}, {3}, {4}, {5}}};",
                in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d
            ),
            _ => const { assert!(matches!(N, 1 | 2 | 4)) },
        }
    }
}

/// Stores the lowest byte of `word` in the lanes with `condition`.
///
/// # Safety
/// As for [`store_if`].
pub unsafe fn store_byte_if(condition: bool, address: u64, word: u32) {
    // SAFETY: the caller's promise.
    unsafe { only_if!(condition, "st.global.u8 [{1}], {2};", in(reg64) address, in(reg32) word) }
}

/// Loads a `T` of one word, or of up to three times four.
///
/// # Safety
/// As for [`load`], and `T` is 32-bit integers, of which any will do.
pub unsafe fn load_as<T: Copy>(address: u64) -> T {
    // SAFETY: the caller's promise.
    unsafe {
        if size_of::<T>() == 4 {
            return core::mem::transmute_copy(&[load::<1>(address)[0]; 12]);
        }
        let four = |i: usize| if 16 * i < size_of::<T>() { load::<4>(address + 16 * i as u64) } else { [0; 4] };
        core::mem::transmute_copy::<[[u32; 4]; 3], T>(&core::array::from_fn(four))
    }
}

/// Stores a `T` of some times four words, in the lanes with `condition`.
///
/// # Safety
/// As for [`store_if`], and `T` is 32-bit integers with no padding.
pub unsafe fn store_as_if<T: Copy>(condition: bool, address: u64, value: T) {
    const { assert!(size_of::<T>().is_multiple_of(16)) };
    for i in 0..size_of::<T>() / 16 {
        // SAFETY: the caller's promise.
        unsafe { store_if(condition, address + 16 * i as u64, (&raw const value).cast::<[u32; 4]>().add(i).read()) }
    }
}

/// In the lanes with `condition`, adds one to a counter, or clears it if it has reached `last`, and returns its old
/// value. The others get 0.
///
/// # Safety
/// The counter must lie in the call's workspace.
pub unsafe fn increment_if(condition: bool, address: u64, last: u32) -> u32 {
    let mut old = 0;
    // SAFETY: the caller's promise.
    unsafe {
        only_if!(condition, "atom.global.inc.u32 {1}, [{2}], {3};", inout(reg32) old, in(reg64) address, in(reg32) last)
    };
    old
}

/// Brings the line at `address` into L2.
pub fn prefetch(address: u64) {
    // SAFETY: it changes only a cache, and cannot fault.
    unsafe { ordered!("prefetch.global.L2 [{}];", in(reg64) address) }
}

/// [`prefetch`] in the lanes with `condition`. Lanes that name one line do not share a request, as those of a load do.
pub fn prefetch_if(condition: bool, address: u64) {
    // SAFETY: it changes only a cache, and cannot fault.
    unsafe { only_if!(condition, "prefetch.global.L2 [{1}];", in(reg64) address) }
}

/// Brings the line at `address` into this SM's L1.
pub fn prefetch_near(address: u64) {
    // SAFETY: it changes only a cache, and cannot fault.
    unsafe { ordered!("prefetch.global.L1 [{}];", in(reg64) address) }
}

/// [`prefetch_near`] in the lanes with `condition`.
pub fn prefetch_near_if(condition: bool, address: u64) {
    // SAFETY: it changes only a cache, and cannot fault.
    unsafe { only_if!(condition, "prefetch.global.L1 [{1}];", in(reg64) address) }
}
