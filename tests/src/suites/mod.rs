//! The tests.

mod addresses;
mod append;
mod basic;
mod blackwell;
mod calibration;
mod compress;
mod contexts;
mod converted;
mod decode;
mod exact;
mod faults;
mod foreign;
mod founding;
mod fp8_products;
mod graphs;
mod harness;
mod hostile;
mod index_topk;
mod kernels;
mod limits;
mod max_sms;
mod merge;
mod mla;
mod modifiers;
mod mutations;
mod norm_rope;
mod padding;
mod page_lists;
mod precision;
mod random;
mod repack;
mod reuse_schedule;
mod sparse;
mod stress;
mod values;

use crate::harness::{Suite, Test};

type Register = fn(&mut Suite);

const SUITES: &[(&str, Register)] = &[
    ("basic", basic::register),
    ("founding", founding::register),
    ("faults", faults::register),
    ("faults", addresses::register),
    ("faults", graphs::register),
    ("faults", foreign::register),
    ("faults", contexts::register),
    ("exact", exact::register),
    ("precision", precision::register),
    ("values", values::register),
    ("converted", converted::register),
    ("fp8_products", fp8_products::register),
    ("repack", repack::register),
    ("decode", decode::register),
    ("modifiers", modifiers::register),
    ("limits", limits::register),
    ("max_sms", max_sms::register),
    ("padding", padding::register),
    ("page_lists", page_lists::register),
    ("reuse_schedule", reuse_schedule::register),
    ("sparse", sparse::register),
    ("merge", merge::register),
    ("append", append::register),
    ("norm_rope", norm_rope::register),
    ("compress", compress::register),
    ("index_topk", index_topk::register),
    ("kernels", kernels::register),
    ("random", random::register),
    ("mla", mla::register),
    ("blackwell", blackwell::register),
    ("hostile", hostile::register),
    ("stress", stress::register),
    ("harness", harness::register),
    ("calibration", calibration::register),
    ("mutations", mutations::register),
];

pub fn all() -> Vec<Test> {
    let mut tests = Vec::new();
    SUITES.iter().for_each(|&(name, register)| register(&mut Suite { name, tests: &mut tests }));
    tests
}
