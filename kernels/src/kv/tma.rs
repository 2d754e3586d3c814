//! The loading roles of the kernels that use TMA. Each is one warp.

use fmha_params::attention::{Args, AttentionCall};
use fmha_params::kv::tma::{KeyMaps, Maps, TensorMap, piece_rows};
use fmha_params::pipeline::Work;
use fmha_params::pipeline::layout::{ROW_BYTES, SLAB_COLUMNS};

use super::dense::KeyPlace;
use super::{prefetch, rope};
use crate::pipeline::ring::{Consumer, Producer};
use crate::pipeline::scheduler::ThisWarp;
use crate::pipeline::throttle::Throttle;
use crate::pipeline::tile::{Shared, Tile};
use crate::pipeline::work::SharedWork;
use crate::ptx::barrier::Barrier;
use crate::ptx::tma::{Map, Reuse};
use crate::ptx::{cluster, pdl, warp};

/// The coordinates of one slab of a sub-tile, in Q and in the output.
pub fn subtile_box(args: &Args, work: &Work, subtile: u32, slab: u32) -> [u32; 4] {
    [slab * SLAB_COLUMNS, work.head, work.token + subtile * args.schedule.subtile_tokens, work.q_outer]
}

/// The map that has that slab of Q, and its coordinates there.
pub fn query_box(maps: &Maps, args: &Args, work: &Work, subtile: u32, slab: u32) -> (Map, [u32; 4]) {
    let (map, slab) =
        if rope::is_apart(args.rope.q) & (slab == rope::SLAB) { (&maps.q_rope, 0) } else { (&maps.q, slab) };
    (Map::new(map), subtile_box(args, work, subtile, slab))
}

/// How many CTAs share the loads of K and V, by TMA multicast.
pub fn sharing_ctas(args: &Args) -> u32 {
    if crate::VARIANT.family.shares_loads() && args.schedule.shares_loads { 2 } else { 1 }
}

/// Runs the tile scheduler in blocks of `keys`, tells the other roles of each tile, and loads its `subtiles` of Q.
/// An early warp goes as far as the first tile, and only [`prefetch`]es for it. The other may find that tile before
/// the rings are set up.
pub fn schedule_and_load_queries<const ROWS: u32, const DIM: u32>(
    maps: &Maps,
    call: &impl AttentionCall,
    keys: u32,
    subtiles: u32,
    (mut works, mut queries): (Producer<SharedWork>, Producer<Tile<ROWS, DIM>>),
    mut throttle: Option<Throttle>,
    (scheduler_warp, wait_for_rings): (ThisWarp, impl Fn()),
) {
    let args = call.args();
    Map::new(&maps.q).warm();
    if scheduler_warp.is_early && args.schedule.is_planned {
        return;
    }
    let (mut scheduler, mut is_first) = (scheduler_warp.start_soon(call, keys), true);
    loop {
        let work = scheduler_warp.next_soon(&mut scheduler, call);
        if scheduler_warp.is_early {
            prefetch_queries(maps, args, &work, subtiles, Tile::<ROWS, DIM>::SLABS);
            return prefetch::prefetch_keys(maps, args, &work);
        }
        if core::mem::take(&mut is_first) {
            wait_for_rings();
        }
        // Every other role waits for this one, so one wait covers them all.
        pdl::wait();
        works.publish(work);
        if work.is_end() {
            return;
        }
        load_queries(maps, args, &work, subtiles, &mut queries);
        if let Some(throttle) = &mut throttle {
            throttle.wait();
        }
    }
}

/// Loads the `subtiles` of Q for `work`.
pub fn load_queries<const ROWS: u32, const DIM: u32>(
    maps: &Maps,
    args: &Args,
    work: &Work,
    subtiles: u32,
    queries: &mut Producer<Tile<ROWS, DIM>>,
) {
    // Q's buffers come free only just before they are needed again, so its way from DRAM starts now.
    prefetch_queries(maps, args, work, subtiles, Tile::<ROWS, DIM>::SLABS);
    for subtile in 0..subtiles {
        load_subtile(maps, args, work, subtile, queries.acquire());
    }
}

