//! Threads, shared memory and tensor memory of the Blackwell kernels.

pub mod sparse_decode;

use core::fmt;

use super::{Source, SparseTiling, Tiling};
use crate::arch::{Footprint, SHARED_LIMIT};
use crate::pipeline::layout::tile_bytes;

/// The lanes of tensor memory.
pub const LANES: u32 = 128;
/// Its columns, of one `f32` each. A kernel takes them all.
pub const COLUMNS: u32 = 512;
/// The widest result of one product.
pub const WIDEST_PRODUCT: u32 = 256;
/// The warps that copy keys and values where TMA cannot.
pub const COPIERS: u32 = 8;
/// The room for barriers and for the queue of work.
pub const CONTROL_BYTES: u32 = 1024;

/// The form of a kernel's products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// Whether a sub-tile has 64 rows, each with half of its columns in lane `r` and half in lane `r + 64`. That makes
    /// room for 512 channels of output. P then goes through shared memory, as both halves need all of it.
    ///
    /// Otherwise a sub-tile has 128 rows, row `r` is lane `r`, and P goes through tensor memory.
    pub folded: bool,
    /// 2 if a pair of CTAs shares each product: each brings its own sub-tile, and half of K or V.
    pub ctas: u32,
    /// Where `Q K^T` finds Q.
    pub queries: Queries,
}

/// Where `Q K^T` finds Q. What it finds in tensor memory, it does not read from shared memory again for every block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queries {
    /// In shared memory.
    Shared,
    /// Its last 448 channels fill tensor memory, once in each half of the lanes of a folded product.
    Repeated,
    /// Each half of the lanes holds half of its first 512 channels and all the others, and meets the CTA of a pair that
    /// holds those of K. A score is then the sum of two lanes, and one stage serves as K and as V.
    Halved,
}

impl Form {
    /// One CTA, one lane for a row.
    pub const TALL: Self = Self { folded: false, ctas: 1, queries: Queries::Shared };
    /// One CTA, two lanes for a row.
    pub const FOLDED: Self = Self { folded: true, ..Self::TALL };
    /// The same with [`Queries::Repeated`].
    pub const REPEATED: Self = Self { queries: Queries::Repeated, ..Self::FOLDED };
    /// A folded pair with [`Queries::Halved`].
    pub const HALVED: Self = Self { queries: Queries::Halved, ..Self::FOLDED.paired() };

    /// The same for a pair of CTAs.
    pub const fn paired(self) -> Self {
        Self { ctas: 2, ..self }
    }

    /// The rows that one CTA brings to a product.
    pub const fn rows(self) -> u32 {
        if self.folded { LANES / 2 } else { LANES }
    }

    /// The columns of tensor memory that a result of `width` takes.
    pub const fn columns(self, width: u32) -> u32 {
        width * self.rows() / LANES
    }

    /// How many of Q's `qk_dim` channels, counted from the last, are copied to tensor memory.
    pub const fn copied_dim(self, qk_dim: u32) -> u32 {
        match self.queries {
            Queries::Shared => 0,
            Queries::Repeated => 448,
            Queries::Halved => qk_dim,
        }
    }

    /// Whether the CTAs of a pair have half of each sub-tile's rows, and not a sub-tile each. They take K as V.
    pub const fn halves_rows(self) -> bool {
        matches!(self.queries, Queries::Halved)
    }

    /// How many partial sums `Q K^T` leaves of each score.
    pub const fn partial_sums(self) -> u32 {
        if self.halves_rows() { 2 } else { 1 }
    }

    /// The channels of Q that meet one CTA's stage of K.
    pub const fn stage_dim(self, tiling: Tiling) -> u32 {
        tiling.qk_dim - if self.halves_rows() { tiling.v_dim / 2 } else { 0 }
    }

    /// Whether the kernel has [`COPIERS`]. No box of TMA is half of a sub-tile's rows for every packing of heads.
    pub const fn has_copiers(self, tiling: Tiling) -> bool {
        self.halves_rows() || matches!(tiling.source, Source::Converted)
    }

