//! CTAs that can reach each other's shared memory. A CTA launched alone is a cluster of one.

use super::barrier::Barrier;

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

/// The cluster's number in its grid.
pub fn number() -> u32 {
    pure!(reg32: "mov.u32 {}, %clusterid.x;")
}

/// How many clusters the grid has.
pub fn count() -> u32 {
    pure!(reg32: "mov.u32 {}, %nclusterid.x;")
}

/// How many CTAs the cluster has.
pub fn ctas() -> u32 {
    pure!(reg32: "mov.u32 {}, %cluster_nctarank;")
}

/// The first half of a [`sync`] that orders nothing but [`publish_barriers`](super::barrier::publish_barriers).
pub fn arrive() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("barrier.cluster.arrive.relaxed.aligned;") }
}

/// The second half.
pub fn wait() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("barrier.cluster.wait.aligned;") }
}

/// In the lanes with `condition`, sends 2 or 4 `values` to `address` in CTA `rank`, and counts their bytes on its
/// barrier `arrived`. No fence is needed on either side.
pub fn send_if<const N: usize>(condition: bool, rank: u32, address: u32, values: [f32; N], arrived: Barrier) {
    let ([to, arrived], [a, b, c, d]) =
        ([address, arrived.0].map(|address| address_in(rank, address)), core::array::from_fn(|i| values[i % N]));
    // SAFETY: no Rust reference points into shared memory.
    unsafe {
        match N {
            2 => only_if!(
                condition, "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [{1}], {{{2}, {3}}}, [{4}];",
                in(reg32) to, in(reg32) a, in(reg32) b, in(reg32) arrived
            ),
            4 => only_if!(
                condition,
                "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [{1}], {{{2}, {3}, {4}, {5}}}, [{6}];",
                in(reg32) to, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, in(reg32) arrived
            ),
            _ => const { assert!(matches!(N, 2 | 4)) },
        }
    }
}

impl Barrier {
    /// Arrives in the lanes with `condition`, on a barrier that may lie in another CTA of the cluster.
    pub fn arrive_in_cluster_if(self, condition: bool) {
        // SAFETY: no Rust reference points into shared memory.
        unsafe { only_if!(condition, "mbarrier.arrive.shared::cluster.b64 _, [{1}];", in(reg32) self.0) }
    }

    /// Arrives, in the lanes with `condition`, on the same barrier of the cluster's first CTA. It releases only this
    /// CTA's shared memory, which costs far less than releasing all memory.
    pub fn release_to_first_cta_if(self, condition: bool) {
        let address = address_in(0, self.0);
        // SAFETY: no Rust reference points into shared memory.
        unsafe {
            ordered!("fence.release.sync_restrict::shared::cta.cluster;");
            only_if!(condition, "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [{1}];", in(reg32) address)
        }
    }
}
