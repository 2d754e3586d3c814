//! The task of attention over dense, ragged or paged keys.

use fmha_params::Span;
use fmha_params::args::{Args, Maps, Storage};

use super::links::Links;
use super::softmax::{Lane, Scores};
use super::{CTAS, KEYS, LOADERS, THREADS_COPY, TILING, ValueTile, next_work};
use crate::epilogue::Row;
use crate::ptx::{cluster, warp};
use crate::schedule::SharedWork;
use crate::scores;
use crate::source::converted::BlockCopier;
use crate::source::tma::BlockLoader;

/// The arrivals that fill a stage: half of the copying warps take K, and half V.
pub const WRITERS: u32 = if THREADS_COPY { LOADERS / 2 } else { 1 };

crate::entry!(|maps: &Maps, args: Args| super::run(Task { maps, call: &args }));

/// The kernel's parameters.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub maps: &'a Maps,
    pub call: &'a Args,
}

impl<'a> Task<'a> {
    pub fn args(self) -> &'a Args {
        self.call
    }

    /// Whether one stage serves both products. The CTAs of a pair need other halves of it for each.
    pub fn keys_are_values(self) -> bool {
        CTAS == 1 && TILING.takes_keys_as_values() && self.call.v.storage == Storage::SameAsKeys
    }

    /// The role of one of the warps that fill `keys` and `values`.
    pub fn load(self, links: Links, loader: u32) {
        if THREADS_COPY { self.copy(links, loader) } else { self.load_by_tma(links) }
    }

    fn copy(self, links: Links, loader: u32) {
        const AHEAD: u32 = TILING.stages / 2;
        if loader < WRITERS {
            let copier = BlockCopier::<WRITERS>::keys(self.call, loader);
            copier.run::<AHEAD, _, _>(links.works.consumer(), links.keys, links.pace);
        } else if !links.keys_are_values {
            let copier = BlockCopier::<WRITERS>::values(self.call, loader - WRITERS);
            copier.run::<AHEAD, _, _>(links.works.consumer(), links.values, None);
        }
    }

    pub fn masks(self, work: SharedWork, panel: u32) -> Masks {
        let unmasked = work.read().view.unmasked_blocks(self.call.schedule.tokens_of_panel(panel), KEYS);
        Masks { work, unmasked: warp::uniform_span(unmasked) }
    }

    /// This kind of attention does nothing more to a normalised output.
    pub fn conclude(self, _output: &mut [f32; 32], _work: SharedWork, _rows: [Row; 2], _channel: u32) {}

    fn load_by_tma(self, links: Links) {
        let Self { maps, call: args } = self;
        let (mut works, mut keys, mut values) =
            (links.works.consumer(), links.keys.producer(), links.values.producer());
        let half = if CTAS == 1 { 0 } else { cluster::rank() };
        let key_loader = BlockLoader::keys(maps, args, links.keys_are_values);
        let value_loader = match args.v.storage {
            Storage::SameAsKeys if CTAS > 1 => BlockLoader::keys(maps, args, true),
            _ => BlockLoader::values(maps, args),
        };
        while let Some(work) = next_work(&mut works) {
            for block in work.blocks.start..work.blocks.end {
                if let Some(pace) = links.pace {
                    pace.reach(&work, block);
                }
                key_loader.load_into(&mut keys, &work, CTAS * block + half);
                if !links.keys_are_values {
                    warp::sync();
                    value_loader.starting_at(half * ValueTile::SLABS).load_into(&mut values, &work, block);
                }
                warp::sync();
            }
        }
    }
}

/// Hides the keys of a tile that a row does not see.
pub struct Masks {
    work: SharedWork,
    unmasked: Span,
}

impl Masks {
    pub fn apply(&mut self, scores: &mut Scores, block: u32, row: impl Fn() -> Row) {
        if !self.unmasked.contains(block) {
            scores::mask::<Lane, _, _>(scores, block * KEYS, [self.work.read().view.keys(row().token)]);
        }
    }
}