/// Starts the copies of one `subtile` of Q, which complete `full`.
pub fn load_subtile<const ROWS: u32, const DIM: u32>(
    maps: &Maps,
    args: &Args,
    work: &Work,
    subtile: u32,
    (tile, full): (Tile<ROWS, DIM>, Barrier),
) {
    let (slab, slabs) = (warp::lane(), Tile::<ROWS, DIM>::SLABS);
    full.expect_if(slab == 0, args.schedule.subtile_tokens * args.schedule.tile_heads * slabs * ROW_BYTES);
    if slab < slabs {
        let (map, place) = query_box(maps, args, work, subtile, slab);
        map.load(place, tile.slab_row(slab, 0), full, Reuse::Never);
    }
}

/// Brings so many `slabs` of those `subtiles` into L2.
pub fn prefetch_queries(maps: &Maps, args: &Args, work: &Work, subtiles: u32, slabs: u32) {
    if warp::lane() < subtiles * slabs {
        let (map, place) = query_box(maps, args, work, warp::lane() / slabs, warp::lane() % slabs);
        map.prefetch(place);
    }
}

/// Loads blocks of K or of V.
#[derive(Clone, Copy)]
pub struct BlockLoader<'a> {
    args: &'a Args,
    maps: &'a KeyMaps,
    /// Those of K's rotary channels, if they lie apart.
    rope: &'a KeyMaps,
    /// A probability of zero does not hide a NaN in V, so rows of V that nobody sees must arrive as zeros.
    zeroes_unseen: bool,
    first_slab: u32,
    /// The slabs of shared memory from one that is loaded to the next.
    slab_step: u32,
    throttle: Option<Throttle>,
}

impl<'a> BlockLoader<'a> {
    /// The loader of K, which may be V too.
    pub fn keys(maps: &'a Maps, args: &'a Args, are_values: bool) -> Self {
        Self {
            args,
            maps: &maps.k,
            rope: &maps.v,
            zeroes_unseen: are_values,
            first_slab: 0,
            slab_step: 1,
            throttle: None,
        }
    }

    /// The loader of V.
    pub fn values(maps: &'a Maps, args: &'a Args) -> Self {
        Self { args, maps: &maps.v, rope: &maps.v, zeroes_unseen: true, first_slab: 0, slab_step: 1, throttle: None }
    }

    /// The same, for a reader that clears the unseen rows itself. That spares a tile's last block many small copies.
    pub fn keeping_unseen(self) -> Self {
        Self { zeroes_unseen: false, ..self }
    }

    /// The same, for tiles that hold the channels from `first_slab` on.
    pub fn starting_at(self, first_slab: u32) -> Self {
        Self { first_slab, ..self }
    }

    /// Makes it set the `throttle` of the schedule.
    pub fn throttling(self, throttle: Option<Throttle>) -> Self {
        Self { throttle, ..self }
    }

    /// The whole role: fills `ring` with every block of every tile.
    pub fn run<const KEYS: u32, const DIM: u32>(
        self,
        works: Consumer<SharedWork>,
        mut ring: Producer<Tile<KEYS, DIM>>,
    ) {
        self.for_each_block::<KEYS>(works, |work, block, runs| self.copy_block(work, block, runs, || ring.acquire()));
        if sharing_ctas(self.args) > 1 {
            ring.drain();
        }
    }

    /// The same for K and for V, whose loader is `other`, in one warp.
    pub fn run_with<const KEYS: u32, const DIM: u32, const V_DIM: u32>(
        self,
        other: Self,
        works: Consumer<SharedWork>,
        (mut keys, mut values): (Producer<Tile<KEYS, DIM>>, Producer<Tile<KEYS, V_DIM>>),
    ) {
        Map::new(&other.maps.run).warm();
        self.for_each_block::<KEYS>(works, |work, block, runs| {
            self.copy_block(work, block, runs, || keys.acquire());
            warp::sync();
            other.copy_block(work, block, runs, || values.acquire());
        });
    }

