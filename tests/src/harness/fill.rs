//! Writes a case's inputs: what some query sees, and nothing else.

use std::collections::BTreeSet;

use fmha::Operand::{self, *};
use fmha::{DType, Format, Keys, Pool, Queries, Selection};
use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};

use super::image::encode;
use super::{Case, Image, Lengths, modifiers, rng};

/// Indices that lie outside every pool. The last is a NaN's bits.
const NOWHERE: [i32; 5] = [-1, -1, i32::MIN, i32::MAX, 2_143_289_344];

pub fn inputs(case: &Case, image: &mut Image) {
    let mut filler = Filler { case, image };
    filler.queries();
    filler.keys();
    filler.options();
}

/// The indices that a list draws from.
struct Choices {
    live: Vec<i32>,
    /// Those of rows that hold NaN.
    dead: Vec<i32>,
    /// Those that name no row.
    nowhere: Vec<i32>,
}

struct Filler<'a> {
    case: &'a Case,
    image: &'a mut Image,
}

impl Filler<'_> {
    /// Each query's sequence and place in it, and its index in tensors that have an entry for each token.
    fn tokens(&self) -> Vec<([usize; 2], Vec<usize>)> {
        let sequences = self.case.lengths.iter().enumerate();
        let places = sequences.flat_map(|(sequence, lengths)| (0..lengths.0).map(move |token| [sequence, token]));
        let dense = matches!(self.case.problem.queries, Queries::Dense { .. });
        places.enumerate().map(|(row, place)| (place, if dense { place.to_vec() } else { vec![row] })).collect()
    }

    fn queries(&mut self) {
        let Case { problem, data, seed, first_sequence, .. } = *self.case;
        for ([sequence, token], at) in self.tokens() {
            for head in 0..problem.heads {
                let row = data.row(seed, Q, [first_sequence + sequence, token, head], problem.head_dim);
                self.set_row([Q, QRope], &[&at[..], &[head]].concat(), &row);
            }
        }
        self.offsets(CuSeqlensQ, |lengths| lengths.0);
    }

    /// Writes a row, whose last 64 channels go to `rope` if the problem has that.
    fn set_row(&mut self, [rows, rope]: [Operand; 2], at: &[usize], row: &[f32]) {
        if self.image.has(rope) {
            self.image.set(rows, at, &row[..512]);
            self.image.set(rope, at, &row[512..]);
        } else {
            self.image.set(rows, at, row);
        }
    }

    /// Where each sequence starts in a ragged tensor, which is written to `operand` if the problem has it.
    fn offsets(&mut self, operand: Operand, len: impl Fn(&Lengths) -> usize) -> Vec<i32> {
        let mut offsets = vec![0];
        self.case.lengths.iter().for_each(|lengths| offsets.push(offsets[offsets.len() - 1] + len(lengths) as i32));
        if self.image.has(operand) {
            self.image.set_ints(operand, &[], &offsets);
        }
        offsets
    }

    fn keys(&mut self) {
        let Case { problem, ref lengths, .. } = *self.case;
        for operand in [K, V, ExtraK, KRope] {
            if self.case.unseen_infinite && self.image.has(operand) && self.image.layout(operand).dtype() != DType::U8 {
                self.image.fill(operand, |_| f32::INFINITY);
            }
        }
        if self.image.has(KvLens) {
            self.image.set_ints(KvLens, &[], &lengths.iter().map(|lengths| lengths.1 as i32).collect::<Vec<_>>());
        }
        let is_sparse = matches!(problem.keys, Keys::Gathered { .. });
        let is_seen = if is_sparse { Vec::new() } else { modifiers::fill(self.case, self.image) };
        let seen = || is_seen.iter().map(|is_seen| (0..is_seen.len()).filter(|&j| is_seen[j]));
        let places = seen().enumerate().flat_map(|(sequence, keys)| keys.map(move |j| [sequence, j]));
        match problem.keys {
            Keys::Dense { .. } => places.for_each(|place| self.key(K, problem.format, place, &place)),
            Keys::Ragged { .. } => {
                let offsets = self.offsets(CuSeqlensK, |lengths| lengths.1);
                places.for_each(|place| self.key(K, problem.format, place, &[offsets[place[0]] as usize + place[1]]));
            }
            Keys::Paged { page_size, .. } => {
                if self.image.has(LastPageLens) {
                    // A list of no pages has no keys, whatever this says.
                    let last = lengths.iter().map(|lengths| ((lengths.1 + page_size - 1) % page_size + 1) as i32);
                    self.image.set_ints(LastPageLens, &[], &last.collect::<Vec<_>>());
                }
                self.paged([K, PageTable], problem.format, seen());
            }
            Keys::Gathered { pool, extra } => {
                self.pool(pool, [K, PageTable, Indices, TopkLens]);
                extra
                    .into_iter()
                    .for_each(|pool| self.pool(pool, [ExtraK, ExtraPageTable, ExtraIndices, ExtraTopkLens]));
            }
            _ => unreachable!("a source of keys that the tests do not know"),
        }
    }

    fn pool(&mut self, pool: Pool, [rows, table, indices, counts]: [Operand; 4]) {
        let lengths = self.case.lengths.iter();
        match pool.selection {
            Selection::Listed { topk, .. } => self.listed(pool, topk, [rows, indices, counts]),
            Selection::Logical { topk, .. } => self.logical(pool, topk, [rows, table, indices, counts]),
            Selection::Window { len, .. } => {
                let first = |queries, keys: usize| {
                    if queries == 0 { keys } else { keys.saturating_sub(queries).saturating_sub(len - 1) }
                };
                self.paged([rows, table], pool.format, lengths.map(|&(queries, keys)| first(queries, keys)..keys));
            }
            Selection::Compressed { ratio, .. } => {
                let entries = lengths.map(|&(queries, keys)| if queries == 0 { 0..0 } else { 0..keys / ratio });
                self.paged([rows, table], pool.format, entries);
            }
            _ => unreachable!("a selection that the tests do not know"),
        }
    }

    /// Deals out shuffled pages, into the table or into lists. The other entries name a page of NaN, or no page.
    fn paged(
        &mut self,
        [rows, table]: [Operand; 2],
        format: Format,
        seen: impl Iterator<Item = impl Iterator<Item = usize>>,
    ) {
        let (layout, are_listed) = (self.image.layout(rows), self.image.has(PageIndices));
        let (mut rng, page_size) = (rng((self.case.seed, table)), layout.shape()[1]);
        let mut free: Vec<_> = (0..layout.shape()[0] as i32).collect();
        free.shuffle(&mut rng);
        let unused = [&NOWHERE[..], &[free.pop().unwrap_or(-1); 5]].concat();
        // The first list starts after a spare entry, if there is one.
        let mut offsets = vec![i32::from(self.case.problem.page_indices != Some(0))];
        for (sequence, keys) in seen.enumerate() {
            let columns = match are_listed {
                true => self.case.lengths[sequence].1.div_ceil(page_size) + usize::from(self.case.problem.kv_lens),
                false => self.image.layout(table).shape()[1],
            };
            let mut pages: Vec<_> = unused.choose_iter(&mut rng).into_iter().flatten().take(columns).copied().collect();
            let mut last = None;
            for j in keys {
                if last.replace(j / page_size) != Some(j / page_size) {
                    pages[j / page_size] = free.pop().expect("a case has the pages that its lengths need");
                }
                self.key(rows, format, [sequence, j], &[pages[j / page_size] as usize, j % page_size]);
            }
            let (tensor, at) = if are_listed { (PageIndices, offsets[sequence] as usize) } else { (table, sequence) };
            self.image.set_ints(tensor, &[at], &pages);
            offsets.push(offsets[sequence] + columns as i32);
        }
        if are_listed {
            self.image.set_ints(PageOffsets, &[], &offsets);
        }
    }

    fn listed(&mut self, pool: Pool, topk: usize, [rows, indices, counts]: [Operand; 3]) {
        let (mut rng, slots) = (rng((self.case.seed, indices)), (pool.pages * pool.page_size) as i32);
        let mut live: Vec<_> = (0..slots).collect();
        live.shuffle(&mut rng);
        let mut dead = live.split_off(live.len() * 3 / 4);
        // A careless kernel reads slot 0 in place of a bad index.
        live.retain(|&slot| slot != 0);
        dead.extend(NOWHERE);
        let choices = Choices { live, dead, nowhere: [&NOWHERE[..], &[slots]].concat() };
        for (_, slot) in self.lists(&mut rng, topk, [indices, counts], &[choices]) {
            self.key(rows, pool.format, [0, slot], &[slot / pool.page_size, slot % pool.page_size]);
        }
    }

    /// Tables in which some columns name no page. Sequences share pages, each in its own order.
    fn logical(&mut self, pool: Pool, topk: usize, [rows, table, indices, counts]: [Operand; 4]) {
        let (mut rng, size) = (rng((self.case.seed, indices)), pool.page_size);
        let (columns, no_page) = (self.image.layout(table).shape()[1], [&NOWHERE[..], &[pool.pages as i32]].concat());
        let (mut tables, mut choices) = (Vec::new(), Vec::new());
        for sequence in 0..self.case.lengths.len() {
            let mut own = Choices { live: vec![], dead: NOWHERE.to_vec(), nowhere: NOWHERE.to_vec() };
            own.nowhere.push((columns * size) as i32);
            let mut page = |column: usize| {
                // The first page is all NaN, as a careless kernel reads it in place of a bad one.
                let (page, kind) = match rng.random_range(0..8) {
                    0 => (no_page[rng.random_range(0..no_page.len())], &mut own.nowhere),
                    1 => (0, &mut own.dead),
                    _ => (rng.random_range(1..pool.pages as i32), &mut own.live),
                };
                kind.extend((column * size) as i32..((column + 1) * size) as i32);
                page
            };
            tables.push((0..columns).map(&mut page).collect::<Vec<_>>());
            self.image.set_ints(table, &[sequence], &tables[sequence]);
            choices.push(own);
        }
        let selected = self.lists(&mut rng, topk, [indices, counts], &choices).into_iter();
        let places = selected.map(|(sequence, j)| [tables[sequence][j / size] as usize, j % size]);
        for [page, row] in places.collect::<BTreeSet<_>>() {
            self.key(rows, pool.format, [0, page * size + row], &[page, row]);
        }
    }

    /// Lists with repeats and holes, some of them nearly or wholly empty. Past its length, a list names rows of NaN.
    ///
    /// There are `choices` for each sequence, or the same for all. It gives the live indices drawn from each.
    fn lists(
        &mut self,
        rng: &mut impl RngExt,
        topk: usize,
        [indices, counts]: [Operand; 2],
        choices: &[Choices],
    ) -> BTreeSet<(usize, usize)> {
        let mut selected = BTreeSet::new();
        for (token, ([sequence, _], at)) in self.tokens().into_iter().enumerate().filter(|_| topk > 0) {
            let own = sequence % choices.len();
            let (Choices { live, dead, nowhere }, mut count) = (&choices[own], topk);
            if self.image.has(counts) {
                count = rng.random_range(0..=topk + topk / 2).min(topk);
                self.image.set_ints(counts, &at, &[count as i32]);
            }
            let holes = [0.05, 0.0, 0.0, 0.5, 0.0, 0.98, 1.0][(token + self.case.seed as usize % 6) % 7];
            let entry = |n| {
                let valid = n < count && !rng.random_bool(holes) && !live.is_empty();
                let from = if n >= count {
                    dead
                } else if valid {
                    live
                } else {
                    nowhere
                };
                let index = from[rng.random_range(0..from.len())];
                selected.extend(valid.then_some((own, index as usize)));
                index
            };
            let list: Vec<_> = (0..topk).map(entry).collect();
            self.image.set_ints(indices, &at, &list);
        }
        selected
    }

    /// Writes every head of one key, and of its value, at the index `at`.
    fn key(&mut self, rows: Operand, format: Format, [sequence, j]: [usize; 2], at: &[usize]) {
        let Case { problem, data, seed, first_sequence, .. } = *self.case;
        for head in 0..problem.kv_heads {
            let (k, at) =
                (data.row(seed, rows, [first_sequence + sequence, j, head], problem.head_dim), [at, &[head]].concat());
            match format {
                Format::Fp8V4 | Format::Fp8V32 => self.record(rows, format, [at[0], at[1]], &k),
                _ if format.interleaved().is_some() => self.v41_record(rows, format, [at[0], at[1]], &k),
                _ => self.set_row([rows, KRope], &at, &k),
            }
            if !problem.k_as_v {
                let v = data.row(seed, V, [first_sequence + sequence, j, head], problem.v_dim);
                if problem.transposed_v {
                    self.image.set_column(V, &[sequence, head, 0, j], &v);
                } else {
                    self.image.set(V, &at, &v);
                }
            }
        }
    }

    /// Writes a row of 584 or 656 bytes. Its groups get unlike scales, so that a wrong one shows.
    fn record(&mut self, rows: Operand, format: Format, [page, row]: [usize; 2], values: &[f32]) {
        let page_size = self.image.layout(rows).shape()[1];
        let (group, data, scales, rope) = match format {
            Format::Fp8V4 => (64, 576 * row, 576 * page_size + 8 * row, 576 * row + 448),
            _ => (128, 656 * row, 656 * row + 512, 656 * row + 528),
        };
        let (quantised, rotated) = values.split_at(values.len() - 64);
        let (bytes, mut rng) = (self.image.bytes_mut(rows, &[page]), rng(values[1].to_bits()));
        encode(DType::Bf16, rotated, &mut bytes[rope..]);
        for (n, values) in quantised.chunks(group).enumerate() {
            let largest = values.iter().fold(1e-4, |largest, value| value.abs().max(largest));
            let exponent = (largest / 448.0).log2().ceil() + rng.random_range(0..4) as f32;
            let mut scale = exponent.exp2();
            if format == Format::Fp8V4 {
                bytes[scales + n] = (exponent + 127.0) as u8;
            } else {
                scale *= if self.case.inexact_scales { rng.random_range(1.0..2.0) } else { 1.0 };
                encode(DType::F32, &[scale], &mut bytes[scales + 4 * n..]);
            }
            let scaled: Vec<_> = values.iter().map(|value| value / scale).collect();
            encode(DType::U8, &scaled, &mut bytes[data + group * n..]);
        }
    }

    /// Writes a row of 528 or 288 bytes, likewise.
    fn v41_record(&mut self, rows: Operand, format: Format, [page, row]: [usize; 2], values: &[f32]) {
        let (page_size, is_fp4) = (self.image.layout(rows).shape()[1], self.image.layout(rows).shape()[3] == 288);
        let (group, d, s) = if is_fp4 { (16, 256, 32) } else { (32, 512, 16) };
        let (data, scales) = match format.interleaved() == Some(format) {
            true => ((d + s) * row, (d + s) * row + d),
            false => (d * row, d * page_size + s * row),
        };
        let (bytes, mut rng) = (self.image.bytes_mut(rows, &[page]), rng(values[1].to_bits()));
        for (n, values) in values.chunks(group).enumerate() {
            let largest = values.iter().fold(1e-4, |largest, value| value.abs().max(largest));
            if is_fp4 {
                let scale = (largest / rng.random_range(3.0..7.0)).clamp(1.0 / 512.0, 448.0);
                encode(DType::U8, &[scale], &mut bytes[scales + n..]);
                let code = |value: f32| {
                    let steps =
                        [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0].partition_point(|&step| step < value.abs() / scale);
                    steps as u8 | u8::from(value < 0.0) << 3
                };
                for (i, pair) in values.chunks(2).enumerate() {
                    bytes[data + 8 * n + i] = code(pair[0]) | code(pair[1]) << 4;
                }
            } else {
                let exponent = (largest / 448.0).log2().ceil() + rng.random_range(0..4) as f32;
                bytes[scales + n] = (exponent + 127.0) as u8;
                let scaled: Vec<_> = values.iter().map(|value| value / exponent.exp2()).collect();
                encode(DType::U8, &scaled, &mut bytes[data + group * n..]);
            }
        }
    }

    fn options(&mut self) {
        let mut rng = rng((self.case.seed, Sink));
        let scales = [(KScale, 0.3..1.5), (VScale, 0.01..4.0), (QScale, 0.5..1.5)];
        for (operand, range) in [(Sink, -3.0..6.0), (SinkBias, -2.0..2.0)].into_iter().chain(scales) {
            let entries = if self.image.has(operand) { self.image.layout(operand).elements() } else { 0 };
            for entry in 0..entries {
                let value = match (operand, entry % 7) {
                    (Sink, 2) => f32::NEG_INFINITY,
                    (Sink, 5) => f32::INFINITY,
                    _ => rng.random_range(range.clone()),
                };
                self.image.set(operand, &[entry], &[value]);
            }
        }
        let Some(rows) = self.case.problem.inverse_rope else { return };
        for (_, at) in self.tokens() {
            let position = rng.random_range(0..rows);
            let angles = (0..32).map(|pair| position as f32 * 10_000_f32.powf(pair as f32 / -32.0));
            let row: Vec<_> = angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect();
            self.image.set_ints(Positions, &at, &[position as i32]);
            self.image.set(RopeTable, &[position], &row);
        }
    }
}
