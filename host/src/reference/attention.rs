//! Attention by its definition.

use std::ops::Range;
use std::{panic, thread};

use super::view::Views;
use super::visible::{self, Key, Query};
use super::{Expected, Softmax, add_scaled, dot, formats};
use crate::Operand::{self, KScale, Positions, Q, RopeTable, Sink, V, VScale};
use crate::{Keys, Problem, Result, SinkBias, Tensors};

const TASKS_WORTH_A_THREAD: usize = 8;

/// What a [`Problem`] gives. `inputs` are its tensors that are read. The work is shared among the machine's cores.
///
/// A visible page outside the cache, and `cu_seqlens` that descend or break their bounds, have no defined result and
/// are errors here.
pub fn attention(problem: &Problem, mut inputs: Tensors<'_>) -> Result<Expected> {
    let views = Views::inputs(problem.layouts()?, &mut inputs)?;
    let reference = Reference { problem, views: &views };
    let queries = visible::queries(problem, &views)?;
    let mut expected = Expected::new(problem.dtype, problem.queries.tokens() * problem.heads, problem.v_dim)?;
    expected.written.fill(false);

    // A task is one KV head of one query. Dealing them out in turn evens the work under a causal mask.
    let tasks = queries.len() * problem.kv_heads;
    let workers = thread::available_parallelism().map_or(1, usize::from).min(tasks.div_ceil(TASKS_WORTH_A_THREAD));
    let work = |worker| {
        let task = |task: usize| reference.rows(queries[task / problem.kv_heads], task % problem.kv_heads);
        (worker..tasks).step_by(workers).map(task).collect::<Result<Vec<_>>>()
    };
    let shares: Result<Vec<_>> = thread::scope(|scope| {
        let threads: Vec<_> = (1..workers).map(|worker| scope.spawn(move || work(worker))).collect();
        let others =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
        (workers > 0).then(|| work(0)).into_iter().chain(others).collect()
    });
    for Row { index, softmax, out } in shares?.into_iter().flatten().flatten() {
        expected.out[index * out.len()..][..out.len()].copy_from_slice(&out);
        expected.lse[index] = softmax.lse();
        expected.row_max[index] = softmax.max;
        expected.row_sum[index] = softmax.sum;
        expected.written[index] = true;
    }
    Ok(expected)
}

struct Row {
    index: usize,
    softmax: Softmax,
    out: Vec<f64>,
}

struct Reference<'a> {
    problem: &'a Problem,
    views: &'a Views<'a>,
}

impl Reference<'_> {
    /// The rows of the query heads that share `kv_head`.
    fn rows(&self, query: Query, kv_head: usize) -> Result<Vec<Row>> {
        let problem = self.problem;
        let keys = visible::keys(problem, self.views, query)?;
        let scores = self.scores(query, kv_head, &keys);
        let row = |(head, scores): (usize, &Vec<f64>)| Row {
            index: query.token * problem.heads + head,
            softmax: Softmax::over(scores),
            out: vec![0.0; problem.v_dim],
        };
        let mut rows: Vec<_> = self.heads(kv_head).zip(&scores).map(row).collect();

        let mut value = vec![0.0; problem.head_dim];
        for (j, &key) in keys.iter().enumerate() {
            self.value(key, kv_head, &mut value);
            for (row, scores) in rows.iter_mut().zip(&scores) {
                add_scaled(&mut row.out, row.softmax.weight(scores[j]), &value);
            }
        }
        for (head, row) in self.heads(kv_head).zip(&mut rows) {
            if !problem.unnormalised {
                let denominator = row.softmax.denominator(self.views[Sink].float_or(f64::NEG_INFINITY, &[head]));
                row.out.iter_mut().for_each(|value| *value /= denominator);
            }
            self.rotate_back(query, &mut row.out);
        }
        Ok(rows)
    }

    fn heads(&self, kv_head: usize) -> Range<usize> {
        let group = self.problem.heads / self.problem.kv_heads;
        kv_head * group..(kv_head + 1) * group
    }

    /// The score of each key, for each head of the group.
    fn scores(&self, query: Query, kv_head: usize, keys: &[Key]) -> Vec<Vec<f64>> {
        let problem = self.problem;
        let load = |head| {
            let mut q = vec![0.0; problem.head_dim];
            self.views[Q].floats(&query.at(problem, &[head]), &mut q);
            let entry = if problem.sink_bias == Some(SinkBias::PerHead) { head } else { 0 };
            (q, self.views[Operand::SinkBias].float_or(0.0, &[entry]))
        };
        let heads: Vec<_> = self.heads(kv_head).map(load).collect();
        let mut scores = vec![Vec::new(); heads.len()];
        let mut k = vec![0.0; problem.head_dim];
        for &key in keys {
            self.read(key.tensor, KScale, key, kv_head, &mut k);
            for ((q, bias), scores) in heads.iter().zip(&mut scores) {
                let z = f64::from(problem.scale) * dot(q, &k);
                let z = problem.softcap.map(f64::from).map_or(z, |cap| cap * (z / cap).tanh());
                scores.push(if key.biased { z + bias } else { z });
            }
        }
        scores
    }

    /// Fills the first `v_dim` channels of `into`, which has `head_dim`.
    fn value(&self, key: Key, kv_head: usize, into: &mut [f64]) {
        let problem = self.problem;
        if problem.k_as_v {
            return self.read(key.tensor, KScale, key, kv_head, into);
        }
        let into = &mut into[..problem.v_dim];
        if !problem.transposed_v {
            return self.read(V, VScale, key, kv_head, into);
        }
        let (scale, [sequence, j]) = (self.views[VScale].float_or(1.0, &[kv_head]), key.place);
        self.views[V].floats_along(2, &[sequence, kv_head, 0, j], into);
        into.iter_mut().for_each(|value| *value *= scale);
    }

    fn read(&self, tensor: Operand, scale: Operand, key: Key, kv_head: usize, into: &mut [f64]) {
        let place = [key.place[0], key.place[1], kv_head];
        let place = if matches!(self.problem.keys, Keys::Ragged { .. }) { &place[1..] } else { &place };
        formats::decode(key.format, &self.views[tensor], place, self.views[scale].float_or(1.0, &[kv_head]), into);
    }

    fn rotate_back(&self, query: Query, out: &mut [f64]) {
        let Some(positions) = self.problem.inverse_rope else { return };
        let position = self.views[Positions].length(positions - 1, &query.at(self.problem, &[]));
        let first = out.len() - 64;
        for (i, [even, odd]) in out[first..].as_chunks_mut().0.iter_mut().enumerate() {
            let [cos, sin] = [i, 32 + i].map(|column| self.views[RopeTable].float(&[position, column]));
            (*even, *odd) = (*even * cos + *odd * sin, *odd * cos - *even * sin);
        }
    }
}
