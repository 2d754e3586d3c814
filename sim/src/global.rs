//! Global memory: allocations far apart, backed only where they are written.

use crate::fault::{Result, ensure, fault};

/// What fresh memory and registers hold: NaN as f32, f16, bf16 and e4m3, and far out of range as an index.
pub(crate) const POISON: u32 = 0x7FFF_7FFF;

const PAGE: usize = 1 << 14;
/// Each allocation has a region of the address space to itself.
const REGION_BITS: u32 = 36;
/// An allocation starts just under a multiple of 4 GiB, so that 32-bit pointer arithmetic goes wrong at once.
const START: u64 = (1 << 32) - 256;
const LARGEST: usize = 1 << 35;

enum Page {
    /// Nothing but this pair of bytes.
    Repeated([u8; 2]),
    Backed(Box<[u8]>),
}

struct Allocation {
    len: usize,
    pages: Vec<Page>,
}

#[derive(Default)]
pub(crate) struct Global {
    /// Regions are never reused, so that a stale pointer stays invalid.
    regions: Vec<Option<Allocation>>,
}

impl Global {
    pub fn alloc(&mut self, len: usize) -> Result<u64> {
        ensure!(len <= LARGEST, OutOfMemory, "{len} bytes exceed the largest allocation, {LARGEST}");
        let pages = (0..len.div_ceil(PAGE)).map(|_| Page::Repeated((POISON as u16).to_le_bytes())).collect();
        self.regions.push(Some(Allocation { len, pages }));
        Ok((self.regions.len() as u64) << REGION_BITS | START)
    }

    pub fn free(&mut self, address: u64) -> Result {
        let (region, offset) = self.locate(address, 0)?;
        ensure!(offset == 0, OutOfBounds, "{address:#x} is not the start of an allocation");
        self.regions[region] = None;
        Ok(())
    }

    /// The region that holds `len` bytes at `address`, and their offset in its allocation.
    fn locate(&self, address: u64, len: usize) -> Result<(usize, usize)> {
        let region = ((address >> REGION_BITS) as usize).wrapping_sub(1);
        let Some(Some(allocation)) = self.regions.get(region) else {
            return Err(fault!(OutOfBounds, "global address {address:#x} is in no allocation"));
        };
        let offset = (address % (1 << REGION_BITS)) as i64 - START as i64;
        let size = allocation.len;
        ensure!(
            offset >= 0 && (offset as usize).saturating_add(len) <= size,
            OutOfBounds,
            "{len} bytes at global address {address:#x} lie at offset {offset} of an allocation of {size} bytes"
        );
        Ok((region, offset as usize))
    }

    pub fn check(&self, address: u64, len: usize) -> Result {
        self.locate(address, len).map(drop)
    }

    pub fn read(&self, address: u64, mut into: &mut [u8]) -> Result {
        let (region, offset) = self.locate(address, into.len())?;
        let pages = self.regions[region].as_ref().map_or(&[][..], |allocation| &allocation.pages);
        for (page, start, len) in pieces(offset, into.len()) {
            let (piece, rest) = into.split_at_mut(len);
            match &pages[page] {
                Page::Backed(bytes) => piece.copy_from_slice(&bytes[start..start + len]),
                Page::Repeated(pair) => (start..).zip(piece).for_each(|(at, byte)| *byte = pair[at % 2]),
            }
            into = rest;
        }
        Ok(())
    }

    pub fn write(&mut self, address: u64, mut bytes: &[u8]) -> Result {
        let (pages, offset) = self.pages_mut(address, bytes.len())?;
        for (page, start, len) in pieces(offset, bytes.len()) {
            pages[page].backed()[start..start + len].copy_from_slice(&bytes[..len]);
            bytes = &bytes[len..];
        }
        Ok(())
    }

    pub fn fill(&mut self, address: u64, byte: u8, len: usize) -> Result {
        let (pages, offset) = self.pages_mut(address, len)?;
        for (page, start, len) in pieces(offset, len) {
            if len == PAGE {
                pages[page] = Page::Repeated([byte; 2]);
            } else {
                pages[page].backed()[start..start + len].fill(byte);
            }
        }
        Ok(())
    }

    fn pages_mut(&mut self, address: u64, len: usize) -> Result<(&mut [Page], usize)> {
        let (region, offset) = self.locate(address, len)?;
        Ok((self.regions[region].as_mut().map_or(&mut [][..], |allocation| &mut allocation.pages), offset))
    }
}

impl Page {
    fn backed(&mut self) -> &mut [u8] {
        match self {
            Page::Backed(bytes) => bytes,
            Page::Repeated(pair) => {
                *self = Page::Backed(pair.repeat(PAGE / 2).into());
                self.backed()
            }
        }
    }
}

/// Splits a range of an allocation into (page, start in the page, length).
fn pieces(mut offset: usize, len: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let end = offset + len;
    std::iter::from_fn(move || {
        let (page, start) = (offset / PAGE, offset % PAGE);
        let len = (PAGE - start).min(end - offset);
        offset += len;
        (len > 0).then_some((page, start, len))
    })
}
