//! CTAs that can reach each other's shared memory. A CTA launched alone is a cluster of one.

/// This CTA's number in its cluster.
pub fn rank() -> u32 {
    pure!(reg32: "mov.u32 {}, %cluster_ctarank;")
}

/// The place in CTA `rank` that matches `address` in this one.
pub fn address_in(rank: u32, address: u32) -> u32 {
    pure!(reg32: "mapa.shared::cluster.u32 {}, {}, {};", in(reg32) address, in(reg32) rank)
}

/// Waits for every thread of the cluster.
pub fn sync() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;") }
}
