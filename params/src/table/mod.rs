//! Every kernel that ships, and so every choice of tile size.

mod family;
mod variant;

pub use family::Family;
pub use variant::Variant;

use crate::arch::Arch;
use crate::attention::sm100::Form;
use crate::attention::{Source, Tiling, sm80, sm90};
use crate::indexer::{self, KeyFormat};
use crate::kv::Format;

const fn tiles(dims: [u32; 2], subtiles: u32, subtile_rows: u32, keys: u32, stages: u32) -> Tiling {
    let [qk_dim, v_dim] = dims;
    Tiling {
        qk_dim,
        v_dim,
        subtile_rows,
        subtiles,
        keys,
        stages,
        source: Source::Direct,
        softmax: true,
        modifiers: false,
    }
}

const fn products(tiling: Tiling) -> Tiling {
    Tiling { softmax: false, ..tiling }
}

const fn modifiers(tiling: Tiling) -> Tiling {
    Tiling { modifiers: true, ..tiling }
}

const fn sparse(rows: u32, keys: u32, shared_kib: u32) -> Family {
    Family::Sm80Sparse(sm80::sparse::Shape { rows, keys, shared_bytes: shared_kib * 1024, reads_v41: false })
}

const fn sparse_v41(rows: u32, keys: u32, shared_kib: u32) -> Family {
    Family::Sm80Sparse(sm80::sparse::Shape { rows, keys, shared_bytes: shared_kib * 1024, reads_v41: true })
}

const fn sparse_decode(rows: u32, format: Format) -> Family {
    Family::Sm90SparseDecode(sm90::sparse_decode::Shape { rows, is_fp8: matches!(format, Format::V4) })
}

const fn converted(tiling: Tiling) -> Tiling {
    Tiling { source: Source::Converted, ..tiling }
}

const fn fp8(tiling: Tiling) -> Tiling {
    Tiling { source: Source::Fp8, ..tiling }
}

const fn decode(dim: u32, rows: u32, keys: u32, stages: u32, source: Source) -> Family {
    Family::Sm90Decode(Tiling { source, ..tiles([dim, dim], 1, rows, keys, stages) })
}

const fn index_topk(arch: Arch, format: KeyFormat) -> Family {
    Family::IndexTopk(indexer::Shape { arch, format, is_decode: false })
}

const fn index_decode(format: KeyFormat) -> Family {
    Family::IndexTopk(indexer::Shape { arch: Arch::Sm90, format, is_decode: true })
}

const SM80: &[Family] = &[
    Family::Sm80Dense(tiles([64, 64], 1, 16, 64, 2)),
    Family::Sm80Dense(tiles([64, 64], 1, 128, 128, 1)),
    Family::Sm80Dense(tiles([128, 128], 1, 16, 64, 2)),
    Family::Sm80Dense(tiles([128, 128], 1, 64, 64, 2)),
    Family::Sm80Dense(tiles([128, 128], 1, 128, 64, 1)),
    Family::Sm80Dense(tiles([192, 128], 1, 16, 32, 3)),
    Family::Sm80Dense(tiles([192, 128], 1, 128, 64, 1)),
    Family::Sm80Dense(tiles([256, 256], 1, 16, 32, 2)),
    Family::Sm80Dense(tiles([256, 256], 1, 64, 64, 1)),
    Family::Sm80Dense(tiles([512, 512], 1, 32, 32, 1)),
    Family::Sm80Dense(tiles([576, 512], 1, 16, 32, 1)),
    Family::Sm80Dense(products(tiles([128, 128], 1, 64, 64, 2))),
    sparse(8, 16, 99),
    sparse(16, 16, 99),
    sparse_v41(16, 16, 99),
    Family::Plan,
    Family::Combine,
    Family::Repack,
    Family::Repair,
    Family::Merge,
    Family::Append,
    Family::NormRope,
    Family::CompressPool,
    Family::CompressStore,
    index_topk(Arch::Sm80, KeyFormat::Bf16),
    index_topk(Arch::Sm80, KeyFormat::Fp8),
    index_topk(Arch::Sm80, KeyFormat::Fp4),
    Family::IndexMerge(Arch::Sm80),
];

