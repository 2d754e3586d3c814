//! Named tests, each of which runs on every target.

use std::sync::{Arc, PoisonError, RwLock};

use fmha::Arch;
use libtest_mimic::Trial;

use super::{Case, Outcome, Target, TargetKind, noting};

/// Waiting for the whole GPU, as copies do, is an error while any of its streams is being captured.
static GPU_IN_USE: RwLock<()> = RwLock::new(());

type Body = Arc<dyn Fn(&Target) -> Outcome + Send + Sync>;

pub struct Test {
    name: String,
    body: Body,
    only: fn(TargetKind) -> bool,
    archs: &'static [Arch],
    alone: bool,
}

impl Test {
    /// Lists the test for these targets alone.
    pub fn only(&mut self, targets: fn(TargetKind) -> bool) -> &mut Self {
        self.only = targets;
        self
    }

    /// For what is too large for a simulator, or means nothing on one.
    pub fn gpu_only(&mut self) -> &mut Self {
        self.only(TargetKind::is_gpu)
    }

    /// Shows the test as ignored on targets that run the kernels of any other architecture.
    pub fn needs(&mut self, archs: &'static [Arch]) -> &mut Self {
        self.archs = archs;
        self
    }

    /// Keeps other tests off the GPU meanwhile.
    pub fn alone(&mut self) -> &mut Self {
        self.alone = true;
        self
    }

    pub fn trial(&self, kind: TargetKind) -> Option<Trial> {
        let (name, body, alone) = (format!("{}::{}", kind.name(), self.name), Arc::clone(&self.body), self.alone);
        let trial = Trial::test(name.clone(), move || {
            let _shared = (kind.is_gpu() && !alone).then(|| GPU_IN_USE.read().unwrap_or_else(PoisonError::into_inner));
            let _alone = (kind.is_gpu() && alone).then(|| GPU_IN_USE.write().unwrap_or_else(PoisonError::into_inner));
            let outcome = Target::open(kind, &name).and_then(|target| body(&target));
            noting(outcome, || format!("rerun: cargo test -p fmha-tests -- --exact {name}"))
        });
        let runs = kind.arch().is_some_and(|arch| self.archs.contains(&arch));
        (self.only)(kind).then(|| trial.with_ignored_flag(!runs))
    }
}

/// Collects tests under one name.
pub struct Suite<'a> {
    pub name: &'static str,
    pub tests: &'a mut Vec<Test>,
}

impl Suite<'_> {
    pub fn test(&mut self, name: &str, body: impl Fn(&Target) -> Outcome + Send + Sync + 'static) -> &mut Test {
        let name = format!("{}::{name}", self.name);
        self.tests.push_mut(Test { name, body: Arc::new(body), only: |_| true, archs: Arch::ALL, alone: false })
    }

    /// A test that checks one case against the reference.
    pub fn case(&mut self, name: &str, case: Case) -> &mut Test {
        self.cases(name, [case])
    }

    pub fn cases(&mut self, name: &str, cases: impl IntoIterator<Item = Case>) -> &mut Test {
        let cases: Vec<_> = cases.into_iter().collect();
        self.test(name, move |target| cases.iter().try_for_each(|case| target.check(case).map(drop)))
    }
}
