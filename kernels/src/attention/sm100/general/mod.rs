//! Blackwell attention over dense and sparse KV, with a query row in each lane of tensor memory, or in two.
//!
//! | Warps | Role | Waits for | Signals |
//! |---|---|---|---|
//! | 0 | runs the tile [`scheduler`] and loads Q | | `works`, `queries` |
//! | 1 | loads K and V by TMA | `works` | `keys`, `values` |
//! | 2 | [`mma::scores`]: `S = Q K^T` | `queries`, `copied`, `keys`, `scores_read` | `copied`, `scored` |
//! | 3 | [`mma::outputs`]: `O += P V` | `values`, `probs_ready` | `accumulated` |
//! | 4 to 7 | [`correction`]: rescales O, and at last stores it | `noted`, `accumulated` | `note_read`, `probs_ready` |
//! | 8 to 11 | [`softmax`] of sub-tile 0: from S to P | `scored`, `note_read`, `accumulated` | `scores_read`, `noted`, `probs_ready` |
//! | 12 to 15 | the same for sub-tile 1 | | |
//! | 12 to 19 | or, with one sub-tile, copy K and V in warp 1's stead | `works` | `keys`, `values` |
//!
//! | | |
//! |---|---|
//! | Shared memory | Q, the stages of K and of V, the staged output: [`SharedPlan`](fmha_params::attention::sm100::SharedPlan) |
//! | Tensor memory | O and P for each sub-tile, and one S: [`TensorPlan`](fmha_params::attention::sm100::TensorPlan) |
//! | Barriers | the mbarriers of the table: [`pipelines`]; `ROW_HALVES` and `EPILOGUE`: [`config`] |
//!
//! Every role meets a tile's blocks in order, and within a block the sub-tiles in order.
//!
//! The softmax takes a block of scores into its registers at once, so one place in tensor memory serves both sub-tiles,
//! and P has columns of its own. Products that may be running together therefore share no column unless they share
//! their result and shape, which is the only order among them that the ISA promises. The two products have a warp each,
//! so neither waits for the other's operands.
//!
//! Only the [`KvSource`] knows where the keys come from.

mod config;
mod correction;
#[cfg(family = "sm100_dense")]
mod dense;
mod epilogue;
mod fragment;
mod half_rows;
mod mma;
mod pipelines;
mod row_softmax;
mod scheduler;
mod softmax;
mod source;
#[cfg(family = "sm100_sparse")]
mod sparse;

use crate::ptx::tcgen05::{self, Cell};
use crate::ptx::{cluster, cta, pdl, shared, warp};
use config::{CTAS, REGISTERS, SUBTILES, THREADS_COPY};
use pipelines::Pipelines;
use source::KvSource;

/// The whole kernel.
fn run<S: KvSource>(source: S) {
    let pipelines = || Pipelines::new(source.args(), source.keys_are_values());
    if cta::thread() == 0 {
        pipelines().init(S::WRITERS, source.loaders());
    }
    if CTAS > 1 {
        // A pair allocates together, so each must know that the other has started.
        cluster::sync();
    }
    if warp::index() == 2 {
        tcgen05::allocate::<CTAS>(pipelines().allocation);
    }
    tcgen05::meet_all::<CTAS>();
    pdl::launch_dependents();
    let warp = warp::index();
    if CTAS > 1 && warp != 0 {
        // Elsewhere warp 0 waits for everyone, but a pair's barriers pass on only what happened in shared memory.
        pdl::wait();
    }
    let memory = || Cell(warp::uniform(shared::load(pipelines().allocation)));
    let own_lanes = || memory().down(warp::index() % 4 * 32);

    if warp < 4 {
        cta::set_registers::<{ REGISTERS[0] }>();
        let (pipelines, memory) = (pipelines(), memory());
        match warp::index() {
            0 => scheduler::run(source, pipelines),
            1 if THREADS_COPY => {}
            1 => source.load(pipelines, 0),
            2 => warp::alone(|| mma::scores(source, pipelines, memory)),
            _ => warp::alone(|| mma::outputs(source, pipelines, memory)),
        }
    } else if warp < 8 {
        cta::set_registers::<{ REGISTERS[1] }>();
        correction::run(source, pipelines(), own_lanes());
    } else if warp < 12 || !THREADS_COPY {
        cta::set_registers::<{ REGISTERS[2] }>();
        softmax::run(source, pipelines(), own_lanes(), if SUBTILES == 1 { 0 } else { warp::index() / 4 - 2 });
    } else {
        cta::set_registers::<{ REGISTERS[3] }>();
        source.load(pipelines(), warp::index() - 12);
    }

    tcgen05::meet_all::<CTAS>();
    if warp::index() == 2 {
        tcgen05::free::<CTAS>(memory());
    }
}
