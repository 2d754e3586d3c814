//! `cargo xtask bound`: the clocks that a kernel cannot go under. docs/bound.md explains them.

mod bound;
mod calibration;
mod fa4;
mod indexer;
mod inputs;
mod nsight;
mod ours;
mod row;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser};
use fmha_bound::card;
use fmha_sim::Sample;

use bound::Bound;
use card::Card;
use inputs::Inputs;
use row::Row;

/// Counts the work of each unit of an SM on the simulator, and names the busiest. It is a lower bound, not a prediction.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bound")]
struct Options {
    /// Problems, named like the benchmark's rows: 'causal d128 b4 n4096 h32/8', 'v4-prefill t4096 h128 k128+1024'.
    #[arg(required_unless_present_any = ["measure", "against", "beside_fa4", "calibrate"])]
    rows: Vec<String>,
    #[command(flatten)]
    machine: Machine,
    /// Say which instructions fill each unit.
    #[arg(long)]
    sources: bool,
    /// Print a table of fmha's bounds and FlashAttention-4's, for the rows or for a set on two SMs.
    #[arg(long, group = "mode", conflicts_with_all = ["card", "sources"])]
    beside_fa4: bool,
    /// On an H100: profile the rows, or a set of ten, with Nsight Compute into this file.
    #[arg(long, value_name = "CSV", group = "mode", conflicts_with_all = ["card", "sms", "all", "sources"])]
    measure: Option<PathBuf>,
    /// Compare the same rows' bounds with that file, and fail if one exceeds what was measured.
    #[arg(long, value_name = "CSV", group = "mode", conflicts_with_all = ["card", "sms", "sources"])]
    against: Option<PathBuf>,
    /// Only run the rows on this device, for the profiler.
    #[arg(long, hide = true, group = "mode")]
    launch: Option<String>,
    /// The last part of `cargo xtask calibrate`, with the folder in which Triton's tests have left their forms.
    #[arg(long, hide = true, exclusive = true)]
    calibrate: Option<PathBuf>,
}

/// What is simulated.
#[derive(Args, Clone, Copy)]
struct Machine {
    /// The GPU whose kernels and rates are taken. sm80, sm90 and sm100 name them too.
    #[arg(long, default_value = "b200")]
    card: Card,
    /// Take only so many of its SMs, with their share of DRAM, so that a small problem reaches a steady state.
    #[arg(long, value_name = "N")]
    sms: Option<u32>,
    /// Run every CTA, even where the first alone gives a bound, and however long that takes.
    #[arg(long)]
    all: bool,
    /// Take FlashAttention-4's kernel for the B200 instead of fmha's.
    #[arg(long, conflicts_with_all = ["card", "mode"])]
    fa4: bool,
}

impl Machine {
    fn sms(self) -> u32 {
        self.sms.unwrap_or(self.card.rates().sms)
    }

    fn sample(self, row: &Row) -> Sample {
        /// As many as the simulator runs in about half a minute.
        const MOST_FLOPS: f64 = 1e11;
        match self.all {
            true => Sample::All,
            false if row.flops() > MOST_FLOPS => Sample::First,
            false => Sample::Enough,
        }
    }

    fn bound(self, row: &Row) -> Result<Bound> {
        let inputs = Inputs::new(row)?;
        let count = match self.fa4 {
            true => fa4::Call::new(row, &inputs, self.sms())?.count(self, row),
            false => ours::count(self, row, &inputs),
        };
        let count = count.with_context(|| match self.sample(row) {
            Sample::First => {
                format!("cannot count `{}` by its first CTA: try fewer heads with --sms 2, or --all", row.name)
            }
            _ => format!("cannot count `{}`", row.name),
        })?;
        Ok(Bound::new(self, row, &inputs, count))
    }
}