    /// The whole role, for e4m3 rows of so many `COLUMNS` that other warps spread out to fill the stages of `ring`. Each
    /// slab goes to the first of the two that it will fill, and arrives on the same stage of `landed`.
    pub fn run_for_copiers<const COLUMNS: u32, const KEYS: u32, const DIM: u32>(
        self,
        works: Consumer<SharedWork>,
        mut ring: Producer<Tile<KEYS, DIM>>,
        mut landed: Consumer<Tile<KEYS, DIM>>,
    ) {
        let mut acquire = || (ring.acquire().0.slabs::<COLUMNS>(0), landed.take_unawaited().full());
        let loader = Self { slab_step: 2, ..self };
        loader.for_each_block::<KEYS>(works, |work, block, runs| loader.copy_block(work, block, runs, &mut acquire));
    }

    fn for_each_block<const KEYS: u32>(self, mut works: Consumer<SharedWork>, mut copy: impl FnMut(&Work, u32, Runs)) {
        Map::new(&self.maps.run).warm();
        loop {
            let work = works.take();
            if work.is_end() {
                break;
            }
            let mut runs = Runs::NONE;
            for mut block in work.blocks.start..work.blocks.end {
                if let Some(throttle) = self.throttle {
                    throttle.reach(&work, block);
                }
                if const { matches!(crate::VARIANT.family.tiling(), Some(tiling) if tiling.goes_backwards()) } {
                    (block, runs) = (work.blocks.start + work.blocks.end - 1 - block, Runs::NONE);
                }
                // This warp's latency bounds a CTA's rate, so it reads the page table for as many blocks as it can.
                if (block + 1) * KEYS > runs.end {
                    runs = self.find(&work, block * KEYS, u32::MAX);
                }
                copy(&work, block, runs);
                warp::sync();
            }
        }
    }

    /// Loads one block into the ring's next stage.
    pub fn load_into<const KEYS: u32, const DIM: u32>(
        self,
        ring: &mut Producer<Tile<KEYS, DIM>>,
        work: &Work,
        block: u32,
    ) {
        self.load_when(work, block, || ring.acquire());
    }

    /// Starts the copies of one block, which complete `full`.
    pub fn load<const KEYS: u32, const DIM: u32>(self, work: &Work, block: u32, tile: Tile<KEYS, DIM>, full: Barrier) {
        self.load_when(work, block, || (tile, full));
    }

    /// Finds the block before the stage is free, so that only the copies come after.
    pub fn load_when<const KEYS: u32, const DIM: u32>(
        self,
        work: &Work,
        block: u32,
        acquire: impl FnOnce() -> (Tile<KEYS, DIM>, Barrier),
    ) {
        self.copy_block(work, block, self.find_block::<KEYS>(work, block), acquire);
    }

    /// Looks up the pages of one block.
    pub fn find_block<const KEYS: u32>(self, work: &Work, block: u32) -> Runs {
        self.find(work, block * KEYS, KEYS)
    }

    /// Starts the copies of a block that has been `found`, whose bytes the caller has announced to `full`.
    pub fn copy<const KEYS: u32, const DIM: u32>(
        self,
        work: &Work,
        block: u32,
        found: Runs,
        tile: Tile<KEYS, DIM>,
        full: Barrier,
    ) {
        self.copy_when(work, block, found, || (tile, full));
    }

    /// The runs from key `first` on, for at most `count` keys.
    fn find(self, work: &Work, first: u32, count: u32) -> Runs {
        let run_rows = self.args.schedule.run_rows;
        let row = warp::lane() * run_rows;
        let place = if row < count { self.place(work, first + row, run_rows) } else { NOWHERE };
        Runs { end: first + 32 * run_rows, place }
    }

    fn copy_block<const KEYS: u32, const DIM: u32>(
        self,
        work: &Work,
        block: u32,
        found: Runs,
        acquire: impl FnOnce() -> (Tile<KEYS, DIM>, Barrier),
    ) {
        self.copy_when(work, block, found, || {
            let (tile, full) = acquire();
            full.expect_if(warp::lane() == 0, Tile::<KEYS, DIM>::BYTES);
            (tile, full)
        });
    }

