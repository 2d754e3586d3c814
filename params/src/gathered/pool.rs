//! From a slot to the bytes of its row.

use crate::args::{Memory, Rows};

/// How a pool stores a row. The FP8 formats keep their last 64 channels in bf16.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// 16-bit channels.
    #[default]
    Plain,
    /// 448 e4m3 channels and the bf16 ones. A biased exponent for each 64 lies after the page's last row.
    V4,
    /// 512 e4m3 channels, an `f32` scale for each 128, and the bf16 ones.
    V32,
}

impl Format {
    /// The channels in e4m3, with which a row starts.
    pub const fn quantised(self) -> u32 {
        match self {
            Self::Plain => 0,
            Self::V4 => 448,
            Self::V32 => 512,
        }
    }

    /// Where the bf16 channels lie in a row of an FP8 format.
    pub const fn rope_offset(self) -> u32 {
        self.quantised() + if matches!(self, Self::V32) { 16 } else { 0 }
    }

    /// The contiguous bytes of a row of an FP8 format.
    pub const fn row_bytes(self) -> u32 {
        self.rope_offset() + 128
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

/// A pool of rows, and the tensors that select from it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    /// `[page, row]`.
    pub rows: Rows,
    /// Each token's list of slots, or each sequence's list of pages.
    pub table: Rows,
    /// An optional `i32` for each token: how much of its list counts.
    pub lens: Rows,
    /// The entries that a row of `table` has room for.
    pub capacity: u32,
    /// Pages in the pool.
    pub pages: u32,
    /// Rows in a page.
    pub page_size: Divisor,
    /// How they are stored.
    pub format: Format,
}

/// Where a row lies. Unless it `exists`, its addresses are the first slot's, which an empty pool lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Whether it lies in the pool.
    pub exists: bool,
    /// Its first channel, aligned to 16 bytes.
    pub channels: u64,
    /// Its scales: 8 aligned bytes in [`Format::V4`], and 16 in [`Format::V32`].
    pub scales: u64,
}

impl Pool {
    /// How many entries of a token's list count.
    pub fn listed(&self, outer: u32, token: u32, memory: impl Memory) -> u32 {
        if self.lens.exists() {
            memory.read_clamped(self.lens.at(outer, token, 0), 0, self.capacity)
        } else {
            self.capacity
        }
    }

    /// The place of `slot`, which may be any value.
    pub fn slot(&self, slot: u32) -> Place {
        let [page, row] = self.page_size.divide(slot);
        self.place(if slot <= i32::MAX as u32 { page } else { u32::MAX }, row)
    }

    /// The place of a `row` of `page`. The page may be any value.
    pub fn place(&self, page: u32, row: u32) -> Place {
        let exists = page < self.pages;
        let (page, row) = if exists { (page, row) } else { (0, 0) };
        let channels = self.rows.at(page, row, 0);
        let scales = match self.format {
            Format::V4 => {
                let rows = u64::from(self.page_size.value()) * u64::from(Format::V4.row_bytes());
                self.rows.at(page, 0, 0) + rows + 8 * u64::from(row)
            }
            _ => channels + u64::from(Format::V32.quantised()),
        };
        Place { exists, channels, scales }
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
