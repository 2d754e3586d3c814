//! Asynchronous copies from global to shared memory, 16 bytes a thread.

/// Starts a copy of the first `bytes` of the 16 at `from`, and fills the rest with zeros.
///
/// # Safety
/// `from` must be aligned to 16 bytes, and the bytes that are copied must lie in a tensor of the call.
pub unsafe fn start(to: u32, from: u64, bytes: u32) {
    // SAFETY: the caller's promise, and no Rust reference points into shared memory.
    unsafe {
        ordered!("cp.async.cg.shared.global.L2::128B [{}], [{}], 16, {};", in(reg32) to, in(reg64) from, in(reg32) bytes)
    }
}

/// Like [`start`], for 8 bytes.
///
/// # Safety
/// As for [`start`], with an alignment of 8 bytes.
pub unsafe fn start_half(to: u32, from: u64, bytes: u32) {
    // SAFETY: the caller's promise, and no Rust reference points into shared memory.
    unsafe { ordered!("cp.async.ca.shared.global [{}], [{}], 8, {};", in(reg32) to, in(reg64) from, in(reg32) bytes) }
}

/// Copies one byte at once, in the lanes with `condition`.
///
/// # Safety
/// In those lanes it must lie in a tensor of the call.
pub unsafe fn byte_if(condition: bool, to: u32, from: u64) {
    // SAFETY: the caller's promise, and no Rust reference points into shared memory.
    unsafe {
        ordered!(
            // Without the `mov`, the assembler would keep a register for `b` from the start of the kernel.
            "{{ .reg .pred p; .reg .b32 b; setp.ne.u32 p, {}, 0; mov.b32 b, 0;
                @p ld.global.u8 b, [{}]; @p st.shared.u8 [{}], b; }}",
            in(reg32) u32::from(condition), in(reg64) from, in(reg32) to
        )
    }
}

/// Starts a copy of 16 bytes. Lanes without `condition` read nothing and write zeros.
///
/// # Safety
/// In the lanes with `condition` the bytes must lie in a tensor of the call, aligned to their size.
pub unsafe fn start_or_zero(condition: bool, to: u32, from: u64) {
    // SAFETY: the caller's promise, and no Rust reference points into shared memory.
    unsafe {
        ordered!(
            "{{ .reg .pred p; setp.eq.u32 p, {}, 0; cp.async.cg.shared.global.L2::128B [{}], [{}], 16, p; }}",
            in(reg32) u32::from(condition), in(reg32) to, in(reg64) from
        )
    }
}

/// In the `active` lanes, starts a copy of 4, 8 or 16 `BYTES` if the source `exists`, and else of zeros.
/// Unlike the other copies it fetches nothing around them, which for scattered rows would be wasted.
///
/// # Safety
/// Bytes that exist must lie in a tensor of the call, aligned to their size.
pub unsafe fn exactly<const BYTES: u32>(active: bool, exists: bool, to: u32, from: u64) {
    macro_rules! start {
        ($cache:literal) => {
            ordered!(
                concat!(
                    "{{ .reg .pred p, q; setp.ne.u32 p, {}, 0; setp.eq.u32 q, {}, 0; ",
                    "@p cp.async.", $cache, ".shared.global [{}], [{}], {}, q; }}"
                ),
                in(reg32) u32::from(active), in(reg32) u32::from(exists), in(reg32) to, in(reg64) from, const BYTES
            )
        };
    }
    // SAFETY: the caller's promise, and no Rust reference points into shared memory.
    unsafe { if BYTES == 16 { start!("cg") } else { start!("ca") } }
}

/// [`exactly`] for 16 bytes, with a hint to L2.
///
/// # Safety
/// Likewise.
#[cfg(not(arch = "sm80"))]
pub unsafe fn with_reuse(active: bool, exists: bool, to: u32, from: u64, reuse: super::tma::Reuse) {
    // SAFETY: the caller's promise, and no Rust reference points into shared memory.
    unsafe {
        ordered!(
            "{{ .reg .pred p, q; setp.ne.u32 p, {}, 0; setp.eq.u32 q, {}, 0; \
             @p cp.async.cg.shared.global.L2::cache_hint [{}], [{}], 16, q, {}; }}",
            in(reg32) u32::from(active), in(reg32) u32::from(exists), in(reg32) to, in(reg64) from, in(reg64) reuse as u64
        )
    }
}

/// In the lanes with `condition`, has TMA copy `bytes`, a multiple of 16, and count them on `arrived`.
///
/// # Safety
/// In those lanes the bytes must lie in a tensor of the call, aligned to 16.
#[cfg(not(arch = "sm80"))]
pub unsafe fn bulk_if(condition: bool, to: u32, from: u64, bytes: u32, arrived: super::barrier::Barrier) {
    // SAFETY: the caller's promise, and no Rust reference points into shared memory.
    unsafe {
        only_if!(
            condition, "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{1}], [{2}], {3}, [{4}];",
            in(reg32) to, in(reg64) from, in(reg32) bytes, in(reg32) arrived.0
        )
    }
}

/// The same with a hint for L2.
///
/// # Safety
/// As for [`bulk_if`].
#[cfg(not(arch = "sm80"))]
pub unsafe fn bulk_with_reuse(
    condition: bool,
    (to, from, bytes): (u32, u64, u32),
    arrived: super::barrier::Barrier,
    reuse: super::tma::Reuse,
) {
    // SAFETY: as in `bulk_if`.
    unsafe {
        only_if!(
            condition,
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [{1}], [{2}], {3}, [{4}], {5};",
            in(reg32) to, in(reg64) from, in(reg32) bytes, in(reg32) arrived.0, in(reg64) reuse as u64
        )
    }
}

/// Closes this thread's batch of copies, which may be empty.
pub fn commit() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("cp.async.commit_group;") }
}

/// Waits until only the newest `PENDING` of this thread's batches may still be running.
pub fn wait<const PENDING: u32>() {
    // SAFETY: it only orders accesses.
    unsafe { ordered!("cp.async.wait_group {};", const PENDING) }
}

/// Arrives on `barrier` once this thread's copies so far have finished. The barrier's count includes each such thread.
pub fn arrive_when_done(barrier: super::barrier::Barrier) {
    // SAFETY: no Rust reference points into shared memory.
    unsafe { ordered!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}];", in(reg32) barrier.0) }
}
