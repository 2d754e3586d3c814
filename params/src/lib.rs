//! What the host and the kernels must agree on, as plain data and pure functions.
#![no_std]
#![forbid(unsafe_code)]
