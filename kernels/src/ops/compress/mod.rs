//! The compressor, as two kernels.
//!
//! | Kernel | Reads | Writes |
//! |---|---|---|
//! | `pool` | the call's tokens, and earlier ones from the rings | at ratio 4 the pool, and else each entry in `f32`, with its position and slot |
//! | `store` | any such entries, and the call's last tokens | the pool and the rings |
//!
//! The softmax is by channel and the norm by row, so at ratio 128 the first can spread one entry over 16 SMs. And no ring
//! is written before every entry has read it.

mod entry;
mod input;
#[cfg(family = "compress_pool")]
mod pool;
#[cfg(family = "compress_store")]
mod store;
