//! The threads of one CTA.

/// This thread's number in its CTA.
pub fn thread() -> u32 {
    pure!(reg32: "mov.u32 {}, %tid.x;")
}

/// The SM's count of clocks, which wraps.
pub fn clock() -> u32 {
    let clock;
    // SAFETY: it only writes a register.
    unsafe { ordered!("mov.u32 {}, %clock;", out(reg32) clock) };
    clock
}

/// Waits for every thread of the CTA.
pub fn sync() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("bar.sync 0;") }
}

/// Declares all of a kernel's [`NamedBarrier`]s, each as `NAME[count]: threads;`, and numbers them.
#[macro_export]
macro_rules! named_barriers {
    (@ $next:expr;) => {
        const _: () = {
            let end: u32 = $next;
            assert!(end <= 16, "a CTA has 15 named barriers");
        };
    };
    (@ $next:expr; $(#[$doc:meta])* $name:ident[$count:expr]: $threads:expr; $($rest:tt)*) => {
        $(#[$doc])*
        pub const $name: $crate::ptx::cta::NamedBarrier<{ $threads }> = $crate::ptx::cta::NamedBarrier::declared($next);
        $crate::named_barriers!(@ $next + $count; $($rest)*);
    };
    ($($list:tt)*) => {
        $crate::named_barriers!(@ 1; $($list)*);
    };
}

/// One of the CTA's hardware barriers, at which `THREADS` threads meet.
#[derive(Clone, Copy)]
pub struct NamedBarrier<const THREADS: u32>(u32);

impl<const THREADS: u32> NamedBarrier<THREADS> {
    /// For [`named_barriers`] alone.
    pub const fn declared(number: u32) -> Self {
        Self(number)
    }

    /// Number `index` of those that were declared under this name.
    pub fn nth(self, index: u32) -> Self {
        Self(self.0 + index)
    }

    /// Arrives, and waits for the others.
    pub fn sync(self) {
        // SAFETY: it touches no memory.
        unsafe { ordered!("bar.sync {}, {};", in(reg32) self.0, const THREADS) }
    }

    /// The same for warps that come to it in different places of the code.
    pub fn meet(self) {
        // SAFETY: it touches no memory.
        unsafe { ordered!("barrier.sync {}, {}; bar.warp.sync -1;", in(reg32) self.0, const THREADS) }
    }

    /// The same where only so many `warps` meet.
    pub fn sync_among(self, warps: u32) {
        // SAFETY: it touches no memory.
        unsafe { ordered!("bar.sync {}, {};", in(reg32) self.0, in(reg32) 32 * warps) }
    }

    /// Arrives, waits for the others, and says whether `condition` holds in any of them.
    pub fn any(self, condition: bool) -> bool {
        let any: u32;
        // SAFETY: it touches no memory.
        unsafe {
            ordered!(
                "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; bar.red.or.pred p, {2}, {3}, p; selp.u32 {0}, 1, 0, p; }}",
                out(reg32) any, in(reg32) u32::from(condition), in(reg32) self.0, const THREADS
            )
        };
        any != 0
    }

    /// Arrives and goes on.
    pub fn arrive(self) {
        // SAFETY: it touches no memory.
        unsafe { ordered!("bar.arrive {}, {};", in(reg32) self.0, const THREADS) }
    }
}

/// Gives this warpgroup's registers beyond `COUNT` a thread to the CTA's pool.
#[cfg(not(arch = "sm80"))]
pub fn release_registers<const COUNT: u32>() {
    // SAFETY: the assembler keeps the code that follows within the count.
    unsafe { ordered!("setmaxnreg.dec.sync.aligned.u32 {};", const COUNT) }
}

/// Waits until the pool can raise this warpgroup's registers to `COUNT` a thread.
#[cfg(not(arch = "sm80"))]
pub fn claim_registers<const COUNT: u32>() {
    // SAFETY: the assembler keeps the code that follows within the count.
    unsafe { ordered!("setmaxnreg.inc.sync.aligned.u32 {};", const COUNT) }
}

/// Brings this warpgroup from its even share of the SM's registers to `COUNT` a thread. On Ampere it keeps that share.
pub fn set_registers<const COUNT: u32>() {
    #[cfg(not(arch = "sm80"))]
    {
        const EVEN: u32 = 65_536 / crate::VARIANT.family.footprint().threads / 8 * 8;
        if COUNT < EVEN {
            release_registers::<COUNT>();
        } else if COUNT > EVEN {
            claim_registers::<COUNT>();
        }
    }
}
