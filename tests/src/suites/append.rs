//! The kernels that write new rows into a cache. Every byte of the cache must be the reference's.

use fmha::Operand::{K, KScale, NewK, NewKRope, NewV, Out, Slots, VScale, X};
use fmha::{Append, DType, Format, NormRope, RowTransform, reference};
use rand::RngExt;
use rand::seq::SliceRandom;

use super::norm_rope::{ROPE_ROWS, draw_transform, fill_transform, with_inputs};
use crate::harness::{Data, Draw, Image, Outcome, Strides, Suite, Target, ensure, for_random, noting, rng, same_bits};

/// The records that a transformed row can become, with their channels.
pub const RECORDS: [(&str, Format, usize); 7] = [
    ("584_bytes", Format::Fp8V4, 512),
    ("132_bytes", Format::Fp8Index, 128),
    ("68_bytes", Format::Fp4Index, 128),
    ("528_bytes", Format::Fp8V41, 512),
    ("288_bytes", Format::Fp4V41, 512),
    ("528_bytes_interleaved", Format::Fp8V41Interleaved, 512),
    ("288_bytes_interleaved", Format::Fp4V41Interleaved, 512),
];

/// Those of a cache.
const STRIDES: [Strides; 6] = [
    Strides::Packed,
    Strides::Padded,
    Strides::HeadMajor(1),
    Strides::Fused,
    Strides::Interleaved { head_major: false },
    Strides::Interleaved { head_major: true },
];

#[derive(Debug)]
pub struct AppendCase {
    pub append: Append,
    strides: Strides,
    seed: u64,
}

impl AppendCase {
    /// Twenty rows, for three pages of 13.
    pub fn new(dtype: DType, format: Format) -> Self {
        let (kv_heads, head_dim) = match format {
            Format::Fp8V32 => (1, 576),
            _ => RECORDS.iter().find(|record| record.1 == format).map_or((3, 128), |record| (1, record.2)),
        };
        let append = Append::new(dtype, 20, kv_heads, head_dim, 3, 13).format(format);
        Self { append, strides: Strides::Packed, seed: 0 }
    }
}

pub fn register(suite: &mut Suite) {
    for (name, format) in [("plain", Format::Plain), ("fp8", Format::Fp8)] {
        suite.test(name, move |target| check(target, &AppendCase::new(DType::Bf16, format)));
    }
    for (name, format, _) in RECORDS.into_iter().chain([("656_bytes", Format::Fp8V32, 576)]) {
        suite.test(name, move |target| check(target, &AppendCase::new(DType::Bf16, format)));
    }
    suite.test("with_norm_and_rope", |target| {
        let case = AppendCase::new(DType::Bf16, Format::Fp8V4);
        check(target, &AppendCase { append: case.append.transform(RowTransform::new(ROPE_ROWS).weight(true)), ..case })
    });
    suite.test("four_tokens_to_a_warp", |target| {
        let (tokens, transform) = (target.sized(16_001, 501), RowTransform::new(ROPE_ROWS).weight(true));
        let append = Append::new(DType::Bf16, tokens, 1, 512, tokens.div_ceil(64), 64).format(Format::Fp8V4);
        check(target, &AppendCase { append: append.transform(transform), strides: Strides::Packed, seed: 0 })
    });
    suite.test("strides", |target| {
        let case = |strides| AppendCase { strides, ..AppendCase::new(DType::Bf16, Format::Plain) };
        STRIDES.into_iter().try_for_each(|strides| check(target, &case(strides)))
    });
    suite.test("two_tensors", |target| {
        let append = Append::new(DType::Bf16, 20, 1, 576, 3, 13).k_as_v(true).k_rope(true);
        let case = |format, strides| AppendCase { append: append.format(format), strides, seed: 0 };
        check(target, &case(Format::Fp8, Strides::Packed))?;
        STRIDES.into_iter().try_for_each(|strides| check(target, &case(Format::Plain, strides)))
    });
    suite.test("i64_slots_do_not_wrap", i64_slots);
    suite.test("every_quotient", every_quotient);
    suite.test("index_keys_lie_where_readers_look", index_keys);
    suite.test("random", |target| for_random(target, target.sized(300, 30), cache, check));
    suite.test("random_pools", |target| for_random(target, target.sized(300, 30), pool, check));
}

