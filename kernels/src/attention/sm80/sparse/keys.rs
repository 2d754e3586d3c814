//! The blocks of keys in shared memory.

use core::hint::select_unpredictable;
use core::ops::Range;

use fmha_params::Span;
use fmha_params::arch::Element;
use fmha_params::attention::SparseArgs;
use fmha_params::attention::sm80::sparse::{FLAG_BYTES, FP8_STRIDE, MOST_STAGES, PLAIN_STRIDE, TAIL_STRIDE};
use fmha_params::kv::Format;
use fmha_params::pipeline::Work;

use super::config::{KEYS, READS_V41, SHAPE, SLABS, key_dim};
use crate::kv::format::ScaleReader;
use crate::pipeline::tile::Shared;
use crate::ptx::{Register, shared, warp};

/// The number of a stage of keys, whose size is known only when the kernel runs.
#[derive(Clone, Copy)]
pub struct Stage(u32);

impl Shared for Stage {
    const BYTES: u32 = 1;

    fn at(number: u32) -> Self {
        Self(number)
    }
}

impl Stage {
    /// How many there is room for.
    pub fn count(call: &SparseArgs) -> u32 {
        Self::select(call, |bytes| MOST_STAGES.min((SHAPE.shared_bytes - SHAPE.keys_offset()) / bytes))
    }

    /// A function of the size of a stage, as a choice between constants.
    fn select(call: &SparseArgs, of_bytes: impl Fn(u32) -> u32) -> u32 {
        let [fp8, plain, with_tail] = [(Format::V4, 512), (Format::Plain, 512), (Format::Plain, 576)]
            .map(|(format, dim)| of_bytes(SHAPE.stage_bytes(format, dim)));
        let is_plain = (call.pools[0].format == Format::Plain) | (call.pools[1].format == Format::Plain);
        match (is_plain, key_dim(call) > 512) {
            (false, _) => fp8,
            (true, false) => plain,
            (true, true) => with_tail,
        }
    }
}

/// The blocks of a tile, in a form from which the assembler can tell that the warp shares them.
#[derive(Clone, Copy)]
pub struct Blocks {
    all: Span,
    first_extra: u32,
}

impl Blocks {
    pub fn of(work: &Work) -> Self {
        let [start, end, first_extra] =
            [work.blocks.start, work.blocks.end, SparseArgs::first_blocks(work, KEYS)].map(warp::uniform);
        Self { all: Span { start, end }, first_extra }
    }

    pub fn indices(self) -> Range<u32> {
        self.all.start..self.all.end
    }

    /// Block number `index`, which lies in `stage`.
    pub fn at(self, call: &SparseArgs, index: u32, Stage(number): Stage) -> KeyBlock {
        let offset = SHAPE.keys_offset() + number * Stage::select(call, |bytes| bytes);
        KeyBlock { address: shared::base() + offset, format: call.pool(index >= self.first_extra).format as u32 }
    }
}

/// A block of keys, as their pool stores them.
#[derive(Clone, Copy)]
pub struct KeyBlock {
    pub address: u32,
    /// A [`Format`]. As a number it stays in a uniform register, where the compiler would branch on the variants.
    pub format: u32,
}

/// Some channels of every key of a block, or of every key from some lane's first on.
#[derive(Clone, Copy)]
pub struct Columns {
    start: u32,
    stride: u32,
}

impl Columns {
    /// Those from `key` and byte `offset` on. The compiler is kept from mixing these into the offsets that follow.
    pub fn from(self, key: u32, offset: u32) -> Self {
        let mut start = self.of(key) + offset;
        start.pin();
        Self { start, ..self }
    }

    /// The address of one key's.
    pub fn of(self, key: u32) -> u32 {
        self.start + key * self.stride
    }

    /// `N` words of one key's, from byte `offset` on.
    pub fn load<const N: usize>(self, key: u32, offset: u32) -> [u32; N] {
        shared::load_words(self.of(key) + offset)
    }
}

/// The scales of one slab of e4m3 channels.
#[derive(Clone, Copy)]
pub struct Scales {
    words: Columns,
    reader: ScaleReader,
}

impl Scales {
    /// Those from `key` on.
    pub fn from(self, key: u32) -> Self {
        Self { words: self.words.from(key, 0), ..self }
    }

    pub fn of(self, key: u32) -> f32 {
        self.reader.read(shared::load(self.words.of(key)))
    }
}

/// 64 channels of every key of a block.
pub enum Slab {
    Plain(Columns),
    Quantised(Columns, Scales),
    /// Those from this channel on, for [`Groups`](super::groups::Groups).
    Grouped(u32),
}

impl KeyBlock {
    /// The FP8 formats go with bf16 alone, and a build reads either V3.2's or V4.1's.
    pub fn is(self, format: Format) -> bool {
        let is_unread = if READS_V41 { format == Format::V32 } else { format.record().is_some() };
        if is_unread {
            return false;
        }
        if crate::VARIANT.element == Element::Bf16 { self.format == format as u32 } else { format == Format::Plain }
    }

    /// Where the word lies that says whether a key exists.
    pub fn flag(self, key: u32) -> u32 {
        self.address + 4 * key
    }

    /// Its 16-bit rows, from byte `offset` on.
    pub fn plain(self, offset: u32) -> Columns {
        Columns { start: self.address + FLAG_BYTES + offset, stride: PLAIN_STRIDE }
    }

    /// Its FP8 rows, likewise.
    pub fn fp8(self, offset: u32) -> Columns {
        Columns { stride: FP8_STRIDE, ..self.plain(offset) }
    }

    /// The channels past 512.
    pub fn tail(self) -> Columns {
        let plain = Columns { stride: TAIL_STRIDE, ..self.plain(KEYS * PLAIN_STRIDE) };
        if self.is(Format::Plain) { plain } else { self.fp8(Format::V32.rope_offset()) }
    }

    /// Gives `visit` each slab of a `member` of a team.
    pub fn visit_slabs(self, member: u32, mut visit: impl FnMut(usize, Slab)) {
        // This keeps the code for quantised slabs together.
        if self.is(Format::Plain) {
            return (0..SLABS)
                .for_each(|i| visit(i, Slab::Plain(self.plain(128 * (SLABS as u32 * member + i as u32)))));
        }
        for i in 0..SLABS {
            let slab = SLABS as u32 * member + i as u32;
            if i == 0 || !self.is_rope(slab) {
                visit(i, if READS_V41 { Slab::Grouped(64 * slab) } else { self.quantised_slab(slab) });
            } else {
                visit(i, Slab::Plain(self.fp8(Format::V4.rope_offset())));
            }
        }
    }

    fn is_rope(self, slab: u32) -> bool {
        self.is(Format::V4) & (64 * slab == Format::V4.quantised())
    }

    fn quantised_slab(self, slab: u32) -> Slab {
        let reader = ScaleReader::new(self.is(Format::V4), slab);
        let scales = select_unpredictable(self.is(Format::V4), Format::V4.row_bytes(), Format::V32.quantised());
        Slab::Quantised(self.fp8(64 * slab), Scales { words: self.fp8(scales + reader.offset), reader })
    }
}
