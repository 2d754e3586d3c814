//! A lane looks up one *run* of keys, which lie together in a page. So a warp finds several blocks at once.

use fmha_params::indexer::Keys;

use crate::ptx::global;

/// Where a run starts.
#[derive(Clone, Copy)]
pub struct Run {
    /// Whether it is visible, and on a page of the pool.
    pub exists: bool,
    pub page: u32,
    pub row: u32,
}

impl Run {
    /// That of a `sequence` which starts with `key`. Keys from `end` on are not visible.
    pub fn find(keys: &Keys, sequence: u32, key: u32, end: u32) -> Self {
        let [index, row] = keys.page_size.divide(key);
        let entry = keys.table.at(sequence, 0, 0) + 4 * u64::from(index);
        // SAFETY: the table has room for every visible key.
        let page = unsafe { global::load_or(keys.table.exists() & (key < end), entry, sequence) };
        Self { exists: (key < end) & (page < keys.pages), page, row }
    }

    /// The addresses of its data and its scales.
    pub fn addresses(self, keys: &Keys) -> [u64; 2] {
        [keys.data, keys.scales].map(|rows| rows.at(self.page, self.row, 0))
    }
}
