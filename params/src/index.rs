//! Ranges of indices, and division that suits a GPU.

/// The most keys that one sequence may have.
pub const MAX_KEYS: u32 = 1 << 24;

/// The quotient and the remainder, for a `divisor` that a plan has made positive. `/` would check it for zero, and
/// that way out of a loop keeps the assembler from seeing that a warp stays together.
pub fn divide(dividend: u32, divisor: u32) -> (u32, u32) {
    let divisor = divisor.max(1);
    (dividend / divisor, dividend % divisor)
}

/// A half-open range of indices. Unlike `Range` it is `Copy` and has a fixed layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first index.
    pub start: u32,
    /// One past the last index; never below `start`.
    pub end: u32,
}

impl Span {
    /// Every index but the very last.
    pub const ALL: Self = Self { start: 0, end: u32::MAX };

    /// The indices from `start` up to `end`, or none if `end` comes first.
    pub fn new(start: u32, end: u32) -> Self {
        Self { start, end: end.max(start) }
    }

    /// How many indices it holds.
    pub fn len(self) -> u32 {
        self.end - self.start
    }

    /// Whether it holds none.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// Whether it holds `index`.
    pub fn contains(self, index: u32) -> bool {
        index.wrapping_sub(self.start) < self.len()
    }

    /// The blocks of `size` indices that it touches, and at least one.
    pub fn blocks(self, size: u32) -> Self {
        Self::new(self.start / size, self.end.div_ceil(size).max(self.start / size + 1))
    }

    /// How many of the `count` indices from `first` on it holds.
    pub fn overlap(self, first: u32, count: u32) -> u32 {
        Self::new(self.start.max(first), self.end.min(first + count)).len()
    }
}

/// Divides numbers below 2^31 with one multiplication.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// `value` is at least 1 and below 2^31.
    pub fn new(value: u32) -> Self {
        let shift = value.next_power_of_two().ilog2();
        Self { value, multiplier: (1u64 << (31 + shift)).div_ceil(u64::from(value)) as u32, shift }
    }

    /// The number that it divides by.
    pub fn value(self) -> u32 {
        self.value
    }

    /// The quotient and the remainder. For a larger `number` they are meaningless.
    pub fn divide(self, number: u32) -> [u32; 2] {
        let quotient = ((u64::from(number << 1) * u64::from(self.multiplier)) >> 32) as u32 >> self.shift;
        [quotient, number.wrapping_sub(quotient.wrapping_mul(self.value))]
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn a_divisor_is_exact_next_to_its_multiples() {
        let most = i32::MAX as u32;
        for value in (1..600).chain([65_535, 65_537, (1 << 30) - 1, 1 << 30, (1 << 30) + 1, most]) {
            let multiples = [0, value, most / 2 / value * value, most / value * value];
            for number in multiples.into_iter().flat_map(|n| [n.saturating_sub(1), n, most.min(n + 1), most]) {
                assert_eq!(Divisor::new(value).divide(number), [number / value, number % value]);
            }
        }
    }
}
