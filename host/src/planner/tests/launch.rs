//! The three kernels of a pass, without their arithmetic.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::ControlFlow;

use fmha_params::Span;
use fmha_params::attention::{PlainDecode, SparseArgs};
use fmha_params::ops::combine::CombineGrid;
use fmha_params::ops::plan::{clear, plan};
use fmha_params::pipeline::{Call, Header, Order, Schedule, SplitTile, StreamK, TileScheduler, Work};
use fmha_params::table::Family;

use super::case::Case;
use super::device::Device;
use crate::attention::Attention;
use crate::lowering::Lowering;
use crate::planner::kernel::Kernel;
use crate::planner::tiles::Tiles;
use crate::planner::{self, Pass, cost};
use crate::{DType, Layout, Operand, RawTensors};

/// A pass with its arguments.
pub struct Launch {
    pub pass: Pass,
    pub call: SparseArgs,
    pub grid: CombineGrid,
    pub is_sparse: bool,
    /// Keys in a block.
    pub keys: u32,
    /// What a tile costs beside its blocks, in blocks, by the planner's own measure.
    pub tile_cost: f64,
}

/// Plans `case`, and puts its lengths on a device.
pub fn launches(case: &Case) -> (Vec<Launch>, Device) {
    let Case { problem, target, .. } = case;
    let passes = planner::plan(problem, *target).unwrap();
    let attention = Attention::new(problem, *target, passes.clone());
    let (mut layouts, mut tensors, mut device) = (problem.layouts().unwrap(), RawTensors::new(), Device::new());
    layouts.push(Layout::packed(Operand::Workspace, DType::U8, &[attention.workspace_bytes()]));
    for operand in layouts.iter().map(Layout::operand) {
        tensors.address(operand, Device::address(operand));
        device.fill(operand, case.lengths(operand).into_iter().flatten().map(Some));
    }
    let tensors = tensors.check(&layouts).unwrap();
    let launch = |(index, pass): (usize, Pass)| {
        let (call, kernel) = (attention.call(index, problem, &tensors), Kernel::of(pass.family, problem).unwrap());
        let tiles = Tiles::new(problem, kernel, *target, Span::ALL, 1);
        let tile_cost = match pass.schedule.order {
            Order::StreamK => f64::from(pass.schedule.stream_k.tile_cost) / f64::from(StreamK::BLOCK),
            _ if pass.schedule.is_planned => pass.plan.tile_cost.into(),
            _ => kernel.tile_clocks / cost::block(&tiles, pass.ctas, 1),
        };
        let grid = attention.combine_grid(&call.args);
        Launch { pass, call, grid, is_sparse: tiles.is_sparse(), keys: kernel.keys, tile_cost }
    };
    (passes.into_iter().enumerate().map(launch).collect(), device)
}

impl Launch {
    pub fn schedule(&self) -> &Schedule {
        &self.call.args.schedule
    }

    /// The CTAs that have one scheduler between them, and share each tile's keys.
    pub fn sharing(&self) -> u32 {
        if matches!(self.pass.family, Family::Sm90SparseDecode(_)) { self.pass.cluster } else { 1 }
    }

    /// The words of the workspace that a later launch needs, if the schedule is planned: the header and the runs.
    pub fn kept(&self, device: &Device) -> Vec<Option<u32>> {
        let workspace = &self.schedule().workspace;
        let [start, end] = [workspace.address, workspace.record_at(0)]
            .map(|at| (at - Device::address(Operand::Workspace)) as usize / 4);
        device.words(Operand::Workspace)[start..end].iter().map(Cell::get).collect()
    }

    /// Forgets the workspace, and runs the plan kernel in `N` threads.
    pub fn prepare<const N: u32>(&self, device: &mut Device) {
        let Schedule { workspace, order, is_planned, .. } = *self.schedule();
        let bytes = (workspace.row_at(0) - workspace.address).min(self.pass.workspace_bytes);
        // Lanes read past the last run, and must ignore what they find there.
        let runs = workspace.run_at(0)..workspace.record_at(0);
        let stale = |at: u64| runs.contains(&at).then_some(1 << (at / 32 % 3 * 8));
        let words = (Device::address(Operand::Workspace)..workspace.address + bytes).step_by(4);
        device.fill(Operand::Workspace, words.map(stale));
        if is_planned {
            device.together::<N, _>(|team| match self.is_sparse {
                true => plan(&self.call, &self.pass.plan, team),
                false => plan(&self.call.args, &self.pass.plan, team),
            });
        } else if order == Order::Dynamic {
            device.together::<N, _>(|team| clear(&workspace, team));
        }
    }

