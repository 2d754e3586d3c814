//! A CTA's place in its grid, and the grid's among the others of its stream.

/// The kernel's first parameter, where it lies. A reference to the argument would point to a local copy.
///
/// # Safety
/// `T` must be the parameter's type.
pub unsafe fn first_parameter<T>() -> &'static T {
    let address: *const T =
        pure!(reg64: concat!("mov.u64 {0}, ", env!("FMHA_KERNEL"), "_param_0; cvta.param.u64 {0}, {0};"));
    // SAFETY: the parameter is constant, and outlives every thread.
    unsafe { &*address }
}

/// This CTA's number.
pub fn cta() -> u32 {
    pure!(reg32: "mov.u32 {}, %ctaid.x;")
}

/// The number of CTAs.
pub fn ctas() -> u32 {
    pure!(reg32: "mov.u32 {}, %nctaid.x;")
}

/// Waits until the kernels before this one have finished. From Hopper on a kernel starts early, and a thread must
/// call this, or wait for one that has, before it touches global memory.
pub fn wait_for_earlier_kernels() {
    // SAFETY: it touches no memory.
    #[cfg(not(arch = "sm80"))]
    unsafe {
        ordered!("griddepcontrol.wait;")
    }
}

/// Lets the next kernel set itself up on any SM that is free.
pub fn let_next_kernel_start() {
    // SAFETY: it touches no memory.
    #[cfg(not(arch = "sm80"))]
    unsafe {
        ordered!("griddepcontrol.launch_dependents;")
    }
}