    /// Usually a lane has at most one of the block's runs, and has it among those `found`.
    fn copy_when<const KEYS: u32, const DIM: u32>(
        self,
        work: &Work,
        block: u32,
        found: Runs,
        acquire: impl FnOnce() -> (Tile<KEYS, DIM>, Barrier),
    ) {
        let (first, run_rows) = (block * KEYS, self.args.schedule.run_rows);
        const { assert!(KEYS <= 32 * 8, "the host maps K's pieces only for runs of under 8 rows") };
        let in_pieces = 32 * run_rows < KEYS || self.has_rows_to_zero(work, first, KEYS);
        let row = (found.end - (32 - warp::lane()) * run_rows).wrapping_sub(first);
        let (tile, full) = acquire();
        if in_pieces {
            self.copy_pieces(work, first, tile, full);
        } else if row < KEYS {
            self.copy_rows(|maps| &maps.run, found.place, work.kv_head, tile, row, full);
        }
    }

    /// A piece that is partly seen goes row by row. Any other is copied whole, by the lane that has its first row.
    fn copy_pieces<const KEYS: u32, const DIM: u32>(
        self,
        work: &Work,
        first: u32,
        tile: Tile<KEYS, DIM>,
        full: Barrier,
    ) {
        let height = piece_rows(self.args.schedule.run_rows);
        let mut row = warp::lane();
        while row < KEYS {
            let start = row & !(height - 1);
            let is_partly_seen = (1..height).contains(&work.seen.overlap(first + start, height));
            if is_partly_seen || row == start {
                let height = |maps: &'a KeyMaps| if is_partly_seen { &maps.row } else { &maps.piece };
                self.copy_rows(height, self.place(work, first + row, 1), work.kv_head, tile, row, full);
            }
            row += 32;
        }
    }

    /// Where to fetch `count` rows from key `first` on: from out of range, if nobody sees any of them.
    fn place(self, work: &Work, first: u32, count: u32) -> KeyPlace {
        if work.seen.overlap(first, count) == 0 { NOWHERE } else { KeyPlace::of(self.args, work, first) }
    }

    /// Whether a block has unseen rows to zero. Those past the end of the tensor do not count: TMA zeroes them itself.
    fn has_rows_to_zero(self, work: &Work, first: u32, keys: u32) -> bool {
        let stored = if self.args.pages.table == 0 { self.args.batch.kv_tokens - work.key_offset } else { u32::MAX };
        self.zeroes_unseen && work.seen.overlap(first, keys) != keys.min(stored.saturating_sub(first))
    }

    /// Copies one box of each slab, of the `height` that is chosen. The CTAs of a pair take every other slab, for both.
    fn copy_rows<const KEYS: u32, const DIM: u32>(
        self,
        height: impl Fn(&'a KeyMaps) -> &'a TensorMap,
        place: KeyPlace,
        head: u32,
        tile: Tile<KEYS, DIM>,
        row: u32,
        full: Barrier,
    ) {
        let (schedule, slabs) = (&self.args.schedule, Tile::<KEYS, DIM>::SLABS);
        let source = |slab: u32| {
            let slab = self.first_slab + slab;
            let is_rope =
                rope::is_apart(self.args.rope.k) & (self.first_slab + slabs > rope::SLAB) & (slab == rope::SLAB);
            let (maps, slab) = if is_rope { (self.rope, 0) } else { (self.maps, slab) };
            (Map::new(height(maps)), [slab * SLAB_COLUMNS, place.token, head, place.outer])
        };
        let reuse = Reuse::of_keys(schedule.reads_keys_once);
        if cfg!(arch = "sm90") && slabs % 2 == 0 && sharing_ctas(self.args) > 1 {
            for slab in (0..slabs / 2).map(|half| 2 * half + cluster::rank()) {
                let (map, from) = source(slab);
                map.load_for_pair(from, tile.slab_row(slab, row), full, reuse);
            }
        } else {
            for slab in 0..slabs {
                let (map, from) = source(slab);
                map.load(from, tile.slab_row(self.slab_step * slab, row), full, reuse);
            }
        }
    }
}

/// 32 consecutive runs of keys, of which each lane knows one's place.
#[derive(Clone, Copy)]
pub struct Runs {
    /// One past their last key.
    end: u32,
    place: KeyPlace,
}

impl Runs {
    const NONE: Self = Self { end: 0, place: NOWHERE };
}

/// Out of range in every tensor.
const NOWHERE: KeyPlace = KeyPlace { outer: u32::MAX, token: 0 };
