//! Matrices in a warp's registers: `ldmatrix`, `stmatrix` and `mma.sync`.

use super::memory::space;
use super::product::{K, accumulate, accumulator_cell, pair};
use super::types::Format;
use super::{Action, compute, effect};
use crate::fault::{Result, ensure};
use crate::machine::{Place, Reg, Registers, Use, each};
use crate::ptx::Decoder;

pub(super) fn transfer(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    d.require(&["m8n8", "b16"])?;
    let (loads, transposed, space) = (d.name == "ldmatrix", d.has("trans"), space(d));
    let (regs, address) = match loads {
        true => (d.destinations()?, d.address()?),
        false => d.address().and_then(|address| Ok((d.sources()?, address)))?,
    };
    ensure!(d.numbered("x") == Some(regs.len()) && regs.len() <= 4, Unsupported, "wrong number of registers");
    // Lane `l` holds elements 2 * (l % 4) and the next of row `l / 4`, or with `.trans` of that column.
    let cell = move |lane: usize, half: usize| {
        let (major, minor) = (lane / 4, lane % 4 * 2 + half);
        if transposed { (minor, major) } else { (major, minor) }
    };
    effect(move |cluster| {
        // A destination may be the register that holds the addresses.
        let mut places = [Place::Param(0); 32];
        for (lane, place) in places.iter_mut().enumerate().take(8 * regs.len()) {
            *place = Place::Shared(cluster.shared(space, address, lane, 16)?);
        }
        for (reg, places) in regs.iter().zip(places.as_chunks::<8>().0) {
            let mut matrix = [[[0u8; 2]; 8]; 8];
            if loads {
                for (row, place) in matrix.iter_mut().zip(places) {
                    cluster.load(*place, row.as_flattened_mut(), Use::Read)?;
                }
                let element = |(row, column): (usize, usize)| u32::from(u16::from_le_bytes(matrix[row][column]));
                *cluster.regs().row_mut(*reg) = each(|lane| element(cell(lane, 1)) << 16 | element(cell(lane, 0)));
            } else {
                for (lane, half) in (0..64).map(|at| (at / 2, at % 2)) {
                    let (row, column) = cell(lane, half);
                    matrix[row][column] = ((cluster.word(*reg, lane) >> (16 * half)) as u16).to_le_bytes();
                }
                for (row, place) in matrix.iter().zip(places) {
                    cluster.store(*place, row.as_flattened(), Use::Write)?;
                }
            }
        }
        Ok(())
    })
}

/// Takes `.f32` and the types of A and B.
pub(super) fn input_format(d: &mut Decoder) -> Result<Format> {
    d.require(&["f32"])?;
    let name = d.one_of(&["bf16", "f16"])?;
    d.require(&[name])?;
    Ok(if name == "f16" { Format::F16 } else { Format::Bf16 })
}

/// A warp's 16 rows of A, from four registers.
pub(super) fn a_fragment(regs: &Registers, a: &[Reg], format: Format) -> [[f32; K]; 16] {
    let mut rows = [[0.0; K]; 16];
    for (index, reg) in a.iter().enumerate() {
        for (lane, bits) in regs.row(*reg).iter().enumerate() {
            let (row, column) = accumulator_cell(lane, 2 * index);
            rows[row][column..column + 2].copy_from_slice(&pair(format, *bits));
        }
    }
    rows
}

/// 16 columns of a warp's rows of an A in e4m3, from the registers of its upper and its lower rows.
pub(super) fn e4m3_fragment(regs: &Registers, a: &[Reg]) -> [[f32; K]; 16] {
    let code = |row: usize, k: usize| regs.row(a[row / 8])[row % 8 * 4 + k / 4] >> (k % 4 * 8);
    std::array::from_fn(|row| std::array::from_fn(|k| Format::E4m3.decode(code(row, k))))
}

/// Sets a warp's accumulator `d` to `c`, or to zeros if that is empty, and has `add` add a product to each row.
pub(super) fn multiply<const N: usize>(regs: &mut Registers, d: &[Reg], c: &[Reg], add: impl Fn(usize, &mut [f32])) {
    let mut tile = [[0.0; N]; 16];
    for (index, reg) in c.iter().enumerate() {
        for (lane, bits) in regs.row(*reg).iter().enumerate() {
            let (row, column) = accumulator_cell(lane, index);
            tile[row][column] = f32::from_bits(*bits);
        }
    }
    tile.iter_mut().enumerate().for_each(|(row, sums)| add(row, &mut sums[..2 * d.len()]));
    for (index, reg) in d.iter().enumerate() {
        *regs.row_mut(*reg) = each(|lane| {
            let (row, column) = accumulator_cell(lane, index);
            Format::F32.encode(tile[row][column])
        });
    }
}

pub(super) fn mma(d: &mut Decoder) -> Result<Action> {
    d.aligned()?;
    d.require(&["m16n8k16", "row", "col", "f32"])?;
    let (format, result, a, b, c) = (input_format(d)?, d.destinations()?, d.sources()?, d.sources()?, d.sources()?);
    ensure!([result.len(), a.len(), b.len(), c.len()] == [4, 4, 2, 4], Unsupported, "wrong number of registers");
    compute(move |regs, _| {
        let mut block = [[0.0; 8]; K];
        for (index, reg) in b.iter().enumerate() {
            for (lane, bits) in regs.row(*reg).iter().enumerate() {
                let (k, n) = (8 * index + lane % 4 * 2, lane / 4);
                [block[k][n], block[k + 1][n]] = pair(format, *bits);
            }
        }
        let a = a_fragment(regs, &a, format);
        multiply::<8>(regs, &result, &c, |row, sums| accumulate(sums, &a[row], &[block]));
    })
}
