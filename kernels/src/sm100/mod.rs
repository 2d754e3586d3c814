//! Blackwell attention: TMA loads, and `tcgen05` products whose results stay in tensor memory.
//!
//! | Warps | Role | Waits for | Signals |
//! |---|---|---|---|
//! | 0 | walks the schedule and loads Q | | `works`, `queries` |
//! | 1 | loads K and V by TMA | `works` | `keys`, `values` |
//! | 2 | [`issue::scores`]: `S = Q K^T` | `queries`, `keys`, `scores_read` | `scored` |
//! | 3 | [`issue::outputs`]: `O += P V` | `values`, `weighed` | `accumulated` |
//! | 4 to 7 | [`correction`]: rescales O, and at last stores it | `noted`, `accumulated` | `note_read`, `weighed` |
//! | 8 to 11 | [`softmax`] of panel 0: from S to P | `scored`, `note_read`, `accumulated` | `scores_read`, `noted`, `weighed` |
//! | 12 to 15 | the same for panel 1 | | |
//! | 12 to 19 | or, with one panel, copy K and V in warp 1's stead | `works` | `keys`, `values` |
//!
//! Every role meets a tile's blocks in order, and within a block the panels in order.
//!
//! The softmax takes a block of scores into its registers at once, so one place in tensor memory serves both panels,
//! and P has columns of its own. Products that may be running together therefore share no column unless they share their
//! result and shape, which is the only order among them that the ISA promises. The two products have a warp each, so
//! neither waits for the other's operands.
//!
//! What is particular to a kind of keys is in `task`, which is attention.rs or gathered.rs.

mod correction;
mod issue;
mod links;
mod output;
#[cfg(family = "wide_gathered")]
mod rows;
mod softmax;
#[cfg_attr(family = "attention", path = "attention.rs")]
#[cfg_attr(family = "wide_gathered", path = "gathered.rs")]
mod task;

use fmha_params::Span;
use fmha_params::args::Args;
use fmha_params::schedule::Work;
use fmha_params::sm100::{COPIERS, Form, SharedPlan, TensorPlan};
use fmha_params::variant::{Source, Tiling};

use crate::ptx::tcgen05::{self, Cell};
use crate::ptx::{cluster, cta, grid, shared, warp};
use crate::ring::Consumer;
use crate::schedule::{SharedWork, Walker};
use crate::source::tma::schedule_and_load_queries;
use crate::tile::Tile;
use links::Links;
use task::Task;

const TILING: Tiling = crate::VARIANT.family.blackwell().unwrap().0;
const FORM: Form = crate::VARIANT.family.blackwell().unwrap().1;
const SHARED: SharedPlan = SharedPlan::new(TILING, FORM);
const TENSOR: TensorPlan = TensorPlan::new(TILING, FORM);

const CTAS: u32 = FORM.ctas;
const PANELS: u32 = TILING.panels;
const ROWS: u32 = FORM.rows();
const KEYS: u32 = TILING.keys;
const THREADS_COPY: bool = matches!(TILING.source, Source::Converted);
/// The warps that load K and V.
const LOADERS: u32 = if THREADS_COPY { COPIERS } else { 1 };
/// The columns of one panel's output.
const OUTPUT_COLUMNS: u32 = FORM.columns(TILING.v_dim);

type QueryTile = Tile<ROWS, { TILING.qk_dim }>;
/// The CTAs of a pair hold half of a block's keys each.
type KeyTile = Tile<{ KEYS / CTAS }, { TILING.qk_dim }>;
/// The CTAs of a pair hold half of the channels each.
type ValueTile = Tile<KEYS, { SHARED.value_stage_dim }>;
type WeightTile = Tile<ROWS, KEYS>;

/// Registers for a thread that issues, corrects, weighs and copies. Four warpgroups have 512 between them, and five 480.
const REGISTERS: [u32; 4] = match (THREADS_COPY, FORM.folded) {
    (false, _) => [56, 88, 184, 0],
    (true, false) => [56, 88, 192, 72],
    (true, true) => [56, 96, 88, 120],
};

