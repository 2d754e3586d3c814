//! Random problems that draw all features together.

use fmha::{AlibiSlopes, DType, Format, Keys, Mask, Queries, SinkBias};

use crate::harness::{Case, Data, Draw, Hidden, Lengths, Ranges, Strides, Suite, Target, for_random};

pub fn register(suite: &mut Suite) {
    suite.test("attention", |target| {
        for_random(
            target,
            target.sized(2000, 40),
            |draw| attention(draw, target),
            |target, case| target.check(case).map(drop),
        )
    });
    suite.test("sparse", |target| {
        for_random(
            target,
            target.sized(500, 16),
            |draw| sparse(draw, target),
            |target, case| target.check(case).map(drop),
        )
    });
}

/// Dense, ragged or paged keys.
pub fn attention(draw: &mut Draw, target: &Target) -> Case {
    let fp8 = draw.one_in(4);
    let (any_dim, any_wide) = (8 * draw.number(1..=32), 8 * draw.number(33..=63));
    let head_dim = draw.pick(&[64, 64, 128, 128, 192, 256, any_dim, any_dim, any_dim, any_wide, 512, 576]);
    let head_dim = if fp8 { head_dim.next_multiple_of(16) } else { head_dim };
    let any_group = draw.number(1..=140);
    let group = draw.pick(&[1, 1, 1, 2, 4, 5, 6, 7, 8, 16, 64, any_group]);
    // Tiles that are all alike have schedules of their own, which independent draws would seldom reach.
    let regular = draw.one_in(8);
    let source = if regular { 0 } else { draw.number(0..=4) };
    let any_page = draw.number(1..=300);
    let page_size = draw.pick(&[64, 16, 1, 2, 8, 32, 128, 256, any_page, any_page]);

    let most_kv_heads = draw.pick(&[1, 2, 2, 3, 8]).min(1024 / group);
    let (mut lengths, kv_heads) = sequences(draw, target, head_dim, group, most_kv_heads);
    if regular {
        lengths = vec![lengths[lengths.len() / 2]; lengths.len()];
    }
    let heads = group * kv_heads;
    let mut case = match source {
        0 | 1 => Case::dense(&lengths, heads, head_dim),
        2 => Case::ragged(&lengths, heads, head_dim),
        _ => Case::paged(&lengths, heads, head_dim, page_size),
    };
    let mask = if regular { Mask::None } else { mask(draw, &lengths) };
    let bias = draw.pick(&[None, Some(SinkBias::PerHead), Some(SinkBias::Shared)]);
    let k_as_v = draw.one_in(if head_dim > 256 { 2 } else { 6 });
    case.problem = (case.problem.kv_heads(kv_heads).mask(mask).k_as_v(k_as_v))
        .sink_bias(bias.filter(|_| matches!(mask, Mask::Segmented { .. })))
        .transposed_v(draw.one_in(3) && source < 2 && !k_as_v)
        .format(if fp8 { Format::Fp8 } else { Format::Plain });
    if draw.one_in(2) && head_dim == 192 {
        case.problem.v_dim = 128;
    }
    if !regular {
        loosen(draw, &mut case);
    }
    let dtype = draw.pick(&[DType::Bf16, DType::F16]);
    let case = options(draw, case.dtype(dtype));
    let case = if draw.one_in(2) && fp8 { case.dtype(DType::Bf16).fp8_products() } else { case };
    let [q_rope, k_rope] = [(); 2].map(|()| draw.one_in(2) && head_dim == 576);
    let case = case.with(|problem| problem.q_rope(q_rope).k_rope(k_rope && k_as_v));
    let case =
        draw.pick(&[None, None, None, Some(false), Some(false), Some(true)]).into_iter().fold(case, Case::page_lists);
    if matches!(mask, Mask::Segmented { .. }) || !draw.one_in(2) { case } else { modifiers(draw, case) }
}

