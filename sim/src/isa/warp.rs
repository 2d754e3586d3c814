//! Instructions by which the lanes of a warp exchange values.

use super::float::extreme;
use super::types::Format;
use super::{Action, Together, compute, effect, unknown};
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
    let mode = d.one_of(&["bfly", "idx", "up"])?;
    let (butterfly, up) = (mode == "bfly", mode == "up");
    let ((destination, in_range), value, operand, clamp) =
        (d.destination_pair()?, d.source()?, d.source()?, d.source()?);
    let members = members(d)?;
    compute(move |regs, mask| {
        let from = each(|lane| {
            let (operand, clamp) = (regs.row(operand)[lane] as usize & 31, regs.row(clamp)[lane] as usize);
            // The lane's segment starts at `first`, and `inside` has the bits that number its lanes.
            let (first, inside) = (lane & clamp >> 8, !(clamp >> 8) & 31);
            if up {
                return lane.checked_sub(operand).filter(|&from| from >= first | clamp & inside);
            }
            let from = if butterfly { lane ^ operand } else { first | operand & inside };
            (from <= first | clamp & inside).then_some(from)
        });
        let values = each(|lane| {
            let from = from[lane].unwrap_or(lane);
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

/// Takes the operation and type of a reduction or an atomic on words.
pub(super) fn combiner(d: &mut Decoder) -> Result<Box<dyn Fn(u32, u32) -> u32 + Send + Sync>> {
    let (name, ty) = (d.one_of(&["add", "min", "max"])?, d.one_of(&["u32", "s32", "f32"])?);
    Ok(match (name, ty) {
        ("add", "f32") => return Err(unknown()),
        ("add", _) => Box::new(u32::wrapping_add),
        ("min", "u32") => Box::new(u32::min),
        ("max", "u32") => Box::new(u32::max),
        ("min", "s32") => Box::new(|a, b| (a as i32).min(b as i32) as u32),
        ("max", "s32") => Box::new(|a, b| (a as i32).max(b as i32) as u32),
        _ => {
            let best = extreme(if name == "max" { 1.0 } else { -1.0 }, d.has("NaN"));
            Box::new(move |a, b| Format::F32.encode(best(f32::from_bits(a), f32::from_bits(b))))
        }
    })
}

pub(super) fn reduce(d: &mut Decoder) -> Result<Action> {
    let combine = combiner(d)?;
    let (destination, value, members) = (d.destination()?, d.source()?, members(d)?);
    compute(move |regs, mask| {
        let (values, members) = (*regs.row(value), *regs.row(members));
        let over = |group| lanes(group).map(|lane| values[lane]).reduce(&combine).unwrap_or(POISON);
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
