//! The source of gathered keys. Every warp of a half copies 16 rows of each block, and Q comes by TMA.

mod rows;

use fmha_params::Span;
use fmha_params::args::{Args, Maps};
use fmha_params::gathered::{Block, Format, Gathered};
use fmha_params::schedule::Work;
use fmha_params::variant::Element;

use super::half::Output;
use super::scorer::Scores;
use super::stage::{Arrivals, Side, Stage};
use super::works::{self, Items};
use super::{KEYS, STAGES, load_query, rows as query_rows};
use crate::fragment::Quad;
use crate::ptx::tma::Map;
use crate::ptx::{copy, cta, warp};
use crate::schedule::SharedWork;
use crate::source::gather::Lookup;
use crate::{rope, scores};
use rows::Rows;

pub const QK_DIM: u32 = crate::VARIANT.family.gathering().unwrap().qk_dim;

/// Threads write the keys, and the tensor cores read them through another proxy.
pub const LOADS_NEED_FENCE: bool = true;

/// The FP8 formats go with bf16 alone.
const READS_FP8: bool = matches!(crate::VARIANT.element, Element::Bf16);

crate::entry!(|maps: &Maps, gathered: Gathered| super::run(Call { maps, gathered: &gathered }));

/// The kernel's parameters.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub maps: &'a Maps,
    gathered: &'a Gathered,
}

impl<'a> Call<'a> {
    pub fn args(self) -> &'a Args {
        &self.gathered.args
    }

    /// What the schedule is made from.
    pub fn scheduled(self) -> &'a Gathered {
        self.gathered
    }

    pub fn ctas(self) -> u32 {
        1
    }

    pub fn has_own_values(self) -> bool {
        false
    }

    /// Each thread arrives for its copies, and each warp for its note; for Q, TMA's arrivals stand in for some notes.
    pub fn arrivals(self, _side: Side) -> Arrivals {
        Arrivals { full: 128 + 4, empty: 4 }
    }
}

/// What a warp is about to load.
pub struct Load {
    kind: Kind,
    work: SharedWork,
    rows: Rows,
}

/// A number, not an enum, so that it can be made uniform. The compiler then makes no copy of the loop for each kind.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Kind(u32);

impl Kind {
    const NOTHING: Self = Self(0);
    const QUERY: Self = Self(1);
    const PLAIN: Self = Self(2);
    const FP8: Self = Self(3);
}

/// Loads one half of each item.
pub struct Loader<'a> {
    call: Call<'a>,
    side: Side,
    items: Items,
    /// The next item, if that is a block, and this lane's row of it.
    block: Block,
    lookup: Lookup,
    /// Whether the item before is FP8 that has yet to be widened.
    owes_widening: bool,
}

impl<'a> Loader<'a> {
    pub fn new(call: Call<'a>, side: Side) -> Self {
        Map::new(&call.maps.q).warm();
        let block = Block { is_extra: false, entries: Span::default() };
        Self { call, side, items: Items::default(), block, lookup: Lookup::NONE, owes_widening: false }
    }

    /// Finds the rows of the next item, and starts looking up those of the one after it.
    pub fn prepare(&mut self) -> Load {
        let (call, row) = (self.call.gathered, cta::thread() / 32 % 4 * 16 + warp::lane() % 16);
        let pool = call.pool(self.block.is_extra);
        let rows = Rows::new(self.lookup.place(call, &pool, self.block.entries, row));
        let mut kind = if READS_FP8 && pool.format != Format::Plain { Kind::FP8 } else { Kind::PLAIN };
        let mut work = works::of(0);
        match self.items.next(self.call) {
            Some(item) => {
                (kind, work) = (if item.index == 0 { Kind::QUERY } else { kind }, item.work);
                if !item.is_last {
                    self.look_up(&work.read(), item.first_block + item.index, row);
                }
            }
            None => kind = Kind::NOTHING,
        }
        Load { kind: Kind(warp::uniform(kind.0)), work, rows }
    }

