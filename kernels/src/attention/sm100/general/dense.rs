//! Dense, ragged and paged KV.

use fmha_params::Span;
use fmha_params::attention::{Args, AttentionCall};
use fmha_params::kv::Storage;
use fmha_params::kv::tma::Maps;

use super::config::{CTAS, KEYS, LOADERS, QUERIES_PASS, THREADS_COPY, TILING, ValueTile, next_work, rank, scheduled};
use super::half_rows::{self, Copier};
use super::pipelines::Pipelines;
use super::source::{KvSource, Masks};
use crate::kv::cp_async::BlockCopier;
use crate::kv::dense::KeyPlace;
use crate::kv::rope;
use crate::kv::tma::BlockLoader;
use crate::math::scores;
use crate::pipeline::work::SharedWork;
use crate::ptx::warp;

crate::entry!(|maps: &Maps, args: Args| super::run(Dense { maps, args: &args }));

#[derive(Clone, Copy)]
struct Dense<'a> {
    maps: &'a Maps,
    args: &'a Args,
}

impl KvSource for Dense<'_> {
    /// Of warps that convert, half take K and half V.
    const WRITERS: u32 = match (QUERIES_PASS, THREADS_COPY) {
        (true, _) => half_rows::WRITERS,
        (false, true) => LOADERS / 2,
        (false, false) => 1,
    };

    fn maps(&self) -> &Maps {
        self.maps
    }

    fn call(&self) -> &impl AttentionCall {
        self.args
    }

    /// The CTAs of a pair need other halves of a stage for each product, unless they halve K's channels.
    fn keys_are_values(self) -> bool {
        QUERIES_PASS || CTAS == 1 && TILING.takes_keys_as_values() && self.args.v.storage == Storage::SameAsKeys
    }

    fn loaders(self) -> u32 {
        if !QUERIES_PASS && self.keys_are_values() { Self::WRITERS } else { LOADERS }
    }

    fn load(self, pipelines: Pipelines, loader: u32) {
        match (QUERIES_PASS, THREADS_COPY) {
            (true, _) => self.copy_half_rows(pipelines, loader),
            (false, true) => self.copy(pipelines, loader),
            (false, false) => self.load_by_tma(pipelines),
        }
    }

    fn masks(self, work: SharedWork, subtile: u32) -> impl Masks {
        let tokens = self.args.schedule.tokens_of_subtile(scheduled(subtile));
        warp::uniform_span(scores::unmasked_blocks(self.args, &work.read(), tokens, KEYS))
    }
}

impl Dense<'_> {
    fn copy(self, pipelines: Pipelines, loader: u32) {
        const AHEAD: u32 = TILING.stages / 2;
        if loader < Self::WRITERS {
            let copier = BlockCopier::<{ LOADERS.div_ceil(2) }>::keys(self.args, loader);
            copier.run::<AHEAD, _, _>(pipelines.rings.works.consumer(), pipelines.rings.keys, pipelines.rings.throttle);
        } else if !pipelines.rings.keys_are_values {
            let copier = BlockCopier::<{ LOADERS.div_ceil(2) }>::values(self.args, loader - Self::WRITERS);
            copier.run::<AHEAD, _, _>(pipelines.rings.works.consumer(), pipelines.rings.values, None);
        }
    }

    /// Keys that nobody sees, and pages that do not exist, become zeros.
    fn copy_half_rows(self, pipelines: Pipelines, loader: u32) {
        let (args, mut works) = (self.args, pipelines.rings.works.consumer());
        let (copier, mut turns) = Copier::new(pipelines, loader);
        while let Some(work) = next_work(&mut works) {
            let blocks = warp::uniform_span(work.blocks);
            let (mut block, key) = (blocks.start + turns.turn, |block| block * KEYS + copier.looked_up_row());
            KeyPlace::prefetch(args, &work, key(block));
            copier.copy_queries(args, &work, &mut turns);
            while block < blocks.end {
                if let Some(throttle) = pipelines.rings.throttle.filter(|_| loader.is_multiple_of(4)) {
                    throttle.reach(&work, block);
                }
                let find = |tensor| BlockCopier::<1>::keys(args, 0).key_address(tensor, &work, key(block));
                let (address, rope) =
                    (find(args.k.rows), if rope::is_apart(args.rope.k) { find(args.rope.k) } else { 0 });
                block += CTAS;
                KeyPlace::prefetch(args, &work, key(block));
                copier.copy_keys(args, address != 0, address, rope, &mut turns);
            }
            turns.turn = block - blocks.end;
        }
    }

    fn load_by_tma(self, pipelines: Pipelines) {
        let Self { maps, args } = self;
        let (mut works, mut keys, mut values) =
            (pipelines.rings.works.consumer(), pipelines.rings.keys.producer(), pipelines.rings.values.producer());
        let half = rank();
        let key_loader = BlockLoader::keys(maps, args, pipelines.rings.keys_are_values);
        let value_loader = match args.v.storage {
            Storage::SameAsKeys if CTAS > 1 => BlockLoader::keys(maps, args, true),
            _ => BlockLoader::values(maps, args),
        };
        while let Some(work) = next_work(&mut works) {
            for block in work.blocks.start..work.blocks.end {
                if let Some(throttle) = pipelines.rings.throttle {
                    throttle.reach(&work, block);
                }
                key_loader.load_into(&mut keys, &work, CTAS * block + half);
                if !pipelines.rings.keys_are_values {
                    warp::sync();
                    value_loader.starting_at(half * ValueTile::SLABS).load_into(&mut values, &work, block);
                }
                warp::sync();
            }
        }
    }
}

/// The blocks that need no mask.
impl Masks for Span {
    fn are_needed(&self, block: u32) -> bool {
        !self.contains(block)
    }
}
