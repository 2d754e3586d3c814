//! Integer, bit and predicate arithmetic. Operands are extended to 64 bits, and results cut to their register.

use std::cmp::Ordering;

use super::{Action, Type, compute, unknown};
use crate::fault::{Result, ensure};
use crate::machine::{Row, each};
use crate::ptx::Decoder;

/// Decodes a destination and one source for each of `types`.
pub(super) fn lanewise<const N: usize>(
    d: &mut Decoder,
    types: [Type; N],
    operation: impl Fn([i64; N]) -> i64 + Send + Sync + 'static,
) -> Result<Action> {
    rowwise(d, &types, Box::new(move |rows| each(|lane| operation(std::array::from_fn(|at| rows[at][lane])))))
}

type Operation = Box<dyn Fn(&[Row<i64>]) -> Row<i64> + Send + Sync>;

fn rowwise(d: &mut Decoder, types: &[Type], operation: Operation) -> Result<Action> {
    let destination = d.destination()?;
    let sources = types.iter().map(|ty| Ok((d.source()?, *ty))).collect::<Result<Vec<_>>>()?;
    compute(move |regs, mask| {
        let row = |at: usize| regs.integers(sources[at].0, sources[at].1);
        let result = match sources.len() {
            1 => operation(&[row(0)]),
            2 => operation(&[row(0), row(1)]),
            3 => operation(&[row(0), row(1), row(2)]),
            _ => operation(&[row(0), row(1), row(2), row(3)]),
        };
        regs.set_integers(destination, &result, mask);
    })
}

pub(super) fn decode(d: &mut Decoder, ty: Type) -> Result<Action> {
    let less = move |a, b| ty.exact(a) < ty.exact(b);
    match d.name {
        "add" => lanewise(d, [ty; 2], |[a, b]| a.wrapping_add(b)),
        "sub" => lanewise(d, [ty; 2], |[a, b]| a.wrapping_sub(b)),
        "neg" => lanewise(d, [ty], |[a]| a.wrapping_neg()),
        "abs" => lanewise(d, [ty], |[a]| a.wrapping_abs()),
        "min" | "max" => {
            let (wants_less, floor) = (d.name == "min", if d.has("relu") { 0 } else { i64::MIN });
            lanewise(d, [ty; 2], move |[a, b]| floor.max(if less(a, b) == wants_less { a } else { b }))
        }
        "mul" | "mad" => multiply(d, ty),
        "dp2a" => {
            d.require(&["lo", "u32"])?;
            ensure!(ty == Type::U32, Unsupported, "only unsigned products are modelled");
            lanewise(d, [ty; 3], |[a, b, c]| (a & 0xFFFF) * (b & 0xFF) + (a >> 16) * (b >> 8 & 0xFF) + c)
        }
        // Division by zero gives a value that the ISA leaves open.
        "div" => lanewise(d, [ty; 2], move |[a, b]| ty.exact(a).checked_div(ty.exact(b)).unwrap_or(-1) as i64),
        "rem" => lanewise(d, [ty; 2], move |[a, b]| ty.exact(a).checked_rem(ty.exact(b)).unwrap_or(-1) as i64),
        "selp" => lanewise(d, [ty, ty, Type::PRED], |[a, b, p]| if p != 0 { a } else { b }),
        "setp" => {
            let holds = comparison(d)?;
            lanewise(d, [ty; 2], move |[a, b]| holds(Some(ty.exact(a).cmp(&ty.exact(b)))))
        }
        _ => bitwise(d, ty),
    }
}

/// Decodes the operator of `setp` into a test of how its operands compare, which is `None` if one is NaN.
pub(super) fn comparison(d: &mut Decoder) -> Result<impl Fn(Option<Ordering>) -> i64 + use<>> {
    // An operator's index has one bit for each outcome that it accepts: less, equal, greater, unordered.
    const OPERATORS: [&str; 15] =
        ["", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"];
    let accepted = d.modifier(|name| OPERATORS.iter().position(|known| *known == name)).ok_or_else(unknown)? as i64;
    Ok(move |order: Option<Ordering>| accepted >> order.map_or(3, |order| order as i8 + 1) & 1)
}

fn multiply(d: &mut Decoder, ty: Type) -> Result<Action> {
    let part = d.one_of(&["lo", "hi", "wide"])?;
    let addend = Type { bits: if part == "wide" { 2 * ty.bits } else { ty.bits }, ..ty };
    match (d.name, part) {
        ("mul", "hi") => lanewise(d, [ty; 2], move |[a, b]| (ty.exact(a).wrapping_mul(ty.exact(b)) >> ty.bits) as i64),
        ("mul", _) => lanewise(d, [ty; 2], |[a, b]| a.wrapping_mul(b)),
        (_, "hi") => Err(unknown()),
        _ => lanewise(d, [ty, ty, addend], |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
    }
}

/// A mask of the `count` lowest bits.
fn low_bits(count: i64) -> i64 {
    !(-1i64).unbounded_shl(count as u32)
}

fn bitwise(d: &mut Decoder, ty: Type) -> Result<Action> {
    let (word, width) = (Type::U32, i64::from(ty.bits));
    match d.name {
        "and" => lanewise(d, [ty; 2], |[a, b]| a & b),
        "or" => lanewise(d, [ty; 2], |[a, b]| a | b),
        "xor" => lanewise(d, [ty; 2], |[a, b]| a ^ b),
        "not" => lanewise(d, [ty], |[a]| !a),
        "shl" => lanewise(d, [ty, word], |[a, by]| a.unbounded_shl(by as u32)),
        "shr" if ty.signed() => lanewise(d, [ty, word], |[a, by]| a >> by.min(63)),
        "shr" => lanewise(d, [ty, word], |[a, by]| (a as u64).unbounded_shr(by as u32) as i64),
        "shf" => {
            let (left, wrap) = (d.one_of(&["l", "r"])? == "l", d.one_of(&["wrap", "clamp"])? == "wrap");
            lanewise(d, [word; 3], move |[low, high, by]| {
                let (both, by) = (high << 32 | low, if wrap { by & 31 } else { by.min(32) });
                if left { both << by >> 32 } else { both >> by }
            })
        }
        "popc" => lanewise(d, [ty], |[a]| a.count_ones().into()),
        "clz" => lanewise(d, [ty], move |[a]| i64::from(a.leading_zeros()) + width - 64),
        "brev" => lanewise(d, [ty], move |[a]| a.reverse_bits() >> (64 - width)),
        "bfe" => lanewise(d, [ty, word, word], move |[a, start, len]| match len & 255 {
            0 => 0,
            len => Type { bits: len.min(64) as u32, ..ty }.extend((ty.exact(a) >> (start & 255).min(64)) as i64),
        }),
        "bfi" => lanewise(d, [ty, ty, word, word], |[field, into, start, len]| {
            let placed = |bits: i64| bits.unbounded_shl(start as u32 & 255);
            into & !placed(low_bits(len & 255)) | placed(field & low_bits(len & 255))
        }),
        "prmt" => lanewise(d, [word; 3], |[low, high, selectors]| {
            (0..4).fold(0, |result, at| {
                let selector = selectors >> (4 * at);
                let byte = ((high << 32 | low) >> (8 * (selector & 7))) as i8;
                result | i64::from(if selector & 8 == 0 { byte } else { byte >> 7 } as u8) << (8 * at)
            })
        }),
        _ => Err(unknown()),
    }
}
