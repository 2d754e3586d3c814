//! How much memory this process takes.

use cudarc::driver::CudaContext;

use super::Outcome;

#[path = "../../../host/tests/common/mod.rs"]
mod allocations;

pub use allocations::counting_allocations;

/// Bytes in use at one moment.
#[derive(Clone, Copy)]
pub struct MemoryUse {
    /// On the whole GPU, by any process.
    pub device: i64,
    /// In the heap, which the driver shares, and in the driver's own mappings.
    ///
    /// The resident size would not do: the allocator keeps tens of megabytes of what threads have freed.
    pub host: i64,
}

impl MemoryUse {
    pub fn now() -> Outcome<Self> {
        let (free, total) = CudaContext::new(0)?.mem_get_info()?;
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let kilobytes = |name: &str| {
            status.lines().find_map(|line| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse::<i64>().ok())
        };
        let mapped: i64 = ["RssFile:", "RssShmem:"].into_iter().filter_map(kilobytes).sum();
        Ok(Self { device: (total - free) as i64, host: heap_bytes() + (mapped << 10) })
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn heap_bytes() -> i64 {
    /// glibc's `struct mallinfo`.
    #[repr(C)]
    struct Info([u32; 10]);
    unsafe extern "C" {
        safe fn mallinfo() -> Info;
    }
    let Info([_, _, _, _, in_own_mappings, _, _, in_arenas, ..]) = mallinfo();
    i64::from(in_own_mappings) + i64::from(in_arenas)
}

/// Other allocators do not say.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn heap_bytes() -> i64 {
    0
}
