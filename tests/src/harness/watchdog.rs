//! Ends the program when work hangs, which nothing else can do for a GPU.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

/// Calls `work`. If that outlasts `limit`, says what it was and exits.
pub fn watch<T>(limit: Duration, describe: impl FnOnce() -> String + Send, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            if done.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                eprintln!("\nHUNG for {limit:?} (FMHA_HANG_SECONDS): {}", describe());
                process::abort();
            }
        });
        work()
    })
}
