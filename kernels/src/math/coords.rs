//! Which queries and keys a thread's scores belong to.

use core::marker::PhantomData;

use fmha_params::attention::AttentionCall;
use fmha_params::pipeline::{Row, Work};

/// The place in a call of the scores that a thread holds in the layout `F`.
pub struct Coords<F, const ROWS: usize> {
    /// Their tile.
    pub work: Work,
    /// The number of their block.
    pub block: u32,
    /// The keys in a block.
    pub keys: u32,
    /// The thread's rows of the tile.
    pub rows: [Row; ROWS],
    first_column: u32,
    fragment: PhantomData<F>,
}

impl<F, const ROWS: usize> Coords<F, ROWS> {
    /// Those of a fragment that spans a whole `block` of `keys`.
    pub fn new(_: F, work: Work, block: u32, keys: u32, rows: [Row; ROWS]) -> Self {
        Self { work, block, keys, rows, first_column: 0, fragment: PhantomData }
    }

    /// Those of a fragment that starts at this column of the block.
    pub fn starting_at(self, first_column: u32) -> Self {
        Self { first_column, ..self }
    }

    /// The key in the fragment's first column.
    pub fn first_key<C: AttentionCall>(&self) -> u32 {
        C::first_key(&self.work, self.block, self.keys) + self.first_column
    }

    /// Where a `row` lies in `q`. One that only pads the tile takes the place of its last token.
    pub fn query(&self, row: Row) -> [u32; 3] {
        let Work { q_outer, token, tokens, head, .. } = self.work;
        [q_outer, token + row.token.min(tokens - 1), head + row.head]
    }

    /// The query heads of the thread's rows.
    pub fn heads(&self) -> [u32; ROWS] {
        self.rows.map(|row| self.work.head + row.head)
    }
}
