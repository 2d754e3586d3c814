//! What a call takes beside tensors.

use std::cell::Cell;

use candle_core::Tensor;
use fmha::{AlibiSlopes, Mask, Problem};

thread_local! {
    static MAX_SMS: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Keeps the attention that `calls` launches on this thread to `max_sms` SMs, and so leaves the others to work on other
/// streams, such as communication. With 0, that attention fails.
pub fn with_max_sms<T>(max_sms: usize, calls: impl FnOnce() -> T) -> T {
    struct Restore(Option<usize>);

    impl Drop for Restore {
        fn drop(&mut self) {
            MAX_SMS.set(self.0);
        }
    }

    let _outer = Restore(MAX_SMS.replace(Some(max_sms)));
    calls()
}

/// The options of a call. As a custom operation it is [`flash_attn`](crate::flash_attn): `q.apply_op3(k, v, options)`.
#[derive(Debug, Clone)]
pub struct FlashAttn {
    /// The factor of the scores.
    pub softmax_scale: f32,
    /// f32, one for each query head.
    pub alibi_slopes: Option<Tensor>,
    /// The keys that a query sees before its own.
    pub window_size_left: Option<usize>,
    /// Those after it.
    pub window_size_right: Option<usize>,
    /// The bound of the scores. 0 means none too.
    pub softcap: Option<f32>,
}

impl FlashAttn {
    pub(crate) fn new(
        softmax_scale: f32,
        alibi_slopes: Option<&Tensor>,
        [window_size_left, window_size_right]: [Option<usize>; 2],
        softcap: Option<f32>,
    ) -> Self {
        Self { softmax_scale, alibi_slopes: alibi_slopes.cloned(), window_size_left, window_size_right, softcap }
    }

    pub(crate) fn apply(&self, problem: Problem) -> Problem {
        let &Self { softmax_scale, window_size_left, window_size_right, softcap, .. } = self;
        problem
            .scale(softmax_scale)
            .mask(mask(window_size_left, window_size_right))
            .softcap(softcap.filter(|&softcap| softcap != 0.0))
            .alibi_slopes(self.alibi_slopes.as_ref().map(|_| AlibiSlopes::PerHead))
            .max_sms(MAX_SMS.get())
    }
}

fn mask(left: Option<usize>, right: Option<usize>) -> Mask {
    match (left, right) {
        (None, None) => Mask::None,
        (None, Some(0)) => Mask::Causal,
        _ => Mask::Band { left: left.unwrap_or(usize::MAX), right: right.unwrap_or(usize::MAX) },
    }
}

#[cfg(test)]
mod tests {
    use fmha::{DType, Keys, Queries};

    use super::*;

    #[test]
    fn max_sms_holds_within_its_scope() {
        let problem = Problem::new(DType::Bf16, 1, 64, Queries::Dense { batch: 1, len: 1 }, Keys::Dense { len: 1 });
        let options = FlashAttn::new(1.0, None, [None; 2], None);
        let now = || options.apply(problem).max_sms;
        assert_eq!(with_max_sms(8, || [with_max_sms(2, now), now()]), [Some(2), Some(8)]);
        assert!(std::panic::catch_unwind(|| with_max_sms(8, || panic!())).is_err());
        assert_eq!(now(), None);
    }
}
