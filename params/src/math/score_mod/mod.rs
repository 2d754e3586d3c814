//! Score modifiers: what turns a dot product into a score. Each has a file here, and one in the kernels.

mod alibi;
mod bias;
mod sink_bias;
mod softcap;

pub use alibi::Alibi;
pub use bias::Bias;
pub use sink_bias::SinkBias;
pub use softcap::Softcap;

use crate::tensor::PerHead;

/// What a call does to its dot products, in the order of the fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
#[expect(missing_docs, reason = "each modifier is described by its type")]
pub struct ScoreMod {
    /// Multiplies the dot product.
    pub scale: f32,
    /// So does this, for FP8 keys: one value for each KV head. With FP8 products it is Q's scale, and K's joins it.
    pub head_scale: PerHead,
    pub softcap: Softcap,
    pub sink_bias: SinkBias,
    pub alibi: Alibi,
    pub bias: Bias,
}

impl ScoreMod {
    /// Whether it needs a pass over the scores. A plain scale does not: it rides on a multiplication of the softmax.
    pub fn is_active(&self) -> bool {
        let has_plain_scale = (1e-12..1e12).contains(&self.scale) && !self.head_scale.exists();
        let adds = self.sink_bias.is_active() || self.alibi.is_active() || self.bias.is_active();
        !has_plain_scale || self.softcap.is_active() || adds
    }

    /// Whether it is just one of a softcap, ALiBi and a staged bias, in a range where that can be folded into an exponent.
    pub fn can_fold(&self) -> bool {
        let given = [self.softcap.is_active(), self.alibi.is_active(), self.bias.is_active()];
        let foldable = [self.softcap.reach != 0.0, true, self.bias.staged_size != 0];
        let is_alone = !self.sink_bias.is_active() && !self.head_scale.exists();
        is_alone && self.scale.abs() < 1e12 && (0..3).any(|one| foldable[one] && given == [0, 1, 2].map(|at| at == one))
    }
}
