//! Attention as an [`Operation`]: the launches of the planner's passes, and at each run their arguments.

mod arguments;
mod copies;
mod maps;
mod sparse_arguments;

use fmha_params::arch::Element;
use fmha_params::attention::{Args, SparseArgs};
use fmha_params::math::softmax::Units;
use fmha_params::ops::combine::CombineGrid;
use fmha_params::ops::repack;
use fmha_params::ops::repair::RepairArgs;
use fmha_params::pipeline::{Order, Workspace};
use fmha_params::table::{Family, Variant};

use self::copies::{Copies, Inputs};
use crate::driver::{Kernel, Launch, Queue, parameter};
use crate::lowering::{Lowering, Operation, Target, operation_methods};
use crate::planner::{self, Pass};
use crate::problem::{self, Keys, Problem};
use crate::tensors::Operands;
use crate::{Arch, Layout, Operand, Result};

impl Problem {
    operation_methods!();
}

impl Operation for Problem {
    fn checked_layouts(&self) -> Result<Vec<Layout>> {
        problem::validate(self)?;
        Ok(problem::layouts(self))
    }

    fn forced_arch(&self) -> Option<Arch> {
        self.arch
    }

    fn is_empty(&self) -> bool {
        self.queries.tokens() == 0 || self.queries.batch() == 0 && !self.clear_padding
    }

    fn lower(&self, target: Target) -> Result<Box<dyn Lowering>> {
        let target = target.confined(self.max_sms);
        let (repacking, passes) = planner::plan_with_copies(self, target)?;
        let copies = Copies::new(self, repacking);
        let attention = Attention::new(copies.problem_of(Inputs::Given), target, passes);
        let reads_inputs = self.queries.batch() != 0;
        Ok(if reads_inputs && copies.launches() != 0 {
            Box::new(Repacked { copies, attention })
        } else {
            Box::new(attention)
        })
    }
}

/// Attention on copies of some of its inputs, which follow its own part of the workspace.
struct Repacked {
    copies: Copies,
    attention: Attention,
}

impl Repacked {
    fn variant(&self) -> Variant {
        self.attention.target.variant(Family::Repack, self.attention.problem.dtype)
    }
}

impl Lowering for Repacked {
    fn kernel_names(&self) -> Vec<String> {
        [vec![self.variant().to_string(); self.copies.launches()], self.attention.kernel_names()].concat()
    }

    fn workspace_bytes(&self) -> usize {
        self.attention.workspace_bytes() + self.copies.bytes() as usize
    }

    unsafe fn launch(&self, queue: &Queue, kernels: &[Kernel], tensors: &Operands) -> Result<()> {
        let Self { copies, attention: attention @ Attention { target, passes, .. } } = self;
        let address = tensors[Operand::Workspace].address + attention.workspace_bytes() as u64;
        let replaced = Inputs::ALL.map(|inputs| copies.tensors_of(inputs, tensors, address));
        let view = |inputs| (copies.problem_of(inputs), &replaced[inputs as usize]);
        let left_over = view(Inputs::LeftOver).1[Operand::CuSeqlensQ].address;
        let [given, copied] = [(&copies.problem, tensors), view(copies.inputs_of(0))]
            .map(|(problem, tensors)| arguments::of(problem, &passes[0], tensors));
        for (kernel, mut args) in kernels.iter().zip(copies.arguments(&given, &copied, left_over)) {
            let ctas = args.turns(args.room).div_ceil(repack::FOOTPRINT.threads / 32).min(target.slots(Family::Repack));
            // SAFETY: this is its parameter, and it reads the caller's tensors and writes the workspace.
            unsafe { queue.launch(kernel, &target.launch(self.variant(), ctas), &[parameter(&mut args)]) }?;
        }
        let (kernels, of_pass) = (&kernels[copies.launches()..], |index| view(copies.inputs_of(index)));
        // SAFETY: the caller's promise, and the copies lie in the workspace.
        unsafe { attention.launch_on(queue, kernels, view(Inputs::Given).1, of_pass) }
    }
}

