//! One captured launch serves any lengths up to its plan's capacity.

use fmha::{Format, Keys, Mask};

use super::faults::D;
use crate::harness::{Case, Data, Loaded, Outcome, Suite, Target, compare, ensure, noting};

/// The first is the length at capture.
const LENGTHS: [usize; 5] = [1, 100, 4096, 0, 7];

pub fn register(suite: &mut Suite) {
    let decodes = || LENGTHS.map(|len| vec![(1, len)]);
    suite
        .test("graph_dense", move |target| {
            replay(target, Case::single(1, 4096, D).with(|problem| problem.kv_lens(true)), &decodes())
        })
        .alone();
    for capacity in [4096, 1 << 20] {
        let mut case = Case::paged(&[(1, 4096)], 4, D, 64).kv_heads(1);
        case.problem.keys = Keys::Paged { pages: 66, page_size: 64, max_pages: capacity / 64 };
        suite
            .test(&format!("graph_paged_capacity_{capacity}"), move |target| replay(target, case.clone(), &decodes()))
            .alone();
    }
    suite
        .test("graph_mixed_batch", |target| {
            let batches = [vec![(1, 1); 3], vec![(200, 400), (1, 900), (0, 0)], vec![(0, 3), (130, 130), (70, 71)]];
            replay(target, Case::paged(&batches[1], 2, D, 16).mask(Mask::Causal), &batches)
        })
        .alone();
    let longest = [(1, 4096)];
    let pools = (Case::window(&longest, Format::Fp8V4, 64, 128), Case::compressed(&longest, Format::Fp8V4, 2, 128));
    let layer = Case::gathered(&longest, 16, 512, pools.0, Some(pools.1));
    suite.test("graph_gathered", move |target| replay(target, layer.clone(), &decodes())).alone();
}

/// Captures with the first of `batches` in memory, then replays with each of the others.
fn replay(target: &Target, case: Case, batches: &[Vec<(usize, usize)>]) -> Outcome {
    let with = |lengths: &[_], data| Case { lengths: lengths.to_vec(), data, ..case.clone() };
    let (plan, stream) = (target.plan(&case)?, target.device.stream()?);
    let at_capture = with(&batches[0], Data::Probe).image()?;
    let mut loaded = Loaded::new(&plan, &at_capture)?;
    let mut graph = stream.capture(|| plan.run(&stream, loaded.tensors()))?;
    ensure!(loaded.download()?.blocks() == at_capture.blocks(), "the launch ran, instead of being captured");

    for case in batches[1..].iter().flat_map(|lengths| [with(lengths, Data::Probe), with(lengths, Data::Normal)]) {
        let image = case.image()?;
        loaded.rewrite(&image)?;
        // SAFETY: the plan and the buffers are alive.
        target.finish(&case, &stream, || unsafe { graph.launch(&stream) })?;
        noting(compare(&loaded.download()?, &case.expected(&image)?), || format!("replaying\n{case:?}"))?;
    }
    Ok(())
}
