//! Random tests.
//!
//! A test builds its case in plain code, from a stream of choices in which 0 stands for the simplest. proptest makes the
//! stream, and after a failure lowers its entries, which shrinks the case.

use std::collections::HashMap;
use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};
use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;

use super::{Outcome, SETTINGS, Target, rng, share_out};

/// The choices that can shrink. Any more come from the seed.
const CHOICES: usize = 80;

pub struct Draw {
    pub seed: u64,
    choices: std::vec::IntoIter<u16>,
    more: Xoshiro256PlusPlus,
}

impl Draw {
    pub fn number(&mut self, range: RangeInclusive<usize>) -> usize {
        let choice = self.choices.next().unwrap_or_else(|| self.more.random());
        range.start() + ((usize::from(choice) * (range.end() - range.start() + 1)) >> 16)
    }

    /// True once in so many times.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.number(1..=times) == times
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.number(0..=options.len() - 1)]
    }

    /// A length in `range`, often at or beside the edge of a tile.
    pub fn length(&mut self, range: RangeInclusive<usize>) -> usize {
        let any = self.number(range.clone());
        let edge = self.pick(&[None, None, None, Some(0), Some(1), Some(2)]);
        edge.map_or(any, |edge| (any.next_multiple_of(32) + edge).saturating_sub(1).clamp(*range.start(), *range.end()))
    }

    /// A number that is as likely to have any number of digits as any other.
    pub fn magnitude(&mut self, most: usize) -> usize {
        (most.max(1) as f64).powf(self.number(0..=1000) as f64 / 1000.0).round() as usize
    }
}

/// Draws cases and checks them, on every core. `count` holds unless the environment gives one.
pub fn for_random<C: Debug>(
    target: &Target,
    count: usize,
    draw: impl Fn(&mut Draw) -> C + Sync,
    check: impl Fn(&Target, &C) -> Outcome + Sync,
) -> Outcome {
    let (count, start, done) = (SETTINGS.cases.unwrap_or(count), Instant::now(), AtomicUsize::new(0));
    share_out(count, |n| {
        if n == 0 || SETTINGS.time_limit.is_none_or(|limit| start.elapsed() < limit) {
            let ran = one_case(target, SETTINGS.seed.wrapping_add(n as u64), &draw, &check)?;
            done.fetch_add(ran.into(), Ordering::Relaxed);
        }
        Ok(())
    })?;
    if target.kind.is_gpu() || SETTINGS.cases.is_some() || SETTINGS.skip_unsupported {
        let count = count.saturating_sub(SETTINGS.part).div_ceil(SETTINGS.parts);
        println!("{}: {} of {count} cases in {:.1?}", target.test, done.into_inner(), start.elapsed());
    }
    Ok(())
}

/// Gives false if the case was passed over.
fn one_case<C: Debug>(
    target: &Target,
    seed: u64,
    draw: impl Fn(&mut Draw) -> C,
    check: impl Fn(&Target, &C) -> Outcome,
) -> Outcome<bool> {
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(seed),
        max_shrink_time: SETTINGS.shrink_time.as_millis() as u32,
        max_shrink_iters: if SETTINGS.shrink_time.is_zero() { 0 } else { 16 * CHOICES as u32 },
        failure_persistence: None,
        ..Config::default()
    });
    let choices = proptest::collection::vec(any::<u16>(), CHOICES).new_tree(&mut runner)?;
    // Many streams give one case, which need not run again.
    let verdicts = Mutex::new(HashMap::new());
    let test = |choices: Vec<u16>| {
        let mut stream = Draw { seed, choices: choices.into_iter(), more: rng(seed) };
        let sm_count = stream.pick(&[4, 1, 2, 3, 6, 13]);
        let case = draw(&mut stream);
        let mut verdicts = verdicts.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let verdict = verdicts.entry((sm_count, format!("{case:?}")));
        let verdict = verdict.or_insert_with(|| target.varied(seed, sm_count).and_then(|target| check(&target, &case)));
        verdict.clone().map_err(|failed| match failed.message().unwrap_or_default().to_owned() {
            why if SETTINGS.skip_unsupported && why.starts_with("not supported on") => TestCaseError::reject(why),
            why => TestCaseError::fail(why),
        })
    };
    match runner.run_one(choices, test) {
        Ok(ran) => Ok(ran),
        Err(TestError::Fail(reason, _) | TestError::Abort(reason)) => {
            Err(format!("{reason}\nthis case alone: FMHA_SEED={seed} FMHA_CASES=1").into())
        }
    }
}
