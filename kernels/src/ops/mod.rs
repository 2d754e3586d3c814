//! The kernels other than attention.

#[cfg(family = "append")]
mod append;
#[cfg(family = "combine")]
mod combine;
#[cfg(any(family = "compress_pool", family = "compress_store"))]
mod compress;
#[cfg(family = "merge")]
mod merge;
#[cfg(family = "norm_rope")]
mod norm_rope;
#[cfg(family = "plan")]
mod plan;
#[cfg(family = "repack")]
mod repack;
#[cfg(family = "repair")]
mod repair;
#[cfg(any(family = "norm_rope", family = "compress_pool", family = "compress_store"))]
mod row;
#[cfg(any(family = "append", family = "norm_rope"))]
mod slot_list;
