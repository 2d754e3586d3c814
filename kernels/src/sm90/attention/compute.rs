//! The warpgroup that owns one [`Panel`], on its way through the tiles.
//!
//! The pipeline does not drain between tiles: the last `P V` of one goes with the first scores of the next. Only a panel
//! that leaves a tile before the others does drain, and it stores its output while they finish.

use fmha_params::args::{Args, Maps};

use super::Rings;
use super::panel::Panel;
use super::visit::Visit;
use crate::softmax::Rescale;

/// The whole role.
pub fn run(maps: &Maps, args: &Args, rings: Rings, index: u32) {
    let (mut works, mut queries) = (rings.works.consumer(), rings.queries.stage(index).consumer());
    let mut panel = Panel::new(maps, args, rings, index);
    let (mut block, mut visit) = (0, Visit::none(rings.works.held_at(0)));
    loop {
        while visit.plain.contains(block) {
            let rescale = panel.plain_step();
            panel.rescale(rescale);
            block += 1;
        }
        let (has_weights, mut ending, mut left_out) = (visit.exists(), None, 0);
        if block >= visit.end {
            if has_weights {
                (ending, left_out) = (Some((visit.work, panel.finish_rows())), visit.blocks_left_out());
            }
            (block, visit) = match left_out {
                0 => Visit::wait(args, index, &mut works, &mut queries),
                _ => (0, Visit::none(visit.work)),
            };
        }
        let mut rescale = Rescale::NONE;
        if visit.exists() {
            rescale = panel.step(&visit, block, has_weights);
        } else if has_weights {
            panel.drain(left_out);
        }
        match ending {
            Some((work, totals)) => panel.store(work, totals),
            None => panel.rescale(rescale),
        }
        if !visit.exists() && left_out == 0 {
            return panel.end();
        }
        block += 1;
    }
}