    /// The instruction descriptor of a product into `f32` that is `width` wide.
    /// `contracts_rows` says that B is MN-major, as V is.
    pub const fn instruction(self, is_bf16: bool, width: u32, contracts_rows: bool) -> u32 {
        let (result_f32, operands) = (1 << 4, is_bf16 as u32 * (1 << 7 | 1 << 10));
        result_f32 | operands | (contracts_rows as u32) << 16 | (width / 8) << 17 | (self.rows() * self.ctas / 16) << 24
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", if self.folded { "_folded" } else { "" }, if self.ctas > 1 { "_pair" } else { "" })
    }
}

/// Columns of tensor memory.
#[derive(Clone, Copy, Debug)]
pub struct TensorPlan {
    /// One output for each sub-tile.
    pub output: u32,
    /// One block of scores, which the sub-tiles use in turn.
    pub scores: u32,
    /// One block of P for each sub-tile, of [`prob_columns`]. A folded kernel has none.
    pub probs: u32,
    /// The copied channels of Q, two to a column.
    pub queries: u32,
}

impl TensorPlan {
    /// The plan for `tiling`.
    pub const fn new(tiling: Tiling, form: Form) -> Self {
        let scores = tiling.subtiles * form.columns(tiling.v_dim);
        let probs = scores + form.columns(form.partial_sums() * tiling.keys);
        let queries = probs + if form.folded { 0 } else { tiling.subtiles * prob_columns(tiling) };
        let in_shared = tiling.qk_dim - form.copied_dim(tiling.qk_dim);
        assert!(queries + (form.stage_dim(tiling) - in_shared) / 2 <= COLUMNS);
        Self { output: 0, scores, probs, queries }
    }
}

/// The columns of a block of P: two probabilities to each, or four in e4m3.
pub const fn prob_columns(tiling: Tiling) -> u32 {
    tiling.keys / if matches!(tiling.source, Source::Fp8) { 4 } else { 2 }
}

/// The words that a lane's softmax can hand to the correction at once.
pub const fn note_words(tiling: Tiling) -> u32 {
    if matches!(tiling.source, Source::Fp8) { 3 } else { 2 }
}

/// Offsets into shared memory. A tile's channels count 16 bits, and so in pairs with FP8 products.
#[derive(Clone, Copy, Debug)]
pub struct SharedPlan {
    /// One tile of Q for each sub-tile.
    pub queries: u32,
    /// Its channels, which are Q's first.
    pub query_dim: u32,
    /// The stages of K that the rest of a tile's Q passes through, ahead of its keys. A kernel that has any takes K as
    /// V, and has no stages of V.
    pub query_stages: u32,
    /// The stages of K, and then those of V. K takes over the latter when it is V.
    pub keys: u32,
    /// The keys and the channels in a stage of K. Each CTA of a pair has half of the one or of the other.
    pub key_stage: [u32; 2],
    /// The channels in a stage of V: this CTA's share of them, or K's if it may hold K.
    pub value_stage_dim: u32,
    /// A folded kernel's block of P.
    pub probs: u32,
    /// The partial sums of scores that each lane gives to the other half of its row.
    pub partial_sums: u32,
    /// The [`note_words`] of each lane and sub-tile, from the softmax to the correction.
    pub notes: u32,
    /// A word for each lane, through which the two halves of a folded row meet.
    pub exchange: u32,
    /// The tile through which TMA stores the output. Without room for it, threads store the rows.
    pub staging: Option<u32>,
    /// Its channels.
    pub staging_dim: u32,
    /// Barriers and the queue of work.
    pub control: u32,
}

