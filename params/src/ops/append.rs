//! The argument of the append kernel.

use super::row_grid::RowGrid;
use super::slot_list::SlotList;
use crate::kv::Operand;
use crate::tensor::Rows;

/// The argument of the append kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AppendArgs {
    /// The new rows of K, and of V or of K's rotary channels.
    pub new: [Rows; 2],
    /// Their caches. An absent one has no channels.
    pub caches: [Operand; 2],
    /// Where each token goes.
    pub slots: SlotList,
    /// The new rows.
    pub grid: RowGrid,
    /// Rows in a page.
    pub page_size: u32,
    /// Pages in the cache.
    pub pages: u32,
}