const SM90: &[Family] = &[
    Family::Sm90Dense(tiles([64, 64], 1, 64, 128, 6)),
    Family::Sm90Dense(tiles([64, 64], 2, 64, 128, 4)),
    Family::Sm90Dense(tiles([64, 64], 3, 64, 128, 4)),
    Family::Sm90Dense(tiles([96, 96], 2, 64, 128, 2)),
    Family::Sm90Dense(tiles([96, 96], 3, 64, 96, 2)),
    Family::Sm90Dense(tiles([128, 128], 1, 64, 64, 4)),
    Family::Sm90Dense(tiles([128, 128], 2, 64, 128, 2)),
    Family::Sm90Dense(tiles([128, 128], 3, 64, 80, 3)),
    Family::Sm90Dense(tiles([192, 128], 2, 64, 128, 2)),
    Family::Sm90Dense(tiles([192, 192], 2, 64, 96, 2)),
    Family::Sm90Dense(tiles([256, 256], 1, 64, 64, 3)),
    Family::Sm90Dense(tiles([256, 256], 2, 64, 80, 2)),
    decode(64, 8, 128, 2, Source::Direct),
    decode(128, 8, 64, 2, Source::Direct),
    decode(256, 8, 64, 2, Source::Direct),
    decode(128, 16, 64, 2, Source::Direct),
    decode(64, 8, 128, 4, Source::Fp8),
    decode(256, 8, 64, 3, Source::Fp8),
    decode(128, 8, 128, 2, Source::Fp8),
    decode(128, 16, 128, 3, Source::Fp8),
    decode(128, 32, 128, 3, Source::Fp8),
    Family::Sm90Mla(tiles([512, 512], 1, 64, 64, 3)),
    Family::Sm90Mla(tiles([576, 512], 1, 64, 64, 3)),
    Family::Sm90Mla(converted(tiles([576, 512], 1, 64, 64, 3))),
    Family::Sm90MlaSparse(512, false),
    Family::Sm90MlaSparse(512, true),
    Family::Sm90MlaSparse(576, false),
    Family::Sm90Dense(products(tiles([128, 128], 2, 64, 128, 2))),
    Family::Sm90Dense(modifiers(tiles([64, 64], 2, 64, 128, 4))),
    Family::Sm90Dense(modifiers(tiles([128, 128], 2, 64, 128, 2))),
    Family::Sm90Dense(modifiers(tiles([256, 256], 2, 64, 80, 2))),
    Family::Sm90Dense(converted(tiles([64, 64], 1, 64, 128, 6))),
    Family::Sm90Dense(converted(tiles([128, 128], 1, 64, 128, 3))),
    Family::Sm90Dense(converted(tiles([128, 128], 2, 64, 128, 3))),
    Family::Sm90Dense(converted(tiles([256, 256], 1, 64, 64, 3))),
    Family::Sm90Dense(fp8(tiles([64, 64], 3, 64, 128, 4))),
    Family::Sm90Dense(fp8(tiles([128, 128], 2, 64, 128, 3))),
    Family::Sm90Dense(fp8(tiles([128, 128], 3, 64, 128, 3))),
    Family::Sm90Dense(fp8(tiles([256, 256], 2, 64, 128, 2))),
    Family::Sm80Dense(converted(tiles([512, 512], 1, 32, 32, 1))),
    Family::Sm80Dense(converted(tiles([576, 512], 1, 16, 32, 1))),
    sparse(8, 32, 227),
    sparse(16, 32, 227),
    sparse(32, 32, 227),
    sparse_v41(32, 32, 227),
    sparse_decode(8, Format::Plain),
    sparse_decode(16, Format::Plain),
    sparse_decode(8, Format::V4),
    sparse_decode(16, Format::V4),
    sparse_decode(32, Format::V4),
    sparse_decode(64, Format::V4),
    Family::Plan,
    Family::Combine,
    Family::Repack,
    Family::Repair,
    Family::Merge,
    Family::Append,
    Family::NormRope,
    Family::CompressPool,
    Family::CompressStore,
    index_topk(Arch::Sm90, KeyFormat::Bf16),
    index_topk(Arch::Sm90, KeyFormat::Fp8),
    index_topk(Arch::Sm90, KeyFormat::Fp4),
    index_decode(KeyFormat::Fp8),
    index_decode(KeyFormat::Fp4),
    Family::IndexMerge(Arch::Sm90),
];

