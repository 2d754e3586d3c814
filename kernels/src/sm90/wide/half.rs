//! A warpgroup that owns 256 channels: it sums them with the scorer's weights, stores them, and in between loads them.

use super::source::{self, Call, Loader, Schedule};
use super::stage::{Side, Stage, is_quad_leader};
use super::{KEYS, STAGES, works};
use crate::epilogue::store_quad;
use crate::fragment::{Fragment, Quad};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{Register, grid, pin, warp};

pub type Output = [f32; 128];

/// The warp that walks the schedule. The right half has the most time to spare at the start of a tile.
const WALKER: u32 = 8;

/// The whole role.
pub fn run(call: Call, side: Side) {
    let mut schedule = (warp::index() == WALKER).then(|| Schedule::new(call));
    let mut loader = Loader::new(call, side);
    // A tile is at least two items, so the loads reach two tiles ahead at most.
    let (mut ring, mut item) = (Stage::default(), 0);
    while item < STAGES {
        if item % (STAGES - 1) == 0 {
            announce(call, &mut schedule, item.min(1));
        }
        loader.fill(ring.advance());
        item += 1;
        // One copy of the loader's code is enough here.
        item.pin();
    }

    let (mut ring, mut tile) = (Stage::default(), 0);
    loop {
        let blocks = works::wait(tile).len();
        if blocks == 0 {
            return;
        }
        announce(call, &mut schedule, tile + 2);
        let mut output: Output = [0.0; _];
        let items_a_block = 1 + u32::from(call.has_own_values());
        let last = blocks * items_a_block;
        let mut item = 0;
        let totals = loop {
            let stage = ring.advance();
            stage.wait_until_handed(side);
            if item != 0 && item & (items_a_block - 1) == 0 {
                accumulate(&mut output, stage, side, item == items_a_block);
            }
            let totals = if item == last { Some(stage.totals()) } else { None };
            loader.refill(stage);
            match totals {
                Some(totals) => break totals,
                None => item += 1,
            }
        };
        let targets = source::targets(call, works::of(tile), totals, is_quad_leader() & (side == Side::LEFT));
        Quad::scale(&mut output, targets.map(|target| target.factor));
        store_quad(&output, &targets, 256 * side.0);
        tile += 1;
    }
}

/// Publishes the CTA's tile number `tile`, if this is the warp that has the schedule.
fn announce(call: Call, schedule: &mut Option<Schedule>, tile: u32) {
    if let Some(rest) = schedule {
        let work = rest.next(call);
        if work.blocks.is_empty() {
            *schedule = None;
        }
        // Every other warp waits for this one, so one wait covers them all.
        grid::wait_for_earlier_kernels();
        works::publish(tile, work);
    }
}

/// Adds a block's `P V`.
fn accumulate(output: &mut Output, stage: Stage, side: Side, is_first: bool) {
    let factors = stage.factors();
    if warp::any(!is_first & (factors != [1.0; 2])) {
        core::hint::cold_path();
        Quad::scale(output, factors);
    }
    pin(output);
    wgmma::fence();
    for step in 0..KEYS / 16 {
        // SAFETY: the wait follows at once.
        unsafe { output.add_product::<0, 1>(stage.ninth_slab().column_step(step), stage.half(side).row_step(step)) };
    }
    wgmma::commit();
    wgmma::wait::<0>();
    pin(output);
}