/// Its passes lie end to end in the workspace, so that the schedule of each outlasts the call.
pub(crate) struct Attention {
    problem: Problem,
    target: Target,
    passes: Vec<Pass>,
}

impl Attention {
    pub fn new(problem: &Problem, target: Target, mut passes: Vec<Pass>) -> Self {
        if problem.queries.batch() == 0 {
            // All that is left to do is to clear the padding.
            passes.truncate(1);
            (passes[0].ctas, passes[0].workspace_bytes) = (0, 0);
            let schedule = &mut passes[0].schedule;
            (schedule.order, schedule.is_planned, schedule.workspace) = (Order::Static, false, Workspace::default());
        }
        Self { problem: *problem, target, passes }
    }

    /// The plan kernel, the attention kernel and the combine kernel of pass number `index`, where it has them.
    fn variants(&self, index: usize) -> [Option<Variant>; 3] {
        let (pass, variant) = (&self.passes[index], |family| self.target.variant(family, self.problem.dtype));
        let plans = pass.schedule.needs_plan_kernel() && !self.problem.reuse_schedule;
        [
            plans.then(|| Variant { element: Element::Bf16, ..variant(Family::Plan) }),
            (pass.ctas > 0).then(|| variant(pass.family)),
            (pass.schedule.may_split() || self.clears_padding(index)).then(|| variant(Family::Combine)),
        ]
    }

    /// The kernel that follows all passes, if keys may be hidden between others that a tile sees.
    fn repair(&self) -> Option<(Variant, RepairArgs)> {
        let Problem { queries, heads, dtype, bias, key_ranges, .. } = self.problem;
        let block = |pass: &Pass| pass.family.tiling().map_or(0, |tiling| tiling.keys);
        let reach = self.passes.iter().map(|pass| pass.schedule.tile_tokens + block(pass)).max()?;
        // One query has one range.
        let may_have_gaps = bias.is_some() || key_ranges && queries.extents()[1] > 1;
        (may_have_gaps && queries.batch() > 0).then(|| {
            let [tokens, heads] = [queries.tokens(), heads].map(problem::saturate);
            let args = RepairArgs::new(tokens, heads, reach, self.target.slots(Family::Repair));
            (self.target.variant(Family::Repair, dtype), args)
        })
    }

    /// The arguments of pass number `index`, which sees the call as this `problem`.
    pub fn call(&self, index: usize, problem: &Problem, tensors: &Operands) -> SparseArgs {
        let mut args = arguments::of(problem, &self.passes[index], tensors);
        args.schedule.workspace.address += self.workspace_before(index);
        args.outputs.clears_padding = self.clears_padding(index);
        sparse_arguments::with_pools(problem, args, tensors)
    }

    pub fn combine_grid(&self, args: &Args) -> CombineGrid {
        // Clearing needs some CTAs even where nothing is split.
        let ctas = [self.target.sm_count.div_ceil(4), self.target.slots(Family::Combine)];
        CombineGrid::new(&args.schedule, args.v.dim, ctas, self.problem.batch_invariant)
    }

    /// The bytes that the passes before number `index` take. Each takes whole rows, so the next stays aligned.
    fn workspace_before(&self, index: usize) -> u64 {
        self.passes[..index].iter().map(|pass| pass.workspace_bytes).sum()
    }

    fn clears_padding(&self, index: usize) -> bool {
        self.problem.clear_padding && index + 1 == self.passes.len()
    }

