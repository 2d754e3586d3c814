//! Instructions by which the lanes of a warp exchange values.

use super::memory::operator;
use super::{Action, Together, compute, effect};
use crate::fault::{Result, ensure};
use crate::global::POISON;
use crate::machine::{Reg, each, lanes};
use crate::ptx::Decoder;

/// Takes `.sync` and the member mask, which is the last operand.
fn members(d: &mut Decoder) -> Result<Reg> {
    d.require(&["sync"])?;
    let members = d.source()?;
    d.together = Together::Members(members);
    Ok(members)
}

pub(super) fn shuffle(d: &mut Decoder) -> Result<Action> {
    d.require(&["b32"])?;
    // Given a lane, its operand and the first and last lanes of its segment: the source lane, if it is in range.
    let source: fn(i32, i32, i32, i32, i32) -> Option<i32> = match d.one_of(&["up", "down", "bfly", "idx"])? {
        "up" => |lane, by, _, _, bound| Some(lane - by).filter(|from| *from >= bound),
        "down" => |lane, by, _, _, bound| Some(lane + by).filter(|from| *from <= bound),
        "bfly" => |lane, by, _, _, bound| Some(lane ^ by).filter(|from| *from <= bound),
        _ => |_, index, first, inside, bound| Some(first | index & inside).filter(|from| *from <= bound),
    };
    let ((destination, in_range), value, operand, clamp) =
        (d.destination_pair()?, d.source()?, d.source()?, d.source()?);
    let members = members(d)?;
    compute(move |regs, mask| {
        let from = each(|lane| {
            let clamp = regs.row(clamp)[lane] as i32;
            let (first, inside) = (lane as i32 & clamp >> 8, !(clamp >> 8) & 31);
            source(lane as i32, regs.row(operand)[lane] as i32 & 31, first, inside, first | clamp & inside)
        });
        let values = each(|lane| {
            let from = from[lane].map_or(lane, |from| from as usize);
            if (mask & regs.row(members)[lane]) >> from & 1 == 1 { regs.row(value)[from] } else { POISON }
        });
        regs.set_row(destination, &values, mask);
        regs.set_row(in_range, &each(|lane| from[lane].is_some().into()), mask);
    })
}

pub(super) fn vote(d: &mut Decoder) -> Result<Action> {
    let count: fn(u32, u32) -> u32 = match d.one_of(&["all", "any", "ballot"])? {
        "all" => |ayes, voters| (ayes == voters).into(),
        "any" => |ayes, _| (ayes != 0).into(),
        _ => |ayes, _| ayes,
    };
    let (_, destination, predicate, members) = (d.ty()?, d.destination()?, d.predicate()?, members(d)?);
    compute(move |regs, mask| {
        let (ayes, members) = (regs.mask(predicate) & mask, *regs.row(members));
        regs.set_row(destination, &each(|lane| count(ayes & members[lane], mask & members[lane])), mask);
    })
}

pub(super) fn reduce(d: &mut Decoder) -> Result<Action> {
    let ty = d.ty()?;
    let (combine, destination, value, members) = (operator(d, ty)?, d.destination()?, d.source()?, members(d)?);
    compute(move |regs, mask| {
        let (values, members) = (regs.integers(value, ty), *regs.row(members));
        let over = |group| lanes(group).map(|lane| values[lane].into()).reduce(combine).unwrap_or(0) as u32;
        let all = over(mask);
        let results = each(|lane| if members[lane] & mask == mask { all } else { over(members[lane] & mask) });
        regs.set_row(destination, &results, mask);
    })
}

pub(super) fn elect(d: &mut Decoder) -> Result<Action> {
    let ((leader, elected), members) = (d.destination_pair()?, members(d)?);
    effect(move |cluster| {
        let mask = cluster.mask;
        ensure!(cluster.uniform(members)? as u32 & mask == mask, Diverged, "lanes outside the member mask take part");
        let first = mask.trailing_zeros();
        cluster.regs().set_row(leader, &[first; 32], mask);
        cluster.regs().set_row(elected, &each(|lane| (lane as u32 == first).into()), mask);
        Ok(())
    })
}
