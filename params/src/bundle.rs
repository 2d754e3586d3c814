//! The file in which one form, cubin or PTX, of an architecture's kernels ships.
//!
//! A *field* is some bytes after their `u32` little-endian length, and a bundle is two fields for each [`Record`].

use core::fmt::{self, Write};

/// Some kernels of one family. They share much code, and so are compressed together.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// A field with the name of each entry point.
    pub names: &'a [u8],
    /// An lzip stream that holds a field with the code of each. PTX has its [`Registers`] relative.
    pub frame: &'a [u8],
}

impl<'a> Record<'a> {
    /// Its bytes in a bundle.
    pub fn bytes(self) -> impl Iterator<Item = u8> + 'a {
        field(self.names).chain(field(self.frame))
    }
}

/// The records of `bundle`, up to its end or to a record that is cut short.
pub fn records(bundle: &[u8]) -> impl Iterator<Item = Record<'_>> {
    let mut fields = fields(bundle);
    core::iter::from_fn(move || Some(Record { names: fields.next()?, frame: fields.next()? }))
}

/// The field that holds `bytes`.
pub fn field(bytes: &[u8]) -> impl Iterator<Item = u8> + '_ {
    (bytes.len() as u32).to_le_bytes().into_iter().chain(bytes.iter().copied())
}

/// What each field of `bytes` holds, up to their end or to a field that is cut short.
pub fn fields(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    core::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk()?;
        let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        bytes = rest;
        Some(field)
    })
}

/// How PTX numbers its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registers {
    /// As its readers need them.
    Absolute,
    /// Counted from the last register of that type that was the first in its line. Unrolled code then repeats itself, and
    /// compresses to a third less.
    Relative,
}

impl Registers {
    /// Writes `ptx`, which has the other numbering, in this one.
    pub fn renumber(self, ptx: &str, out: &mut impl Write) -> fmt::Result {
        // Types that share a place only compress worse.
        let mut origins = [0_i64; 64];
        for line in ptx.split_inclusive('\n') {
            let mut parts = line.split('%');
            out.write_str(parts.next().unwrap_or_default())?;
            for (index, part) in parts.enumerate() {
                let (name, rest) = part.split_at(part.bytes().take_while(u8::is_ascii_lowercase).count());
                let (digits, rest) =
                    rest.split_at(rest.bytes().take_while(|&it| it == b'-' || it.is_ascii_digit()).count());
                let Ok(number) = digits.parse::<i32>().map(i64::from) else {
                    write!(out, "%{part}")?;
                    continue;
                };
                let origin = &mut origins[name.bytes().map(usize::from).sum::<usize>() % 64];
                let (absolute, renumbered) = match self {
                    Self::Absolute => (*origin + number, *origin + number),
                    Self::Relative => (number, number - *origin),
                };
                if index == 0 {
                    *origin = absolute;
                }
                write!(out, "%{name}{renumbered}{rest}")?;
            }
        }
        Ok(())
    }
}
