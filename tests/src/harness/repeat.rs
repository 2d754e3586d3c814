//! Many launches of one case, all of which must give the same bits.

use std::time::Instant;

use fmha::Operand::Out;
use fmha::Plan;

use super::{Case, Image, Loaded, Outcome, POISON, SETTINGS, Target, ensure, noting, same_bits};

/// Launches between two waits each write an `out` of their own, and these take up to so many bytes.
const ROUND_BYTES: usize = 8 << 20;
const ROUND_LAUNCHES: usize = 500;

/// Launches a packed case on a stream of its own, with the workspace as the last launch left it. Every result must be
/// `right`. Gives the number of launches, which is short of `launches` only if the time limit came first.
pub fn repeat(
    target: &Target,
    case: &Case,
    plan: &Plan,
    [image, right]: [&Image; 2],
    launches: usize,
) -> Outcome<usize> {
    let (mut loaded, stream, start) = (Loaded::new(plan, image)?, target.device.stream()?, Instant::now());
    let (out, elements) = (right.bits(Out), image.layout(Out).elements());
    let mut done = 0;
    while done < launches && (done == 0 || SETTINGS.time_limit.is_none_or(|limit| start.elapsed() < limit)) {
        let round = (ROUND_BYTES / out.len()).clamp(1, ROUND_LAUNCHES).min(launches - done);
        let mut outs = target.device.upload(&vec![POISON; round * out.len()])?;
        let launch = |n| plan.run(&stream, loaded.tensors().out(&mut outs).offset(Out, n * elements));
        target.finish(case, &stream, || (0..round).try_for_each(launch))?;
        let differs = outs.to_vec()?.chunks(out.len()).position(|found| found != out);
        ensure!(differs.is_none(), "launch {} gave other bits\n{case:?}\n{plan:?}", done + differs.unwrap_or(0));
        done += round;
    }
    target.finish(case, &stream, || plan.run(&stream, loaded.tensors()))?;
    noting(same_bits(&loaded.download()?, right), || format!("after {done} launches\n{case:?}"))?;
    Ok(done)
}
