//! Writes a case's `key_ranges`, `bias` and `alibi_slopes`, and finds the keys that some query sees under them.

use std::ops::Range;

use fmha::Operand::{AlibiSlopes, Bias, KeyRanges};
use fmha::{DType, Mask, Queries};
use rand::RngExt;

use super::{Case, Image, Lengths, rng};

/// What a case's `key_ranges` hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ranges {
    /// Packed documents of up to so many keys. A query sees its own.
    Documents(usize),
    /// The same, where every third document is padding: its queries see nothing, and nobody sees its keys.
    PaddedDocuments(usize),
    /// Every query of a sequence has the same range, which leaves out some keys at either end.
    Trimmed,
    /// Each query has a few keys anywhere.
    Scattered,
    /// Starts and stops that are reversed, negative or far past the keys.
    Senseless,
}

/// Which keys a case's `bias` hides.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hidden {
    /// None.
    Nothing,
    /// A third of each row's, all of some rows', and the first 200 of others.
    Scattered,
    /// Those, and some keys from every row.
    Columns,
}

/// Fills the tensors that the case has, and says for each key of each sequence whether a query sees it.
pub fn fill(case: &Case, image: &mut Image) -> Vec<Vec<bool>> {
    slopes(case, image);
    let is_allowed = bias(case, image);
    let (problem, mut token) = (&case.problem, 0);
    let of_sequence = |(sequence, &(queries, keys)): (usize, &Lengths)| {
        // Each range adds one at its start and takes it off at its end.
        let (mut steps, mut seen) = (vec![0; keys + 1], vec![false; keys]);
        let own = problem.key_ranges.then(|| key_ranges(case, sequence, (queries, keys)));
        for query in 0..queries {
            let is_dense = matches!(problem.queries, Queries::Dense { .. });
            let (position, at) = ((query + keys) as i128 - queries as i128, if is_dense { query } else { token });
            let mut range = masked(problem.mask, query, position);
            if let Some(chunk) = problem.chunk.map(|chunk| chunk as i128) {
                range = both(range, position.div_euclid(chunk) * chunk..(position.div_euclid(chunk) + 1) * chunk);
            }
            if let Some([start, stop]) = own.as_ref().map(|own| own[query]) {
                image.set_ints(KeyRanges, &[sequence, at][usize::from(!is_dense)..], &[start, stop]);
                range = both(range, start.into()..stop.into());
            }
            let [start, end] = [range.start, range.end.max(range.start)].map(|key| key.clamp(0, keys as i128) as usize);
            match problem.bias {
                Some(bias) => {
                    let row = sequence % bias.batch * bias.queries + at % bias.queries;
                    (start..end.min(bias.keys)).for_each(|j| seen[j] |= is_allowed[row * bias.keys + j]);
                }
                None => {
                    steps[start] += 1;
                    steps[end] -= 1;
                }
            }
            token += 1;
        }
        let mut open = 0;
        for (seen, step) in seen.iter_mut().zip(steps) {
            open += step;
            *seen |= open > 0;
        }
        seen
    };
    case.lengths.iter().enumerate().map(of_sequence).collect()
}

fn both(a: Range<i128>, b: Range<i128>) -> Range<i128> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// What the mask leaves to query number `query`, at `position`.
fn masked(mask: Mask, query: usize, position: i128) -> Range<i128> {
    match mask {
        Mask::Causal => 0..position + 1,
        Mask::Window(len) => position + 1 - len as i128..position + 1,
        Mask::Band { left, right } => position - left as i128..position + 1 + right as i128,
        Mask::Segmented { n_comp, swa_len, causal } => {
            0..n_comp as i128 + swa_len.unwrap_or(usize::MAX).min(if causal { query + 1 } else { usize::MAX }) as i128
        }
        _ => 0..i128::MAX,
    }
}

