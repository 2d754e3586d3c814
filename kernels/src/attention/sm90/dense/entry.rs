//! Sets up the rings, and gives each warp its role.

use fmha_params::attention::Args;
use fmha_params::kv::Storage;
use fmha_params::kv::tma::Maps;

use super::config::{
    HAS_SCHEDULER_WARP, IS_CONVERTED, KEPT, LOADERS, PLAN, REGISTERS, Rings, SUBTILES, TILING, TRADES_REGISTERS,
};
use super::{consumer, producer};
use crate::kv::rings::Arrivals;
use crate::kv::tma::sharing_ctas;
use crate::ptx::{cluster, cta, pdl, warp};

crate::entry!(|maps: &Maps, args: Args| {
    // The planner gives it no such calls, and the constant leaves their code out.
    let args = if crate::VARIANT.family.has_ranges() { args } else { Args { ranges: Default::default(), ..args } };
    let keys_are_values = TILING.takes_keys_as_values() && args.v.storage == Storage::SameAsKeys;
    let rings = || Rings::new(&args, TILING, [PLAN.queries, PLAN.keys, PLAN.control], keys_are_values);
    let (ctas, consumers) = (sharing_ctas(&args), 4 * SUBTILES);
    if cta::thread() == 0 {
        let helping = if IS_CONVERTED { producer::init_landings(&args, rings()) } else { 0 };
        let work_readers =
            consumers + helping + u32::from(HAS_SCHEDULER_WARP) + if keys_are_values { LOADERS } else { 2 * LOADERS };
        rings().init(Arrivals { work_readers, queries: [1, 4], blocks: [LOADERS, consumers * ctas] });
    }
    if ctas == 1 {
        cta::sync()
    } else {
        cluster::sync()
    }
    pdl::launch_dependents();

    let warp = warp::index();
    if warp < 4 {
        if TRADES_REGISTERS {
            cta::release_registers::<{ REGISTERS.0 }>();
        }
        producer::load(maps, &args, rings(), warp);
    } else if IS_CONVERTED && warp >= 4 * (1 + SUBTILES) {
        if REGISTERS.2 != KEPT {
            cta::release_registers::<{ REGISTERS.2 }>();
        }
        #[cfg(converted)]
        producer::copy(&args, rings(), warp - 4 * (1 + SUBTILES));
    } else {
        if TRADES_REGISTERS {
            cta::claim_registers::<{ REGISTERS.1 }>();
        }
        consumer::run(maps, &args, rings(), warp / 4 - 1);
    }
});