    /// Hands each CTA's work to `visit`, from warps of `N` lanes, and gives the time in blocks at which each CTA ends.
    ///
    /// The CTA that is free first asks next, so the dynamic order becomes list scheduling.
    pub fn attend<const N: u32>(
        &self,
        device: &Device,
        mut visit: impl FnMut(u32, Work) -> ControlFlow<()>,
    ) -> Vec<f64> {
        let ctas = self.pass.ctas / self.sharing();
        let may_split = !matches!(self.pass.family, Family::Sm90SparseDecode(_));
        let plain = self.call.as_plain_decode(may_split).filter(|_| self.is_sparse);
        let (mut schedulers, mut ends) = (vec![None; ctas as usize], vec![0.0f64; ctas as usize]);
        let mut free: BinaryHeap<_> = (0..ctas).map(|cta| Reverse((0, cta))).collect();
        while let Some(Reverse((_, cta))) = free.pop() {
            let (scheduler, end) = (&mut schedulers[cta as usize], &mut ends[cta as usize]);
            let (later, work) = match (&plain, *scheduler) {
                (Some(plain), None) => self.step::<N>(plain, device, [cta, ctas], None),
                _ if self.is_sparse => self.step::<N>(&self.call, device, [cta, ctas], *scheduler),
                _ => {
                    let step = self.step::<N>(&self.call.args, device, [cta, ctas], *scheduler);
                    if let Some(plain) = PlainDecode::of(&self.call.args) {
                        let short = self.step::<N>(&plain, device, [cta, ctas], *scheduler).1;
                        assert!(short == step.1 || short.is_end() && step.1.is_end(), "{short:?} is not {:?}", step.1);
                    }
                    step
                }
            };
            *scheduler = Some(later);
            if work.is_end() {
                continue;
            }
            if visit(cta, work).is_break() {
                break;
            }
            let blocks = f64::from(work.blocks.len().div_ceil(self.sharing()));
            let least = if work.is_final() { self.schedule().stream_k.least_cost } else { 0 };
            let start = if work.sum == Work::NO_SUM { self.tile_cost } else { 0.0 };
            *end += (start + blocks).max(f64::from(least) / f64::from(StreamK::BLOCK));
            // Positive numbers are ordered as their bits are.
            free.push(Reverse((end.to_bits(), cta)));
        }
        ends
    }

    fn step<const N: u32>(
        &self,
        call: &impl Call,
        device: &Device,
        [cta, ctas]: [u32; 2],
        scheduler: Option<TileScheduler>,
    ) -> (TileScheduler, Work) {
        let lanes = device.together::<N, _>(|warp| {
            let mut scheduler = scheduler.unwrap_or_else(|| TileScheduler::new(call, self.keys, cta, ctas, warp));
            let work = scheduler.next(call, warp);
            (scheduler, work)
        });
        let show = |lane: &(TileScheduler, Work)| format!("{lane:?}");
        assert!(lanes[1..].iter().all(|lane| show(lane) == show(&lanes[0])), "the lanes differ: {lanes:?}");
        lanes[0]
    }

    /// Hands `visit` each record of a split tile, with each warp of the combine kernel that takes it.
    pub fn combine(&self, device: &Device, mut visit: impl FnMut(&SplitTile, u32)) {
        let Schedule { workspace, is_planned, .. } = self.schedule();
        // SAFETY: a header is integers.
        let planned = is_planned.then(|| unsafe { device.read::<Header>(workspace.address) }.records);
        let records = planned.unwrap_or(u32::MAX).min(workspace.records);
        for warp in 0..self.grid.ctas * CombineGrid::THREADS / 32 {
            let [first, step] = self.grid.records(warp);
            for index in (first..records).step_by(step as usize) {
                // SAFETY: so is a record.
                let tile: SplitTile = unsafe { device.read(workspace.record_at(index)) };
                if tile.count > 1 {
                    visit(&tile, warp);
                }
            }
        }
    }

    /// Fails unless so many `rows` from the `first` on lie in the workspace.
    pub fn assert_has_rows(&self, first: u32, rows: u32) {
        let workspace = &self.schedule().workspace;
        let end = workspace.row_at(first.checked_add(rows).unwrap()) - workspace.address;
        assert!(end <= self.pass.workspace_bytes, "{rows} rows from {first} on leave {workspace:?}");
    }
}