impl SharedPlan {
    /// The plan for `tiling`.
    pub const fn new(tiling: Tiling, form: Form) -> Self {
        let Tiling { qk_dim, v_dim, subtiles, stages, .. } = tiling;
        // Without a whole tile of Q one CTA has room for three blocks of 512 channels, but not of 576.
        let copied_dim = form.copied_dim(qk_dim);
        let query_stages = if form.halves_rows() || copied_dim != 0 && qk_dim == 512 { form.ctas } else { 0 };
        let query_dim = if query_stages == 0 { tiling.stored_columns() } else { qk_dim - copied_dim };
        let keys = subtiles * tile_bytes(form.rows(), query_dim);
        let key_stage = [tiling.keys * form.partial_sums() / form.ctas, tiling.columns_of(form.stage_dim(tiling))];
        let may_hold_keys = form.halves_rows() || form.ctas == 1 && tiling.takes_keys_as_values();
        let value_stage_dim = if may_hold_keys { key_stage[1] } else { v_dim / form.ctas };
        let value_bytes = if query_stages == 0 { tile_bytes(tiling.keys, value_stage_dim) } else { 0 };
        let probs = keys + stages * (tile_bytes(key_stage[0], key_stage[1]) + value_bytes);
        let partial_sums = probs + if form.folded { tile_bytes(form.rows(), tiling.keys) } else { 0 };
        let tiles_end = partial_sums + (form.partial_sums() - 1) * 4 * LANES * form.columns(tiling.keys);

        let note_bytes = subtiles * 4 * note_words(tiling) * LANES;
        let exchange_bytes = if form.folded { 4 * LANES } else { 0 };
        let room = SHARED_LIMIT - tiles_end - note_bytes - exchange_bytes - CONTROL_BYTES;
        let staging_dim = if v_dim < 128 { v_dim } else { 128 };
        let staging_bytes = tile_bytes(form.rows(), staging_dim);
        let (staging, notes) = if !form.folded && staging_bytes <= room {
            (Some(tiles_end), tiles_end + staging_bytes)
        } else {
            (None, tiles_end)
        };
        let exchange = notes + note_bytes;
        let control = exchange + exchange_bytes;
        Self {
            queries: 0,
            query_dim,
            query_stages,
            keys,
            key_stage,
            value_stage_dim,
            probs,
            partial_sums,
            notes,
            exchange,
            staging,
            staging_dim,
            control,
        }
    }
}

/// A warpgroup that loads and issues, one that corrects, one for each sub-tile's softmax, and perhaps the [`COPIERS`].
pub const fn footprint(tiling: Tiling, form: Form) -> Footprint {
    let warpgroups = 2 + tiling.subtiles + if form.has_copiers(tiling) { COPIERS / 4 } else { 0 };
    let shared_bytes = SharedPlan::new(tiling, form).control + CONTROL_BYTES;
    Footprint { threads: 128 * warpgroups, shared_bytes, ctas_per_sm: 1 }
}

/// The tiles of a kernel for sparse KV, which is folded and takes K as V.
pub const fn sparse(qk_dim: u32, form: Form) -> Tiling {
    // The copiers of a pair take the stages in turn, and need an even number.
    let stages = match (qk_dim, form.ctas) {
        (512, ctas) => 3 * ctas,
        (_, 2) => 4,
        _ => 1,
    };
    let subtile_rows = form.rows();
    Tiling {
        qk_dim,
        v_dim: 512,
        subtile_rows,
        subtiles: 1,
        keys: 64,
        stages,
        source: Source::Converted,
        softmax: true,
        modifiers: false,
    }
}

/// What it can do. The clocks are not measured: they are what `cargo xtask bound` counts of shared memory.
pub const fn sparse_tiling(qk_dim: u32, form: Form) -> SparseTiling {
    let (plain, fp8_clocks) = match (qk_dim, form.ctas) {
        (512, 2) => (1230, Some(1390)),
        (512, _) => (1810, Some(2110)),
        (_, 2) => (1360, None),
        _ => (2000, Some(2330)),
    };
    let (rows, keys) = (form.ctas * form.rows(), sparse(qk_dim, form).keys);
    SparseTiling { qk_dim, rows, keys, takes_maps: true, plain_clocks: Some(plain), fp8_clocks, tile_clocks: 2500 }
}

#[cfg(test)]
mod tests {
    use super::Form;

    #[test]
    fn instruction_descriptors_have_the_isa_fields() {
        assert_eq!(Form::TALL.instruction(true, 128, false), 0x0820_0490);
        assert_eq!(Form::TALL.instruction(false, 128, true), 0x0821_0010);
        assert_eq!(Form::TALL.paired().instruction(true, 256, true), 0x1041_0490);
        assert_eq!(Form::FOLDED.instruction(true, 64, false), 0x0410_0490);
    }
}