fn cache(draw: &mut Draw) -> AppendCase {
    let mut case = AppendCase::new(draw.pick(&[DType::Bf16, DType::F16]), draw.pick(&[Format::Plain, Format::Fp8]));
    let step = if case.append.format == Format::Fp8 { 16 } else { 8 };
    let any = step * draw.number(1..=512 / step);
    (case.append.head_dim, case.append.v_dim) =
        draw.pick(&[(any, any), (any, any), (192, 128), (512, 512), (576, 512)]);
    (case.append.kv_heads, case.append.k_as_v) = (draw.magnitude(9), draw.one_in(4));
    if case.append.head_dim == 576 && draw.one_in(2) {
        case.append = case.append.k_as_v(true).k_rope(true);
    }
    geometry(draw, case)
}

fn pool(draw: &mut Draw) -> AppendCase {
    let formats = [&RECORDS.map(|record| record.1)[..], &[Format::Fp8V32, Format::Plain]].concat();
    let mut case = AppendCase::new(DType::Bf16, draw.pick(&formats));
    let Append { format, head_dim, .. } = case.append;
    if format == Format::Plain || (format != Format::Fp8V32 && draw.one_in(2)) {
        case.append = case.append.k_as_v(true).transform(draw_transform(draw, head_dim));
    }
    case.append.pow2_scale = !matches!(format, Format::Fp8Index | Format::Fp4Index) || draw.one_in(2);
    geometry(draw, case)
}

fn geometry(draw: &mut Draw, AppendCase { mut append, .. }: AppendCase) -> AppendCase {
    (append.tokens, append.pages, append.page_size) = (draw.magnitude(200), draw.magnitude(9), draw.magnitude(70));
    append.slots_dtype = draw.pick(&[DType::I32, DType::I64]);
    AppendCase { append, strides: draw.pick(&STRIDES), seed: draw.seed }
}

pub fn check(target: &Target, case: &AppendCase) -> Outcome {
    let (append, mut rng) = (case.append.arch(target.arch), rng(case.seed));
    let mut image = Image::new(&append.layouts()?, case.strides, false);
    let capacity = (append.pages * append.page_size) as i32;
    let mut slots: Vec<_> = (0..capacity).chain([-1, capacity, i32::MIN, i32::MAX]).collect();
    slots.resize(slots.len().max(append.tokens), -1);
    slots.shuffle(&mut rng);
    slots.truncate(append.tokens);
    if append.slots_dtype == DType::I64 {
        let widen = |slot| i64::from(slot) + [1 << 32, -1 << 32, i64::MIN / 2, 0][rng.random_range(0..12).min(3)];
        image.set_wide_ints(Slots, &[], &slots.into_iter().map(widen).collect::<Vec<_>>());
    } else {
        image.set_ints(Slots, &[], &slots);
    }

    for (new, scale) in [(NewK, KScale), (NewV, VScale), (NewKRope, KScale)] {
        for index in image.has(new).then(|| image.rows(new)).into_iter().flatten() {
            // Rows of zeros, rows under the least scale, rows that saturate, and both ends of bf16's range.
            let size = [1.0, 0.1, 0.0, 1e-5, 1.0, 3000.0, 1e-39, 5e37][(index[0] + index[1]) % 8];
            let mut row = Data::Normal.row(case.seed, new, [0, index[0], index[1]], image.layout(new).shape()[2]);
            row[3] = [row[3], row[3], f32::INFINITY, f32::NAN, f32::NEG_INFINITY][index[0] % 5];
            image.set(new, &index, &row.iter().map(|value| value * size).collect::<Vec<_>>());
        }
        if image.has(scale) {
            image.set(scale, &[], &(0..append.kv_heads).map(|_| rng.random_range(0.01..2.0)).collect::<Vec<_>>());
        }
    }
    against_reference(target, case, append, image)
}

/// With a transform, the reference starts from the rows of the device's own `norm_rope`, whose suite checks those.
fn against_reference(target: &Target, case: &AppendCase, append: Append, mut image: Image) -> Outcome {
    if append.transform.is_some() {
        fill_transform(&mut image, case.seed);
    }
    let result = target.run(case, &append.plan(&target.device)?, &image)?;
    let plain = append.transform(None);
    if let Some(transform) = append.transform {
        let norm_rope = NormRope::new(append.tokens, append.kv_heads, append.head_dim, transform).arch(target.arch);
        let inputs = with_inputs(&norm_rope.layouts()?, case.strides, &image, |it| if it == X { NewK } else { it });
        let rows = target.run(case, &norm_rope.plan(&target.device)?, &inputs)?;
        let before = with_inputs(&plain.layouts()?, case.strides, &rows, |it| if it == NewK { Out } else { it });
        let slots = image.bits(Slots);
        image = before;
        image.bytes_mut(Slots, &[]).copy_from_slice(&slots);
    }
    reference::append(&plain, image.tensors())?;
    noting(same_bits(&result, &image), || format!("against the reference\n{case:?}"))
}

