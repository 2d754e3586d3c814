//! The tests.

mod basic;
mod calibration;
mod founding;
mod mutations;
mod random;
mod wide;

use fmha::Arch;

use crate::harness::{Suite, Test};

/// The architectures that have kernels for gathered keys.
const GATHERING: &[Arch] = &[Arch::Sm90, Arch::Sm100];

type Register = fn(&mut Suite);

const SUITES: &[(&str, Register)] = &[
    ("basic", basic::register),
    ("calibration", calibration::register),
    ("founding", founding::register),
    ("mutations", mutations::register),
    ("random", random::register),
    ("wide", wide::register),
];

pub fn all() -> Vec<Test> {
    let mut tests = Vec::new();
    SUITES.iter().for_each(|&(name, register)| register(&mut Suite { name, tests: &mut tests }));
    tests
}
