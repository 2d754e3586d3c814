//! Properties of the planner, the plan kernel, the tile scheduler and the combine grid together, on the CPU.
//!
//! A seeded [`case`] is planned as a real call is. Its [`launch`]es then run on a [`device`] that checks each access.

mod balance;
mod case;
mod coverage;
mod device;
mod hostile;
mod invariance;
mod launch;
mod repacking;
mod reuse;
mod workspace;