fn key_ranges(case: &Case, sequence: usize, (queries, keys): Lengths) -> Vec<[i32; 2]> {
    let (mut rng, keys) = (rng((case.seed, KeyRanges, case.first_sequence + sequence)), keys as i32);
    let positions = keys - queries as i32..keys;
    match case.key_ranges {
        Ranges::Documents(longest) | Ranges::PaddedDocuments(longest) => {
            let (is_padded, mut starts) = (case.key_ranges != Ranges::Documents(longest), vec![0]);
            while starts[starts.len() - 1] < keys {
                starts.push(starts[starts.len() - 1] + rng.random_range(1..=longest as i32));
            }
            let range = |position| match starts.partition_point(|&start| start <= position) {
                next if next == 0 || is_padded && next % 3 == 2 => [0, 0],
                next => [starts[next - 1], starts[next]],
            };
            positions.map(range).collect()
        }
        Ranges::Trimmed => vec![[rng.random_range(0..=keys * 2 / 3), keys - rng.random_range(0..=keys / 8)]; queries],
        Ranges::Scattered => {
            let range = |_| [rng.random_range(0..=keys), rng.random_range(0..9)];
            positions.map(range).map(|[start, len]| [start, start + len]).collect()
        }
        Ranges::Senseless => {
            let values = [i32::MIN, -1, 0, 1, keys / 2, keys - 1, keys, keys + 1, 1 << 24, i32::MAX - 1, i32::MAX];
            positions.map(|_| [(); 2].map(|()| values[rng.random_range(0..values.len())])).collect()
        }
    }
}

/// Some slopes are 0 or negative. All are so small that `f32` holds every score well within the tolerance.
fn slopes(case: &Case, image: &mut Image) {
    if !image.has(AlibiSlopes) {
        return;
    }
    let farthest = case.lengths.iter().map(|&(queries, keys)| queries.max(keys)).max().unwrap_or(0).max(1);
    let (mut rng, steepest) = (rng((case.seed, AlibiSlopes)), (400.0 / farthest as f32).min(0.7));
    for row in image.rows(AlibiSlopes) {
        let slope =
            |head: usize| steepest * rng.random_range(-6.0..0.0_f32).exp2() * [1.0, 1.0, 1.0, 0.0, -0.1][head % 5];
        image.set(AlibiSlopes, &row, &(0..case.problem.heads).map(slope).collect::<Vec<_>>());
    }
}

/// Gives, as `[batch, queries, keys]`, whether the bias allows a key to some head.
fn bias(case: &Case, image: &mut Image) -> Vec<bool> {
    let Some(bias) = case.problem.bias.filter(|bias| bias.keys > 0) else { return Vec::new() };
    let (mut shared, mut is_allowed) = (rng((case.seed, Bias)), vec![false; bias.batch * bias.queries * bias.keys]);
    let columns: Vec<_> = (0..bias.keys).map(|_| case.hidden == Hidden::Columns && shared.random_bool(0.1)).collect();
    let mut starts = vec![0];
    case.lengths.iter().for_each(|lengths| starts.push(starts[starts.len() - 1] + lengths.0));
    for (number, row) in image.rows(Bias).enumerate() {
        let (sequence, head, query) = match *row {
            [sequence, head, query] => (sequence, head, query),
            _ => {
                let sequence = starts.partition_point(|&start| start <= row[1]) - 1;
                (sequence, row[0], row[1] - starts[sequence])
            }
        };
        // A sequence has the same bias in any batch.
        let mut rng = rng((case.seed, Bias, case.first_sequence + sequence, head, query));
        let first = [0, 0, 0, 0, 0, 200, usize::MAX][rng.random_range(0..7)];
        let value = |j: usize| {
            let is_hidden = case.hidden != Hidden::Nothing && (columns[j] || j < first || rng.random_ratio(1, 3));
            if is_hidden { f32::NEG_INFINITY } else { rng.random_range(-3.0..3.0) }
        };
        let values: Vec<_> = (0..bias.keys).map(value).collect();
        let at = number / (bias.heads * bias.queries) * bias.queries + number % bias.queries;
        is_allowed[at * bias.keys..].iter_mut().zip(&values).for_each(|(all, value)| *all |= value.is_finite());
        if bias.dtype == DType::Bool {
            // Any byte but 0 is true.
            let byte = |value: &f32| if value.is_finite() { [1, 2, 128][value.abs() as usize % 3] } else { 0 };
            image.bytes_mut(Bias, &row).iter_mut().zip(&values).for_each(|(to, value)| *to = byte(value));
        } else {
            image.set(Bias, &row, &values);
        }
    }
    is_allowed
}