/// Any of `chunk`, `key_ranges`, ALiBi and a bias.
pub fn modifiers(draw: &mut Draw, mut case: Case) -> Case {
    let most = case.lengths.iter().map(|lengths| lengths.1).max().unwrap_or(0) + 2;
    let [chunk, document] = [(); 2].map(|()| if draw.one_in(2) { draw.magnitude(most) } else { draw.length(1..=most) });
    case.problem.chunk = draw.one_in(3).then_some(chunk);
    case.problem.alibi_slopes =
        draw.pick(&[None, None, None, Some(AlibiSlopes::PerHead), Some(AlibiSlopes::PerSequence)]);
    if draw.one_in(2) {
        use Ranges::*;
        case = case.key_ranges(draw.pick(&[
            Documents(document),
            PaddedDocuments(document),
            Trimmed,
            Scattered,
            Senseless,
        ]));
    }
    if draw.one_in(2) {
        let dtype = draw.pick(&[case.problem.dtype, DType::Bool, DType::F32]);
        let (whole, hidden) =
            ([(); 3].map(|()| !draw.one_in(3)), [Hidden::Nothing, Hidden::Scattered, Hidden::Columns]);
        case = case.bias(dtype, whole, draw.pick(&hidden));
        if let (Some(bias), Keys::Ragged { .. } | Keys::Paged { .. }) = (&mut case.problem.bias, case.problem.keys) {
            let aligned = bias.keys.next_multiple_of(16);
            bias.keys = draw.pick(&[bias.keys, aligned, aligned, bias.keys * 2 / 3]);
        }
    }
    case
}

/// Lists of slots or of logical indices, or a window: alone, beside compressed entries or beside a list.
pub fn sparse(draw: &mut Draw, target: &Target) -> Case {
    let any_dim = 8 * draw.number(1..=63);
    let head_dim = draw.pick(&[512, 512, 512, 512, 576, 576, any_dim]);
    let any_heads = draw.number(1..=200);
    let heads = draw.pick(&[8, 16, 32, 64, 128, 1, any_heads, any_heads]);
    let fp8 = match head_dim {
        512 => Format::Fp8V4,
        576 => Format::Fp8V32,
        _ => Format::Plain,
    };
    let mut formats = [(); 2].map(|()| draw.pick(&[Format::Plain, fp8]));
    if draw.one_in(3) && head_dim == 512 {
        let rows = [(); 2].map(|()| draw.pick(&[Format::Fp8V41, Format::Fp8V41Interleaved]));
        let entries = [formats[1], rows[1], Format::Fp4V41, Format::Fp4V41Interleaved];
        formats = [draw.pick(&[formats[0], rows[0], rows[0]]), draw.pick(&entries)];
    }
    let pages = [(); 2].map(|()| draw.pick(&[64, 2, 1, 53, 61, 256]));
    let (two_pools, has_window, compresses) = (!draw.one_in(3), draw.one_in(2), draw.one_in(2));

    let (lengths, _) = sequences(draw, target, head_dim, heads, 1);
    let most = lengths.iter().map(|lengths| lengths.1).max().unwrap_or(0).min(4096);
    let any_window = draw.length(1..=200);
    let (window, ratio) = (draw.pick(&[128, any_window]), draw.pick(&[4, 128, 1, 7]));
    let pools = [0, 1].map(|pool| {
        let (format, page_size, topk, lens) =
            (formats[pool], pages[pool], draw.length(1..=most.max(1)), draw.one_in(2));
        match (pool, draw.one_in(2)) {
            (0, _) if has_window => Case::window(&lengths, format, page_size, window),
            (1, _) if has_window && compresses => Case::compressed(&lengths, format, page_size, ratio),
            (_, true) => Case::logical(&lengths, format, page_size, topk, lens),
            (_, false) => Case::listed(format, page_size, topk, lens),
        }
    });
    let mut case = Case::gathered(&lengths, heads, head_dim, pools[0], two_pools.then_some(pools[1]));
    case.inexact_scales = draw.one_in(2);
    case.problem.inverse_rope = draw.pick(&[None, None, Some(1), Some(300)]).filter(|_| head_dim >= 64);
    if draw.one_in(3) && formats == [Format::Plain; 2] {
        case.problem.dtype = DType::F16;
    }
    loosen(draw, &mut case);
    options(draw, case)
}

