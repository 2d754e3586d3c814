//! Attention by its definition.

use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{iter, panic, thread};

use super::math::{Softmax, add_scaled, dot};
use super::view::Views;
use super::visible::{self, Key, Query};
use super::{Expected, formats, memory};
use crate::Operand::{self, KRope, KScale, Positions, Q, QRope, QScale, RopeTable, Sink, V, VScale};
use crate::problem::dim_beside;
use crate::{Error, Keys, Problem, Result, SinkBias, Tensors};

const TASKS_WORTH_A_THREAD: usize = 8;
const THREAD_HEADROOM: usize = 64 << 20;

/// What a [`Problem`] gives. `inputs` are its tensors that are read. The work is shared among the machine's cores.
///
/// A visible page outside the cache, and offsets that descend or break their bounds, have no defined result and
/// are errors here.
pub fn attention(problem: &Problem, mut inputs: Tensors<'_>) -> Result<Expected> {
    let views = Views::inputs(problem.layouts()?, &mut inputs)?;
    let reference = Reference { problem, views: &views };
    let queries = visible::queries(problem, &views)?;
    let mut expected = Expected::new(problem.dtype, problem.queries.tokens() * problem.heads, problem.v_dim)?;
    expected.written.fill(problem.clear_padding);
    expected.has_fp8_products = problem.fp8_queries;

    // A task is one KV head of one query. Each worker takes the next, which evens the work under a causal mask.
    let (tasks, next, expected) = (queries.len() * problem.kv_heads, AtomicUsize::new(0), Mutex::new(expected));
    let run = |task: usize| {
        let rows = reference.rows(queries[task / problem.kv_heads], task % problem.kv_heads)?;
        let mut expected = expected.lock().unwrap_or_else(PoisonError::into_inner);
        rows.into_iter().for_each(|row| row.store(&mut expected));
        Ok(())
    };
    let first_failure = || {
        let mut taken = iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&task| task < tasks);
        taken.find_map(|task| run(task).err().map(|error: Error| (task, error)))
    };
    let workers = thread::available_parallelism().map_or(1, usize::from).min(tasks.div_ceil(TASKS_WORTH_A_THREAD));
    let failure = on_threads(workers, first_failure).into_iter().flatten().min_by_key(|&(task, _)| task);
    failure.map_or_else(|| Ok(expected.into_inner().unwrap_or_else(PoisonError::into_inner)), |(_, error)| Err(error))
}

/// Calls `work` on up to `count` threads, this one included. Where memory is short there are fewer.
fn on_threads<T: Send>(count: usize, work: impl Fn() -> T + Sync) -> Vec<T> {
    // A thread that runs out of memory while it starts aborts the program.
    let has_room = || memory::reserved::<u8>(THREAD_HEADROOM).map(black_box).is_ok();
    if count <= 1 || !has_room() {
        return vec![work()];
    }
    thread::scope(|scope| {
        let spawn = |_| has_room().then(|| thread::Builder::new().spawn_scoped(scope, &work).ok())?;
        let threads: Vec<_> = (1..count).map_while(spawn).collect();
        let others =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
        iter::once(work()).chain(others).collect()
    })
}

struct Row {
    index: usize,
    softmax: Softmax,
    out: Vec<f64>,
}

impl Row {
    fn store(self, expected: &mut Expected) {
        let Self { index, softmax, out } = self;
        expected.out[index * out.len()..][..out.len()].copy_from_slice(&out);
        expected.lse[index] = softmax.lse();
        expected.row_max[index] = softmax.max;
        expected.row_sum[index] = softmax.sum;
        expected.written[index] = true;
    }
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
        let scores = self.scores(query, kv_head, &keys)?;
        let of_heads = || (0..).map(|n| &scores[n * keys.len()..][..keys.len()]).take(self.heads(kv_head).len());
        let row = |(head, scores): (usize, &[f64])| Row {
            index: query.token * problem.heads + head,
            softmax: Softmax::over(scores),
            out: vec![0.0; problem.v_dim],
        };
        let mut rows: Vec<_> = self.heads(kv_head).zip(of_heads()).map(row).collect();

        let mut value = vec![0.0; problem.head_dim];
        for (j, &key) in keys.iter().enumerate() {
            self.value(key, kv_head, &mut value);
            for ((head, row), scores) in self.heads(kv_head).zip(&mut rows).zip(of_heads()) {
                if query.bias(problem, self.views, head, key.j) != f64::NEG_INFINITY {
                    add_scaled(&mut row.out, row.softmax.weight(scores[j]), &value);
                }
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

    /// The scores, as `[heads of the group, keys]`.
    fn scores(&self, query: Query, kv_head: usize, keys: &[Key]) -> Result<Vec<f64>> {
        let problem = self.problem;
        let load = |head| {
            let mut q = vec![0.0; problem.head_dim];
            let (first, rope) = q.split_at_mut(dim_beside(problem.q_rope, problem.head_dim));
            self.views[Q].floats(&query.at(problem, &[head]), first);
            if problem.q_rope {
                self.views[QRope].floats(&query.at(problem, &[head]), rope);
            }
            let scale = self.views[QScale].float_or(1.0, &[kv_head]);
            q.iter_mut().for_each(|value| *value *= scale);
            let entry = if problem.sink_bias == Some(SinkBias::PerHead) { head } else { 0 };
            (head, q, self.views[Operand::SinkBias].float_or(0.0, &[entry]), query.slope(problem, self.views, head))
        };
        let heads: Vec<_> = self.heads(kv_head).map(load).collect();
        let mut scores = memory::filled(0.0, heads.len() * keys.len())?;
        let mut k = vec![0.0; problem.head_dim];
        for (j, &key) in keys.iter().enumerate() {
            self.key(key, kv_head, &mut k);
            for ((head, q, sink_bias, slope), scores) in heads.iter().zip(scores.chunks_mut(keys.len())) {
                let z = f64::from(problem.scale) * dot(q, &k);
                let z = problem.softcap.map(f64::from).map_or(z, |cap| cap * (z / cap).tanh());
                let z = if key.biased { z + sink_bias } else { z } - slope * key.distance;
                let bias = query.bias(problem, self.views, *head, key.j);
                scores[j] = if bias == f64::NEG_INFINITY { bias } else { z + bias };
            }
        }
        Ok(scores)
    }

    fn key(&self, key: Key, kv_head: usize, into: &mut [f64]) {
        let (first, rope) = into.split_at_mut(dim_beside(self.problem.k_rope, self.problem.head_dim));
        self.read(key.tensor, KScale, key, kv_head, first);
        if self.problem.k_rope {
            self.read(KRope, KScale, key, kv_head, rope);
        }
    }

    /// Fills the first `v_dim` channels of `into`, which has `head_dim`.
    fn value(&self, key: Key, kv_head: usize, into: &mut [f64]) {
        let problem = self.problem;
        if problem.k_as_v {
            return self.key(key, kv_head, into);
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
