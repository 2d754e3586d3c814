//! `cap * tanh(score / cap)`.

/// `tanh(x) / x` as a polynomial in `x^2`, within 1.2e-6 of itself for `x` up to [`REACH`] in size.
const SERIES: [f32; 5] = [1.0, -0.333_275_82, 0.132_432_49, -0.049_446_933, 0.012_286_411];
const REACH: f32 = 0.8;

/// A smooth bound on the scores.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Softcap {
    /// 0 for none.
    pub cap: f32,
    /// `2 log2(e) / cap`. It may be subnormal, which the GPU's own reciprocal would flush to 0.
    pub inverse: f32,
    /// A capped score over its dot product, as a polynomial in that product's square. The constant term is first.
    pub series: [f32; 5],
    /// That holds for dot products below this in size. It is 0 where the coefficients would not fit `f32`.
    pub reach: f32,
}

impl Softcap {
    /// The bound `cap`, which is a positive normal number, on dot products times `scale`.
    pub fn new(cap: f32, scale: f32) -> Self {
        let (ratio, mut power) = (scale / cap, scale);
        let series = SERIES.map(|coefficient| {
            let term = coefficient * power;
            power *= ratio * ratio;
            term
        });
        let reach = if series.iter().all(|term| term.is_normal()) { REACH / ratio.abs() } else { 0.0 };
        Self { cap, inverse: 2.0 * core::f32::consts::LOG2_E / cap, series, reach }
    }

    /// Whether the call has one.
    pub fn is_active(self) -> bool {
        self.cap != 0.0
    }
}