    /// # Safety
    ///
    /// `kernel` is that of `pass`, and `call` describes the caller's tensors.
    unsafe fn attend(
        &self,
        queue: &Queue,
        kernel: &Kernel,
        pass: &Pass,
        problem: &Problem,
        call: &mut SparseArgs,
    ) -> Result<()> {
        let mut maps = match pass.family {
            Family::Sm80Dense(_) => None,
            Family::Sm90Decode(_) => Some(maps::encode_for_decode(queue, problem, &call.args)?),
            family if family.sparse_tiling().is_some_and(|tiling| !tiling.takes_maps) => None,
            _ => Some(maps::encode(queue, problem, &call.args)?),
        };
        let variant = self.target.variant(pass.family, self.problem.dtype);
        let [ctas, cluster] = [pass.ctas, pass.cluster].map(|count| count * pass.family.ctas_per_tile());
        let launch = Launch { cluster, ..self.target.launch(variant, ctas) };
        let is_sparse = matches!(self.problem.keys, Keys::Gathered { .. });
        let args = if is_sparse { parameter(call) } else { parameter(&mut call.args) };
        // SAFETY: these are the kernel's parameters.
        unsafe {
            match &mut maps {
                Some(maps) => queue.launch(kernel, &launch, &[parameter(maps), args]),
                None => queue.launch(kernel, &launch, &[args]),
            }
        }
    }

    /// Launches every kernel. Each pass reads the problem and the tensors that `of_pass` gives.
    ///
    /// # Safety
    ///
    /// As for [`Lowering::launch`], and those tensors suit their problem too.
    unsafe fn launch_on<'a>(
        &self,
        queue: &Queue,
        kernels: &[Kernel],
        tensors: &Operands,
        of_pass: impl Fn(usize) -> (&'a Problem, &'a Operands),
    ) -> Result<()> {
        let (target, mut kernels) = (self.target, kernels.iter());
        for (index, pass) in self.passes.iter().enumerate() {
            let (problem, own) = of_pass(index);
            let mut call = self.call(index, problem, own);
            let [plan, attention, combine] = self.variants(index).map(|variant| Some((variant?, kernels.next()?)));
            if let Some((variant, kernel)) = plan {
                // SAFETY: these are its parameters, and it reads the lengths and writes the workspace.
                unsafe {
                    queue.launch(
                        kernel,
                        &target.launch(variant, 1),
                        &[parameter(&mut call), parameter(&mut { pass.plan })],
                    )
                }?;
            }
            if let Some((_, kernel)) = attention {
                // SAFETY: the caller's promise.
                unsafe { self.attend(queue, kernel, pass, problem, &mut call) }?;
            }
            if let Some((variant, kernel)) = combine {
                // It clears the padding of the whole batch, whichever sequences the pass took.
                call.args.batch.cu_seqlens_q = tensors[Operand::CuSeqlensQ].address;
                let mut grid = self.combine_grid(&call.args);
                // SAFETY: these are its parameters, and it touches only the outputs and the workspace.
                unsafe {
                    queue.launch(
                        kernel,
                        &target.launch(variant, grid.ctas),
                        &[parameter(&mut call.args), parameter(&mut grid)],
                    )
                }?;
            }
        }
        if let Some(((variant, mut repair), kernel)) = self.repair().zip(kernels.next()) {
            let (launch, mut args) = (target.launch(variant, repair.ctas()), self.call(0, &self.problem, tensors).args);
            // It applies the heads' scales in a pass, even where the attention kernel folds them.
            args.units = Units::new(&args.score_mod, variant.element, false);
            // SAFETY: these are its parameters, and it reads the inputs and writes the outputs.
            unsafe { queue.launch(kernel, &launch, &[parameter(&mut args), parameter(&mut repair)]) }?;
        }
        Ok(())
    }
}

impl Lowering for Attention {
    fn kernel_names(&self) -> Vec<String> {
        (0..self.passes.len())
            .flat_map(|index| self.variants(index))
            .flatten()
            .chain(self.repair().map(|(variant, _)| variant))
            .map(|variant| variant.to_string())
            .collect()
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_before(self.passes.len()) as usize
    }

    unsafe fn launch(&self, queue: &Queue, kernels: &[Kernel], tensors: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_on(queue, kernels, tensors, |_| (&self.problem, tensors)) }
    }
}