    fn look_up(&mut self, work: &Work, block: u32, row: u32) {
        let (call, Block { is_extra, entries }) = (self.call.gathered, Gathered::block(work, block, KEYS));
        let entries = Span { start: warp::uniform(entries.start), end: entries.end };
        self.block = Block { is_extra: warp::uniform(is_extra.into()) != 0, entries };
        self.lookup = Lookup::fetch(call, &call.pool(self.block.is_extra), work, entries, row);
    }

    /// A half's own slabs are free once its product is done. Only the ninth has another reader.
    pub fn release(&self, stage: Stage) {
        stage.release_tail(self.side);
        if self.side.has_tail() {
            stage.wait_until_empty(self.side);
        }
    }

    /// FP8 rows are widened one item later, so that two items' copies are in flight together.
    pub fn fill(&mut self, load: Load, stage: Stage) {
        let (side, full) = (self.side, stage.full(self.side));
        if load.kind == Kind::QUERY {
            let arrived = warp::index() % 4 < 1 + u32::from(side.has_tail());
            if warp::index().is_multiple_of(4) {
                load_query(self.call, &load.work.read(), stage, side);
            }
            warp::sync();
            full.arrive_if(!arrived & (warp::lane() == 0));
        } else if load.kind != Kind::NOTHING {
            let rows = load.rows;
            if READS_FP8 && load.kind == Kind::FP8 {
                rows.copy_fp8(stage, side)
            } else {
                rows.copy_plain(stage, side)
            }
            stage.write_present(rows.present(), side == Side::LEFT);
            full.arrive_if(warp::lane() == 0);
        }
        if matches!(load.kind, Kind::QUERY | Kind::PLAIN) {
            copy::arrive_when_done(full);
        }
        if READS_FP8 {
            self.widen(warp::uniform(load.kind.0) == Kind::FP8.0, stage);
        }
    }

    /// With two stages the next block is needed too soon to wait for another item.
    fn widen(&mut self, is_fp8: bool, latest: Stage) {
        const LAG: u32 = STAGES - 2;
        copy::commit();
        let is_due = if LAG == 0 { is_fp8 } else { core::mem::replace(&mut self.owes_widening, is_fp8) };
        if is_due {
            let stage = if LAG == 0 { latest } else { latest.before() };
            copy::wait::<LAG>();
            rows::widen(stage, self.side);
            stage.full(self.side).arrive_if(true);
        }
    }
}

/// Gathered keys have no mask but what each block brings.
pub struct Masks;

impl Masks {
    pub fn new(_call: Call, _work: SharedWork) -> Self {
        Self
    }

    /// Hides the scores of rows that do not exist and, where a tile has several tokens, of those that a token does not see.
    pub fn apply(&self, call: Call, scores: &mut Scores, work: SharedWork, block: u32, keys: Stage) {
        let present = keys.present();
        if warp::any(present[0] & present[1] & present[2] & present[3] != u32::MAX) {
            let present = present.map(|bits| bits >> (warp::lane() % 4 * 2));
            for i in 0..scores.len() {
                let bit = 1 << (i / 4 % 2 * 8 + i % 2);
                scores[i] = if present[i / 8] & bit != 0 { scores[i] } else { f32::NEG_INFINITY };
            }
        }
        if call.args().schedule.tile_tokens > 1 {
            let work = work.read();
            let block = Gathered::block(&work, block, KEYS);
            let visible = query_rows(call).map(|row| call.gathered.visible(&work, block.is_extra, row.token));
            scores::mask::<Quad, _, _>(scores, block.entries.start, visible);
        }
    }
}

/// Rotates the last channels back, if the call asks for that.
pub fn conclude(call: Call, output: &mut Output, work: SharedWork, side: Side) {
    if side == Side::RIGHT && call.gathered.rope.positions.exists() {
        let tokens = query_rows(call).map(|row| row.token);
        rope::rotate_last_slab(output, call.gathered, &work.read(), tokens);
    }
}
