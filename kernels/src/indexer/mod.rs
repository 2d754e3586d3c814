//! The indexer: for each row the `topk` keys with the highest `sum_h w_h max(0, <q_h, k>)`, with no matrix of scores.
//!
//! `topk` scores and selects. If it has split a row among CTAs, `merge` selects again among what each of them kept.

#[cfg(family = "index_merge")]
mod merge;
mod packing;
mod radix;
mod team;
#[cfg(family = "index_topk")]
mod topk;
