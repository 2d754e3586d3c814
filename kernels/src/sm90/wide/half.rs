//! A warpgroup that owns 256 channels: it sums them with the scorer's weights, stores them, and in between loads them.

use super::source::{self, Call, Loader};
use super::stage::{Side, Stage};
use super::works::{self, AHEAD};
use super::{KEYS, STAGES, is_quad_leader, rows};
use crate::epilogue::{Target, store_quad};
use crate::fragment::{Fragment, Quad};
use crate::ptx::tma::{self, Map};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{pin, warp};
use crate::sm90::output;
use crate::source::tma::panel_box;

pub type Output = [f32; 128];

/// The whole role. Each stage that it has used, it fills with the item `STAGES` further on.
///
/// It starts with `AHEAD` rounds that have no tile, and find the stages free. They fill the ring for the first time.
pub fn run(call: Call, side: Side) {
    let mut loader = Loader::new(call, side);
    let items_a_block = 1 + u32::from(call.has_own_values());
    let (mut ring, mut round) = (Stage::BEFORE_FIRST, 0);
    let mut output = [0.0; _];
    loop {
        if let Some(tile) = warp::uniform(round).checked_sub(AHEAD + 1) {
            store(call, output, tile, side, ring);
        }
        if warp::uniform(round) >= AHEAD {
            works::extend(call, round);
        }
        let tile = round.checked_sub(AHEAD);
        let items = match tile.map(works::wait) {
            None => 1 + (1 - round) * (STAGES - 2),
            Some(blocks) if blocks.is_empty() => return tma::wait_for_stores(),
            Some(blocks) => 1 + blocks.len() * items_a_block,
        };
        let first_values = warp::uniform(if tile.is_some() { items_a_block } else { u32::MAX });
        output = [0.0; _];
        for item in 0..warp::uniform(items) {
            let (stage, load) = (ring.advance(), loader.prepare());
            stage.wait_until_handed(side);
            if item >= first_values && item & (items_a_block - 1) == 0 {
                accumulate(&mut output, stage, side, item == first_values);
            }
            if item == 0 {
                tma::wait_for_stores();
                side.warpgroup().sync();
            }
            loader.release(stage);
            loader.fill(load, stage);
        }
        round += 1;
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

/// Stores a tile's output. Whole panels of 16-bit rows go by TMA, through the stage that the `next` tile's Q came in.
fn store(call: Call, mut output: Output, tile: u32, side: Side, next: Stage) {
    let (work, totals) = (works::of(tile), works::totals(tile));
    source::conclude(call, &mut output, work, side);
    let (work, rows, leader) = (work.read(), rows(call), is_quad_leader() & (side == Side::LEFT));
    let targets = [0, 1].map(|row| Target::of_work(call.args(), &work, rows[row], totals[row], leader));
    let factors = targets.map(|target| target.factor);
    // Each way scales for itself, after a pin: products that both could use would be kept in registers for them.
    if warp::any(targets[0].is_f32 | (work.tokens < call.args().schedule.panel_tokens)) {
        Quad::scale(&mut output, factors);
        return store_quad(&output, &targets, 256 * side.0);
    }
    if !works::wait(tile + 1).is_empty() {
        next.wait_until_handed(side);
    }
    pin(&mut output);
    Quad::scale(&mut output, factors);
    let coordinates = |slab| panel_box(call.args(), &work, 0, side.first_slab() + slab);
    output::store(&output, next.half(side).afresh(), side.warpgroup(), Map::new(&call.maps.out), coordinates);
}
