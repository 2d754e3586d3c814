//! What the roles ask of dense and of sparse KV.

use fmha_params::attention::{Args, AttentionCall, SparseArgs};
use fmha_params::kv::tma::Maps;
use fmha_params::pipeline::{Row, Work};

use super::config::{Output, Scores};
use super::stage::{Filler, Side, Stage};
use super::thread::Thread;
use crate::pipeline::work::SharedWork;

/// The kernel's parameters, with all that depends on where the keys come from.
pub trait KvSource: Copy {
    /// The arrivals that load one side of a stage.
    const LOAD_ARRIVALS: u32;

    /// What the QK warps keep of a tile's mask.
    type Masks;

    fn maps(&self) -> &Maps;

    fn call(&self) -> &impl AttentionCall;

    /// See [`SparseArgs::as_plain_decode`].
    fn as_plain_decode(self) -> Option<SparseArgs> {
        None
    }

    fn args(&self) -> &Args {
        self.call().args()
    }

    /// Loads item `index` of those that follow a tile's Q.
    fn load(self, work: SharedWork, index: u32, filler: Filler);

    /// Waits for a side of a block of K or V.
    fn wait_for_keys(self, stage: Stage, side: Side);

    fn masks(self, work: SharedWork) -> Self::Masks;

    /// Whether every row sees all of a block.
    fn is_unmasked(self, masks: &Self::Masks, block: u32, keys: Stage) -> bool;

    /// Whether a block that is not wholly seen takes the call's mask.
    fn needs_mask(self) -> bool {
        true
    }

    /// Hides the scores of the keys that do not exist.
    fn hide_missing(self, _scores: &mut Scores, _keys: Stage, _thread: Thread) {}

    /// How many CTAs share the loads of K and V.
    fn ctas(self) -> u32 {
        1
    }

    /// Whether a block is two items, K and then V.
    fn has_own_values(self) -> bool {
        false
    }

    /// Whether any block may have to be dequantised.
    fn has_fp8(self) -> bool;

    /// Starts on its way to L2 what [`load`](Self::load) will look up for a tile.
    fn prefetch_lists(self, _work: &Work) {}

    /// Does for a side of an item that is no block what [`load`](Self::load) does, but for the last arrival.
    fn announce_no_keys(self, filler: Filler, side: Side);

    /// Makes a side of a stage 16-bit, an item before the QK warps need it.
    fn dequantise(self, stage: Stage, side: Side, thread: Thread);

    /// Changes a finished output before it is normalised.
    fn conclude(self, _output: &mut Output, _work: SharedWork, _side: Side, _thread: Thread) {}

    /// The thread's two rows of the tile, which are the same for thread `t` of each warpgroup.
    fn rows(self, thread: Thread) -> [Row; 2] {
        thread.rows().map(|row| Row::new(&self.args().schedule, 0, row))
    }
}
