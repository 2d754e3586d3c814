//! The arguments of the kernels other than attention.

pub mod append;
pub mod combine;
pub mod compress;
pub mod merge;
pub mod norm_rope;
pub mod plan;
pub mod repack;
pub mod repair;
pub mod row;
pub mod row_grid;
pub mod slot_list;
