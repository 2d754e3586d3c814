//! The program, as a shell sees it.

#![cfg(unix)]

mod fuzz;
mod refusals;
mod results;
mod support;
