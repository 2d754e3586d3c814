//! The rows of the table of kernels, as the planner sees them: which problems each can run, and how fast.

use fmha_params::attention::{Source, Tiling};
use fmha_params::pipeline::layout::SLAB_COLUMNS;
use fmha_params::table::Family;

use crate::Arch;
use crate::problem::{Format, Keys, Problem};

/// An attention kernel, for one kind of keys.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    pub family: Family,
    pub subtile_rows: u32,
    pub subtiles: u32,
    /// Keys in a block.
    pub keys: u32,
    /// What a block takes an SM, if its keys come as fast as they are needed.
    pub block_clocks: f64,
    /// What a tile takes beside its blocks.
    pub tile_clocks: f64,
}

impl Kernel {
    /// `None` unless `family` is attention over the kind of keys that `problem` has.
    pub fn of(family: Family, problem: &Problem) -> Option<Self> {
        if let Keys::Gathered { .. } = problem.keys {
            let has_v41 = problem.keys.pools().any(|pool| pool.format.quantised().is_some());
            let tiling = family.sparse_tiling().filter(|_| family.reads_v41() == has_v41)?;
            let is_older_fp8 = |format| matches!(format, Format::Fp8V4 | Format::Fp8V32);
            if matches!(family, Family::Sm90MlaSparse(_, true))
                && problem.keys.pools().any(|pool| is_older_fp8(pool.format))
            {
                return None;
            }
            let clocks = |format| if format == Format::Plain { tiling.plain_clocks } else { tiling.fp8_clocks };
            let slowest = problem.keys.pools().try_fold(0, |most, pool| Some(clocks(pool.format)?.max(most)))?;
            let (block_clocks, tile_clocks) = (slowest.into(), tiling.tile_clocks.into());
            return Some(Self {
                family,
                subtile_rows: tiling.rows,
                subtiles: 1,
                keys: tiling.keys,
                block_clocks,
                tile_clocks,
            });
        }
        let tiling @ Tiling { subtile_rows, subtiles, keys, .. } = family.tiling()?;
        let [block_clocks, tile_clocks] = dense_clocks(family, tiling, problem);
        let [subtile_rows, subtiles] = match family.ctas_per_tile() {
            ctas if family.halves_rows() => [ctas * subtile_rows, subtiles],
            ctas => [subtile_rows, ctas * subtiles],
        };
        Some(Self { family, subtile_rows, subtiles, keys, block_clocks, tile_clocks })
    }

    /// What the shortest tile takes, as the next one's lengths, pages and keys come one after another.
    pub fn least_clocks(&self) -> f64 {
        match self.family {
            Family::Sm90Decode(_) => 3900.0 + 2.1 * self.tile_clocks,
            family if family.tiling().is_some() => 4900.0 + 2.1 * self.tile_clocks,
            _ => 3300.0 + self.tile_clocks,
        }
    }

    /// The slabs of a dense kernel's K and V. A wider one than needed would only load zeros.
    pub fn width(&self) -> u32 {
        self.family
            .tiling()
            .map_or(0, |tiling| tiling.qk_dim.div_ceil(SLAB_COLUMNS) + tiling.v_dim.div_ceil(SLAB_COLUMNS))
    }

    /// Whether it can run the sequences of `problem` that have up to so many `queries`.
    pub fn can_run(&self, problem: &Problem, arch: Arch, queries: u32) -> bool {
        // A batch-invariant call has one kernel for all sizes, and for any `max_sms`.
        if problem.batch_invariant && self.family.shares_products() {
            return false;
        }
        let Some(tiling) = self.family.tiling() else {
            let width = self.family.sparse_tiling().map_or(0, |tiling| tiling.qk_dim as usize);
            return width == problem.head_dim || width > problem.head_dim && self.family.pads_sparse_keys();
        };
        let needs_bias = problem.alibi_slopes.is_some() || problem.bias.is_some();
        let has_modifier = needs_bias || problem.softcap.is_some() || problem.sink_bias.is_some();
        if needs_bias && !self.family.adds_bias() || has_modifier && self.family.only_scales() {
            return false;
        }
        if (problem.chunk.is_some() || problem.key_ranges) && !self.family.has_ranges() {
            return false;
        }
        let is_wide_enough = tiling.qk_dim as usize >= problem.head_dim && tiling.v_dim as usize >= problem.v_dim;
        if problem.fp8_queries || self.family.has_fp8_products() {
            // TMA must bring K and V. The repair kernel, which may follow `key_ranges`, reads only 16-bit queries.
            let is_excluded = problem.transposed_v || has_small_runs(problem) || problem.key_ranges;
            return problem.fp8_queries && self.family.has_fp8_products() && is_wide_enough && !is_excluded;
        }
        if let Family::Sm90Decode(_) = self.family {
            return is_wide_enough && suits_decode(problem, tiling, queries);
        }
        let takes_values = match self.family {
            Family::Sm80Dense(_) => arch == Arch::Sm80 || problem.transposed_v,
            Family::Sm90Mla(_) if problem.transposed_v => false,
            family if family.halves_rows() => problem.k_as_v && problem.v_dim == tiling.v_dim as usize,
            _ => !problem.k_as_v || tiling.takes_keys_as_values(),
        };
        // The Ampere kernel takes anything. Later architectures use it only for what their own kernels cannot convert.
        let takes_source = arch == Arch::Sm80 || tiling.source == source(problem, arch);
        // Two sub-tiles leave too few threads to copy for decode.
        let suits_all_sizes = !(tiling.source == Source::Converted && tiling.subtiles > 1);
        tiling.softmax
            && (has_modifier || !tiling.modifiers)
            && is_wide_enough
            && takes_source
            && takes_values
            && (suits_all_sizes || !problem.batch_invariant)
    }
}