/// The top of the repository.
fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (mut machine, named) = (options.machine, &options.rows);
    if let Some(triton) = options.calibrate {
        return calibration::run(&triton);
    }
    if let Some(device) = options.launch {
        let device = fmha::Device::open(&device)?;
        return rows(named, &[])?.iter().try_for_each(|row| ours::run(&device, row, &Inputs::new(row)?));
    }
    if let Some(log) = options.measure {
        return nsight::measure(&rows(named, &nsight::ROWS)?, &log);
    }
    if let Some(log) = options.against {
        let log = std::fs::read_to_string(&log).with_context(|| format!("cannot read {}", log.display()))?;
        let bound = |row: &Row| Machine { card: Card::H100, ..machine }.bound(row);
        let (table, exceeded) = nsight::compare(&log, &rows(named, &nsight::ROWS)?, bound)?;
        println!("{table}");
        ensure!(exceeded.is_empty(), "the bound exceeds what was measured on {exceeded:?}");
        return Ok(());
    }
    if options.beside_fa4 {
        machine.sms = machine.sms.or(named.is_empty().then_some(fa4::SMS));
        return beside_fa4(machine, &rows(named, &fa4::ROWS)?);
    }
    for name in named {
        let bound = match name.strip_prefix("index ") {
            Some(words) => indexer::bound(machine, words).with_context(|| format!("the row `{name}`"))?,
            None => machine.bound(&rows(std::slice::from_ref(name), &[])?[0])?,
        };
        let report = bound.report(options.sources);
        println!("{name}, on {} SMs at the rates of the {:?}\n{report}", machine.sms(), machine.card);
    }
    Ok(())
}

/// Those that are named, or else the usual ones.
fn rows(named: &[String], usual: &[&str]) -> Result<Vec<Row>> {
    let names = if named.is_empty() { usual.to_vec() } else { named.iter().map(String::as_str).collect() };
    names.into_iter().map(|name| name.parse().with_context(|| format!("the row `{name}`"))).collect()
}

fn beside_fa4(machine: Machine, rows: &[Row]) -> Result<()> {
    println!("| Row | fmha | Bound by | FlashAttention-4 | Bound by |\n|---|--:|---|--:|---|");
    for row in rows {
        let cells =
            |fa4| Machine { fa4, ..machine }.bound(row).map(|it| format!("{:.1}% | {}", it.share(), it.busiest().0));
        println!("| {} | {} | {} |", row.name, cells(false)?, cells(true)?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_after_a_plan_kernel_is_counted() {
        let row: Row = "splits2 page16 decode d64 b2 n300 h2/1".parse().unwrap();
        let device = fmha::Simulator::new(fmha::Arch::Sm90).sm_count(2).open().unwrap();
        let plan = row.problem.plan(&device).unwrap();
        let names: Vec<_> = plan.kernel_names().collect();
        assert!(names[0].contains("_plan_"), "{names:?}");
        let bound = Machine { card: Card::H100, sms: Some(2), all: false, fa4: false }.bound(&row).unwrap();
        assert_eq!(bound.kernel, names[1]);
        assert!(bound.clocks[0].1 * 2.0 * Card::H100.rates().flops >= row.flops());
    }

    #[test]
    fn the_indexer_is_counted_at_the_rate_of_its_products() {
        // Hopper's products have eight more columns, for the linear half.
        for (card, useful) in [(Card::A100, 1.0), (Card::H100, 64.0 / 72.0), (Card::B200, 1.0)] {
            let bound = indexer::bound(Machine { card, sms: Some(1), all: true, fa4: false }, "t4 n512 k64").unwrap();
            let share = bound.share() * bound.busiest().1 / bound.clocks[0].1 / useful;
            assert!((99.0..=100.0).contains(&share), "{share} on {card:?}");
        }
    }

    #[test]
    fn no_kernel_is_counted_under_its_problems_own_work() {
        let names = [
            "causal d64 n300 h2/1",
            "page16 fp8 decode d128 b2 n500 h8/2",
            "mla decode d576 n200 h16/1",
            "v4-prefill t2 h64 k128+64",
            "v4-decode b2 h16 k128+64",
            "v4-decode d576 h16 k64",
            "hca-prefill t4 h8 n512",
        ];
        for (row, card) in rows(&[], &names)
            .unwrap()
            .iter()
            .flat_map(|row| [Card::A100, Card::H100, Card::B200].map(|card| (row, card)))
        {
            let (bound, rates) =
                (Machine { card, sms: Some(1), all: true, fa4: false }.bound(row).unwrap(), card.rates());
            let clocks = |unit| bound.clocks.iter().find(|(name, _)| *name == unit).unwrap().1;
            let needed_bytes = Inputs::new(row).unwrap().needed_bytes as f64;
            assert!(clocks("tensor cores") * rates.flops >= row.flops(), "{} on {card:?}", row.name);
            assert!(clocks("L2") * 64.0 >= needed_bytes, "{} on {card:?}", row.name);
        }
    }
}