/// The lengths of a decode, a prefill or a mixed batch, and as many of `kv_heads` as the reference has time for.
fn sequences(draw: &mut Draw, target: &Target, dim: usize, group: usize, kv_heads: usize) -> (Vec<Lengths>, usize) {
    // A crowd has more tiles than the device has SMs.
    let crowd = draw.one_in(target.sized(14, 4));
    let batch = if crowd {
        target.device.sm_count() as usize * draw.number(11..=30) / 10 / kv_heads + 1
    } else {
        draw.magnitude(6)
    };
    let (few, many, whole) =
        (draw.magnitude(16), draw.length(1..=700).div_ceil(group), (256 * draw.number(1..=3)).div_ceil(group));
    let queries = if crowd && target.sized(true, false) {
        draw.pick(&[1, 1, 1, 1, 2, few, many, whole])
    } else {
        draw.pick(&[1, few, many, many, whole])
    };
    let keys = draw.length(1..=600) * draw.pick(&[1, 1, 1, 1, 4, target.sized(40, 8)]);

    // Making a key costs as much as some rows that see it, and a simulator pays for whole tiles.
    let (least_rows, multiplications) = target.sized((8, if crowd { 400 << 20 } else { 32 << 20 }), (32, 64 << 20));
    let mut sizes = [batch, kv_heads, queries, keys];
    let cost = |[batch, kv_heads, queries, keys]: [usize; 4]| {
        batch * kv_heads * (queries * group + least_rows) * keys * 2 * dim
    };
    let (floors, order) =
        ([1, 1, 1, 270], if crowd { [3, 2, 1, 0] } else { draw.pick(&[[0, 1, 3, 2], [1, 0, 2, 3], [3, 0, 1, 2]]) });
    for size in order {
        while cost(sizes) > multiplications && sizes[size] > floors[size] {
            sizes[size] = sizes[size] * 4 / 5;
        }
    }
    let [batch, kv_heads, queries, keys] = sizes;

    let (uneven_queries, uneven_keys, square) = (draw.one_in(3), draw.one_in(2), draw.one_in(4) && queries > 16);
    let mut vary = |uneven: bool, most: usize| {
        let any = draw.length(0..=most);
        if uneven { draw.pick(&[most, any, any, any, any, 1, 0]) } else { most }
    };
    let sequence = |n| {
        // The middle one keeps the full lengths.
        let varied = n != batch / 2;
        let (queries, keys) = (vary(uneven_queries && varied, queries), vary(uneven_keys && varied, keys));
        (queries, if square { keys.min(queries) } else { keys })
    };
    ((0..batch).map(sequence).collect(), kv_heads)
}

fn mask(draw: &mut Draw, lengths: &[Lengths]) -> Mask {
    let most = lengths.iter().map(|&(queries, keys)| queries.max(keys)).max().unwrap_or(0) + 2;
    let (a, b, causal, limited) = (draw.length(0..=most), draw.magnitude(most) - 1, draw.one_in(2), draw.one_in(2));
    draw.pick(&[
        Mask::None,
        Mask::None,
        Mask::Causal,
        Mask::Causal,
        Mask::Window(if limited { b + 1 } else { a + 1 }),
        if limited { Mask::Band { left: b, right: a } } else { Mask::Band { left: a, right: b } },
        Mask::Segmented { n_comp: a, swa_len: limited.then_some(b), causal },
    ])
}

/// Gives the plan more capacity than the lengths use, as a server does.
fn loosen(draw: &mut Draw, case: &mut Case) {
    if draw.one_in(5) {
        *case = case.clone().ragged_queries();
    }
    let slack = draw.pick(&[0, 0, 0, 1, 100]);
    if let Queries::Ragged { max_len, .. } = &mut case.problem.queries {
        *max_len += slack;
    }
    match &mut case.problem.keys {
        Keys::Dense { len } if slack > 0 => (*len, case.problem.kv_lens) = (*len + slack, true),
        Keys::Ragged { max_len, .. } => *max_len += slack,
        Keys::Paged { max_pages, .. } => *max_pages += slack,
        _ => {}
    }
}

/// What every source of keys can have.
fn options(draw: &mut Draw, case: Case) -> Case {
    let unnormalised = draw.one_in(6);
    let scale = case.problem.scale * draw.pick(&[1.0, 1.0, 1.0, 1.0, 1.0, 0.37, 2.9, -1.0, 0.0]);
    let problem = (case.problem.scale(scale).unnormalised(unnormalised))
        .sink(draw.one_in(3) && !unnormalised)
        .softcap(draw.pick(&[None, None, None, None, None, Some(50.0), Some(1.5)]))
        .row_max(draw.one_in(6))
        .splits(draw.pick(&[None, None, None, None, None, Some(1), Some(2), Some(3), Some(17)]))
        .batch_invariant(draw.one_in(6));
    let case = Case {
        problem,
        data: draw.pick(&[Data::Normal, Data::Normal, Data::Normal, Data::Uniform, Data::Rising]),
        strides: if draw.one_in(2) { draw.pick(&Strides::ALL) } else { Strides::Packed },
        seed: draw.seed,
        lse: !draw.one_in(8),
        unseen_infinite: draw.one_in(8),
        ..case
    };
    let (clears, any_sms) = (draw.one_in(2), draw.magnitude(140));
    let max_sms = draw.pick(&[None, None, None, None, None, Some(1), Some(3), Some(any_sms)]);
    case.with(|it| it.clear_padding(clears && matches!(it.queries, Queries::Ragged { .. })).max_sms(max_sms))
}