/// The reason to give if no kernel can run `problem`.
pub(super) fn why_none(problem: &Problem) -> String {
    let Problem { head_dim, v_dim, .. } = problem;
    let storage = match problem.keys {
        Keys::Gathered { .. } => " in these pools",
        _ if problem.transposed_v || problem.format == Format::Fp8 => " in FP8 or transposed",
        _ => "",
    };
    format!("there is no kernel for keys of {head_dim} channels and values of {v_dim}{storage}")
}

/// TMA takes some 33 clocks for a box of any size, so threads are faster at pages that leave it under 8 rows a box.
pub(super) fn has_small_runs(problem: &Problem) -> bool {
    matches!(problem.keys, Keys::Paged { page_size, .. } if !page_size.is_multiple_of(8))
}

fn source(problem: &Problem, arch: Arch) -> Source {
    // Blackwell's threads copy wide keys in any case.
    let needs_threads = has_small_runs(problem) && (problem.head_dim <= 256 || arch == Arch::Sm90);
    if problem.transposed_v || problem.format == Format::Fp8 || needs_threads {
        Source::Converted
    } else {
        Source::Direct
    }
}

/// Whether one tile holds all the rows that meet a KV head's keys, and TMA can bring those as they are.
fn suits_decode(problem: &Problem, tiling: Tiling, queries: u32) -> bool {
    let rows = (queries as usize).saturating_mul(problem.heads / problem.kv_heads);
    let takes_format = (tiling.source == Source::Fp8) == (problem.format == Format::Fp8);
    let takes_layout = !(problem.transposed_v || problem.k_as_v || has_small_runs(problem));
    rows <= tiling.subtile_rows as usize && takes_format && takes_layout && !problem.batch_invariant
}

/// The clocks of a block and of a tile, fitted to an H100. A block costs its area, plus what each row and key pays once.
fn dense_clocks(family: Family, tiling: Tiling, problem: &Problem) -> [f64; 2] {
    let [rows, keys, width] =
        [tiling.subtiles * tiling.subtile_rows, tiling.keys, tiling.qk_dim + tiling.v_dim].map(f64::from);
    if let Family::Sm90Decode(_) = family {
        return [keys * width * (32.0 + rows) / 1024.0, 800.0 + 40.0 * rows];
    }
    let mut block = (rows + 160.0) * (keys + 24.0) * width / 5325.0;
    if tiling.subtiles == 3 && tiling.qk_dim > 64 {
        // A third sub-tile is nearly free only where the softmax sets the pace.
        block *= if tiling.qk_dim > 96 { 1.16 } else { 1.06 };
    }
    if family.has_fp8_products() {
        // Up to D 128 the softmax leaves little of their gain.
        block *= if tiling.qk_dim > 128 { 0.75 } else { 1.0 };
    }
    if tiling.source == Source::Converted && !matches!(family, Family::Sm90Mla(_)) {
        // Where TMA brings the FP8 rows, the threads only widen them.
        let only_widens = matches!(family, Family::Sm90Dense(_)) && !problem.transposed_v && !has_small_runs(problem);
        block += keys * width / if only_widens { 30.0 } else { 12.0 };
    }
    if tiling.modifiers {
        // It runs only the calls on which the other kernels lose that much.
        block *= 0.7;
    }
    if family.shares_products() {
        // Not measured. Each CTA of the pair has half of the rows, and reads half as much of K and V. That counts for
        // more where shared memory is the bound by far.
        block *= if family.halves_rows() { 0.7 } else { 0.9 };
    }
    [block, if tiling.v_dim > 256 { 8000.0 } else { 1000.0 + 4.0 * width }]
}
