//! [`fmha_candle`] under the name of the crate that it replaces.

pub use fmha_candle::*;
