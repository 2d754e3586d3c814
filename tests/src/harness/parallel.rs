//! Work on many threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{panic, thread};

use super::{Outcome, SETTINGS, ensure};

/// Calls `task` for each of `0..threads`, all at once.
pub fn on_threads<T: Send>(threads: usize, task: impl Fn(usize) -> Outcome<T> + Sync) -> Outcome<Vec<T>> {
    let task = &task;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|thread| scope.spawn(move || task(thread))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))).collect()
    })
}

/// Calls `task` for this process's part of `0..count`, on its part of the cores, until one fails.
pub fn share_out(count: usize, task: impl Fn(usize) -> Outcome + Sync) -> Outcome {
    let (part, parts) = (SETTINGS.part, SETTINGS.parts);
    ensure!(part < parts, "FMHA_PART must be less than FMHA_PARTS");
    let (next, failed) = (AtomicUsize::new(part), AtomicBool::new(false));
    let work = |_| {
        let tasks = std::iter::repeat_with(|| next.fetch_add(parts, Ordering::Relaxed));
        let mut tasks = tasks.take_while(|&n| n < count && !failed.load(Ordering::Relaxed));
        tasks.try_for_each(&task).inspect_err(|_| failed.store(true, Ordering::Relaxed))
    };
    let cores = if SETTINGS.serial { 1 } else { thread::available_parallelism().map_or(1, usize::from) };
    on_threads(cores.div_ceil(parts).min(count), work).map(drop)
}
