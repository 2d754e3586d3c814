//! The layout of tiles in shared memory, and the tile scheduler.

mod batch;
mod call;
pub mod layout;
mod schedule;
mod scheduler;
mod work;
mod workspace;

pub use batch::{Batch, KeyOffsets};
pub use call::{Call, FEW_QUERIES, TokenTile};
pub use schedule::{Divisors, Order, Row, Run, Schedule, StreamK};
pub use scheduler::{Progress, TileScheduler, Warp};
pub use work::Work;
pub use workspace::{Header, Queue, SplitTile, Workspace};
