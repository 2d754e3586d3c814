//! Blackwell attention over FP8 sparse KV of 512 channels, in tiles of 16 to 64 query rows.
//!
//! Both products swap A and B, so that the query rows are the side that may be narrow, and the keys are the operand that
//! may lie in tensor memory. They stay FP8 in shared memory, and are dequantised on their way from there: once as K, with
//! a key in each lane, and once as V, with a channel in each.
//!
//! | Warps | Role | Waits for | Signals |
//! |---|---|---|---|
//! | 0 | runs the tile scheduler and loads Q | | `works`, `queries` |
//! | 3 | [`mma`]: `K Q^T`, then `V^T P^T` | `queries`, `operands`, `probs_ready` | `scored`, `accumulated` |
//! | 4 to 7 | [`producer`]: copy 16 rows of each stage | `works` | `keys` |
//! | 8 to 11 | [`softmax`], for 32 keys each. They also rescale the [`output`], and store it | `scored`, `accumulated` | `probs_ready` |
//! | 12 to 19 | [`dequantise`], half of the channels in each warpgroup | `keys` | `operands` |
//!
//! | | |
//! |---|---|
//! | Shared memory | Q, P and the stages of [`keys`]: [`SharedPlan`](fmha_params::attention::sm100::sparse_decode::SharedPlan) |
//! | Tensor memory | O, S and the stages of operands: [`TensorPlan`](fmha_params::attention::sm100::sparse_decode::TensorPlan) |
//! | Barriers | the mbarriers of the table: [`pipelines`]; `PRODUCERS` and `SOFTMAX_WARPS`: [`config`] |
//!
//! One thread issues all products, so a block's scores are done only after the `V^T P^T` of the block before. The softmax
//! therefore has S, P and O to itself until it signals. Dequantising does not wait for it: V needs no probabilities.

mod config;
mod dequantise;
mod keys;
mod mma;
mod output;
mod pipelines;
mod producer;
mod softmax;

use fmha_params::attention::SparseArgs;
use fmha_params::attention::sm100::sparse_decode::KEYS;
use fmha_params::kv::tma::Maps;

use crate::kv::tma::schedule_and_load_queries;
use crate::pipeline::scheduler::ThisWarp;
use crate::ptx::{cta, pdl, tcgen05, warp};
use config::REGISTERS;
use pipelines::Pipelines;

crate::entry!(|maps: &Maps, call: SparseArgs| {
    if cta::thread() == 0 {
        Pipelines::new().init();
    }
    if warp::index() == 3 {
        tcgen05::allocate::<1>(Pipelines::new().allocation);
    }
    tcgen05::meet_all::<1>();
    pdl::launch_dependents();

    let warp = warp::index();
    if warp < 4 {
        cta::set_registers::<{ REGISTERS[0] }>();
        let pipelines = Pipelines::new();
        let (memory, ends) = (pipelines.memory(), (pipelines.works.producer(), pipelines.queries.producer()));
        match warp::index() {
            0 => schedule_and_load_queries(maps, &call, KEYS, 1, ends, None, (ThisWarp::ON_TIME, || ())),
            // It shares a warp scheduler with the warp whose slab of V needs no dequantising.
            3 => warp::alone(|| mma::run(pipelines, memory)),
            _ => {}
        }
    } else if warp < 8 {
        cta::set_registers::<{ REGISTERS[1] }>();
        producer::run(&call, Pipelines::new());
    } else if warp < 12 {
        cta::set_registers::<{ REGISTERS[2] }>();
        softmax::run(&call, Pipelines::new());
    } else {
        cta::set_registers::<{ REGISTERS[3] }>();
        dequantise::run(Pipelines::new(), warp::index() - 12);
    }

    tcgen05::meet_all::<1>();
    if warp::index() == 3 {
        tcgen05::free::<1>(Pipelines::new().memory());
    }
});