/// The lower half of each slot but the first names a row of the cache, or is negative. Both kernels must skip those.
fn i64_slots(target: &Target) -> Outcome {
    let slots = [1, 1 << 32, (1 << 32) + 2, 3 - (1 << 32), i64::MIN, 1 << 31, -1, i64::MAX];
    for format in [Format::Plain, Format::Fp8Index] {
        let append = Append::new(DType::Bf16, slots.len(), 1, 128, 4, 1).k_as_v(true).format(format);
        let append = append.slots_dtype(DType::I64).arch(target.arch);
        let mut image = Image::new(&append.layouts()?, Strides::Packed, false);
        image.fill(NewK, |_| 1.0);
        image.set_wide_ints(Slots, &[], &slots);
        let result = target.run(&append, &append.plan(&target.device)?, &image)?;
        let written = [0, 1, 2, 3].map(|page| result.row(K, &[page]) != image.row(K, &[page]));
        ensure!(written == [false, true, false, false], "of the slots in {format:?}, these were written: {written:?}");
    }
    Ok(())
}

/// Under each mantissa of a group's largest value, every other mantissa at several exponents. So every tie is met.
fn every_quotient(target: &Target) -> Outcome {
    let value = |n: usize| f32::from_bits((0x3F80 + n as u32 % 128) << 16);
    for (format, dim, group) in [(Format::Fp8Index, 128, 128), (Format::Fp4Index, 128, 32), (Format::Fp4V41, 512, 16)] {
        let exponents: &[i32] = if format == Format::Fp8Index { &[1, 2, 15, 16, 17, 18, 19] } else { &[1, 2, 3, 4, 5] };
        let mut values = Vec::new();
        for largest in (0..128).map(value) {
            let others = exponents.iter().flat_map(|&by| (0..128).map(move |n| -value(n) * 2_f32.powi(1 - by)));
            for others in others.filter(|other| -other <= largest).collect::<Vec<_>>().chunks(group - 1) {
                values.extend([largest].iter().chain(others));
                values.resize(values.len().next_multiple_of(group), -0.0);
            }
        }
        values.resize(values.len().next_multiple_of(dim), 0.0);
        let tokens = values.len() / dim;
        let append = Append::new(DType::Bf16, tokens, 1, dim, 1, tokens).format(format).pow2_scale(dim == 512);
        let mut image = Image::new(&append.layouts()?, Strides::Packed, false);
        image.set(NewK, &[], &values);
        image.set_ints(Slots, &[], &(0..tokens as i32).collect::<Vec<_>>());
        let case = AppendCase { append, strides: Strides::Packed, seed: 0 };
        against_reference(target, &case, append.arch(target.arch), image)?;
    }
    Ok(())
}

/// A writer and a reader that differ on the layout go unseen while every key is chosen, so these bytes are spelt out.
fn index_keys(target: &Target) -> Outcome {
    const PAGES: [usize; 4] = [2, 0, 3, 1];
    let append = Append::new(DType::Bf16, 200, 1, 128, 4, 64).format(Format::Fp8Index).arch(target.arch);
    let mut image = Image::new(&append.layouts()?, Strides::Packed, false);
    image.fill(NewK, |_| 0.0);
    for key in 0..200 {
        image.set(NewK, &[key], &[if key == 133 { 2.0 } else { 1.0 }]);
        image.set_ints(Slots, &[key], &[(PAGES[key / 64] * 64 + key % 64) as i32]);
    }
    let pool = target.run(&append, &append.plan(&target.device)?, &image)?.bits(K);
    let page = &pool[PAGES[2] * 64 * 132..];
    let found = (page[640], [8208, 8212].map(|at| f32::from_le_bytes(page[at..].as_chunks().0[0])));
    ensure!(
        found == (0x78, [1.0 / 256.0, 1.0 / 128.0]),
        "the code of key 133 and the scales of 132 and 133 are {found:?}"
    );
    Ok(())
}
