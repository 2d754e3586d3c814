//! Where keys and values lie, and in what format.

mod dense;
mod format;
mod pool;
mod record;
pub mod tma;

pub use dense::{Operand, Pages, Rope, Storage};
pub use format::Format;
pub use pool::{PageTable, Place, Pool, Table, Tables};
pub use record::{Code, PageLayout, Record, Scale};
