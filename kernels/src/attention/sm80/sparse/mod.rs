//! Attention over sparse KV for tiles of 8, 16 or 32 query rows, on every architecture.
//!
//! Both products swap A and B, so that the query rows are the narrow side of `mma.sync` and none is padding. Keys stay
//! in shared memory as the pool stores them; FP8 is dequantised in registers, and its scales are applied in `f32`.
//! The build for V4.1's records applies them to the codes instead: [`groups`].
//!
//! | Warps | Role | Fills | Reads |
//! |---|---|---|---|
//! | 0 to 3 | [`producer`]: run the tile scheduler, and copy a quarter of the keys each | `works`, `keys` | |
//! | 4 to 7 | [`qk`]: `K Q^T` over 128 channels each | `scores` | `works`, `keys` |
//! | 8 to 11 | [`pv`]: `V^T P^T` for 128 channels each | the output | `probs`, and the keys that they name |
//! | 12 to 15 | [`softmax`] of 8 rows each, if there are so many | `probs` | `works`, `keys`, `scores` |
//!
//! | | |
//! |---|---|
//! | Shared memory | those four [`rings`], laid out by [`Shape`](fmha_params::attention::sm80::sparse::Shape) |
//! | Barriers | a pair of mbarriers for each stage of a ring, and a named barrier for each role: [`config`] |

mod buffers;
mod config;
mod copier;
mod groups;
mod keys;
mod producer;
mod pv;
mod qk;
mod rings;
mod softmax;

use fmha_params::attention::SparseArgs;
use fmha_params::attention::sm80::sparse::TEAM;

use crate::ptx::{cta, pdl, warp};
use config::{GROUPS, REGISTERS};
use rings::Rings;

crate::entry!(|call: SparseArgs| {
    let rings = Rings::new(&call);
    rings.init();
    cta::sync();
    pdl::launch_dependents();

    let (team, member) = (warp::index() / TEAM, || warp::index() % TEAM);
    // With votes the assembler lays the QK and PV loops side by side. Far apart they evict each other from the
    // instruction cache, which costs up to a sixth.
    if warp::any(team == 0) {
        cta::set_registers::<{ REGISTERS[0] }>();
        producer::run(&call, rings, member());
    } else if warp::any(team == 1) {
        cta::set_registers::<{ REGISTERS[1] }>();
        qk::run(&call, rings, member());
    } else if warp::any(team == 2) {
        cta::set_registers::<{ REGISTERS[2] }>();
        pv::run(&call, rings, member());
    } else {
        cta::set_registers::<{ REGISTERS[3] }>();
        if member() < GROUPS as u32 {
            softmax::run(&call, rings, member());
        }
    }
});