/// The whole kernel.
fn run(task: Task) {
    let (links, warp) = (Links::new(task), warp::index());
    if cta::thread() == 0 {
        links.init();
    }
    if CTAS > 1 {
        // A pair allocates together, so each must know that the other has started.
        cluster::sync();
    }
    if warp == 2 {
        tcgen05::allocate::<CTAS>(links.allocation);
    }
    meet();
    grid::let_next_kernel_start();
    if CTAS > 1 && warp != 0 {
        // Elsewhere warp 0 waits for everyone, but a pair's barriers pass on only what happened in shared memory.
        grid::wait_for_earlier_kernels();
    }
    let memory = || Cell(warp::uniform(shared::load(links.allocation)));

    if warp < 4 {
        trade_registers::<{ REGISTERS[0] }>();
        let memory = memory();
        match warp {
            0 => {
                let (works, queries) = (links.works.producer(), links.queries.producer());
                schedule_and_load_queries(
                    task.maps,
                    task.call,
                    KEYS,
                    PANELS,
                    (works, queries),
                    links.pace,
                    Walker::ON_TIME,
                );
            }
            1 if THREADS_COPY => {}
            1 => task.load(links, 0),
            2 => warp::alone(|| issue::scores(task, links, memory)),
            _ => warp::alone(|| issue::outputs(task, links, memory)),
        }
    } else if warp < 8 {
        trade_registers::<{ REGISTERS[1] }>();
        correction::run(task, links, memory().down(warp % 4 * 32));
    } else if warp < 12 || !THREADS_COPY {
        trade_registers::<{ REGISTERS[2] }>();
        softmax::run(task, links, memory().down(warp % 4 * 32), if PANELS == 1 { 0 } else { warp / 4 - 2 });
    } else {
        trade_registers::<{ REGISTERS[3] }>();
        task.load(links, warp - 12);
    }

    meet();
    if warp == 2 {
        tcgen05::free::<CTAS>(memory());
    }
}

/// Brings this warpgroup from its even share of the SM's registers to `COUNT` a thread.
fn trade_registers<const COUNT: u32>() {
    const EVEN: u32 = 65_536 / crate::VARIANT.family.footprint().threads / 8 * 8;
    if COUNT < EVEN {
        cta::release_registers::<COUNT>();
    } else if COUNT > EVEN {
        cta::claim_registers::<COUNT>();
    }
}

/// Waits for every thread that shares the products, and orders their use of tensor memory.
fn meet() {
    warp::sync();
    tcgen05::fence_before_signal();
    if CTAS == 1 {
        cta::sync()
    } else {
        cluster::sync()
    }
    tcgen05::fence_after_wait();
}

/// The lane of tensor memory that this thread reaches.
fn lane() -> u32 {
    cta::thread() % 128
}

/// The next tile, for a warp that keeps all it needs of it in registers.
fn next_work(works: &mut Consumer<SharedWork>) -> Option<Work> {
    let held = works.wait();
    let work = held.buffer.read();
    warp::sync();
    held.release();
    (!warp::any(work.is_end())).then_some(work)
}

/// The blocks that a panel visits: none if it has no rows, and else at least one.
fn visits(args: &Args, work: &Work, panel: u32) -> Span {
    // The CTAs of a pair must agree, though their tiles differ.
    if PANELS == 1 || CTAS > 1 {
        return work.blocks;
    }
    let tokens = args.schedule.tokens_of_panel(panel);
    let seen = work.view.blocks(Span::new(tokens.start, tokens.end.min(work.tokens)), KEYS);
    let start = seen.start.max(work.blocks.start).min(work.blocks.end - 1);
    let visits = Span::new(start, seen.end.min(work.blocks.end).max(start + 1));
    if tokens.start < work.tokens { visits } else { Span::default() }
}

/// The multiples of `step` below `end`, as a loop that is not unrolled.
fn stepped(end: u32, step: u32) -> impl Iterator<Item = u32> {
    (0..if end == step { 1 } else { warp::uniform(end / step) }).map(move |index| index * step)
}