const SM100: &[Family] = &[
    Family::Sm100Dense(tiles([64, 64], 2, 128, 128, 4), Form::TALL),
    Family::Sm100Dense(tiles([128, 128], 2, 128, 128, 2), Form::TALL),
    Family::Sm100Dense(tiles([128, 128], 2, 128, 128, 4), Form::TALL.paired()),
    Family::Sm100Dense(tiles([192, 128], 2, 128, 96, 2), Form::TALL),
    Family::Sm100Dense(tiles([192, 128], 2, 128, 128, 3), Form::TALL.paired()),
    Family::Sm100Dense(tiles([256, 256], 1, 128, 64, 2), Form::TALL),
    Family::Sm100Dense(tiles([256, 256], 1, 128, 128, 2), Form::TALL.paired()),
    Family::Sm100Dense(tiles([576, 512], 1, 64, 64, 1), Form::REPEATED),
    Family::Sm100Dense(tiles([576, 512], 1, 64, 64, 4), Form::HALVED),
    Family::Sm100Dense(converted(tiles([128, 128], 1, 128, 128, 3)), Form::TALL),
    Family::Sm100Dense(converted(tiles([256, 256], 1, 128, 64, 2)), Form::TALL),
    Family::Sm100Dense(converted(tiles([576, 512], 1, 64, 64, 1)), Form::REPEATED),
    Family::Sm100Dense(fp8(tiles([128, 128], 2, 128, 128, 4)), Form::TALL),
    Family::Sm100Dense(fp8(tiles([256, 256], 1, 128, 128, 2)), Form::TALL),
    Family::Sm100Sparse(512, Form::REPEATED),
    Family::Sm100Sparse(512, Form::HALVED),
    Family::Sm100Sparse(576, Form::REPEATED),
    Family::Sm100Sparse(576, Form::HALVED),
    Family::Sm100SparseDecode(16),
    Family::Sm100SparseDecode(32),
    Family::Sm100SparseDecode(64),
    decode(64, 8, 128, 2, Source::Direct),
    decode(128, 8, 64, 2, Source::Direct),
    decode(256, 8, 64, 2, Source::Direct),
    decode(128, 16, 64, 2, Source::Direct),
    decode(64, 8, 128, 4, Source::Fp8),
    decode(256, 8, 64, 3, Source::Fp8),
    decode(128, 8, 128, 2, Source::Fp8),
    decode(128, 16, 128, 3, Source::Fp8),
    decode(128, 32, 128, 3, Source::Fp8),
    // With 64 rows to a sub-tile, the diagnostic's 128 make work for both CTAs of a pair.
    Family::Sm100Dense(products(tiles([128, 128], 1, 128, 128, 1)), Form::TALL),
    Family::Sm100Dense(products(tiles([128, 128], 1, 64, 128, 1)), Form::TALL.paired()),
    Family::Sm100Dense(products(tiles([128, 128], 1, 64, 128, 1)), Form::FOLDED),
    Family::Sm100Dense(products(tiles([128, 128], 1, 64, 128, 1)), Form::FOLDED.paired()),
    sparse(16, 32, 227),
    sparse_v41(32, 32, 227),
    Family::Plan,
    Family::Combine,
    Family::Repack,
    Family::Repair,
    Family::Merge,
    Family::Append,
    Family::NormRope,
    Family::CompressPool,
    Family::CompressStore,
    index_topk(Arch::Sm100, KeyFormat::Bf16),
    index_topk(Arch::Sm100, KeyFormat::Fp8),
    index_topk(Arch::Sm100, KeyFormat::Fp4),
    Family::IndexMerge(Arch::Sm100),
];

/// The kernels of one architecture.
pub const fn families(arch: Arch) -> &'static [Family] {
    match arch {
        Arch::Sm80 => SM80,
        Arch::Sm90 => SM90,
        Arch::Sm100 => SM100,
    }
}

/// The variant at `index` in [`variants`]. This is how a kernel's compilation learns its constants.
pub const fn variant(arch: Arch, mut index: usize) -> Variant {
    let mut row = 0;
    while index >= families(arch)[row].elements(arch).len() {
        index -= families(arch)[row].elements(arch).len();
        row += 1;
    }
    let family = families(arch)[row];
    Variant { arch, family, element: family.elements(arch)[index] }
}

/// Everything in an architecture's bundle.
pub fn variants(arch: Arch) -> impl Iterator<Item = Variant> {
    let builds =
        move |&family: &Family| family.elements(arch).iter().map(move |&element| Variant { arch, family, element });
    families(arch).iter().flat_map(builds)
}
