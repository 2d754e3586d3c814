//! One attention layer of a service with continuous batching.
//!
//! Requests join and leave at every step. New prompts are prefilled together as a ragged batch. All running requests
//! then decode through one CUDA graph, captured once, which reads their lengths and pages from device memory.

mod common;

use std::collections::VecDeque;
use std::ops::Range;

use common::{Result, activations, check};
use fmha::Operand::{K, NewK, NewV, Slots, V};
use fmha::{Append, Buffer, DType, Device, Keys, Mask, Plan, Problem, Queries, Stream, Tensors, bf16};

const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const DIM: usize = 64;
const PAGES: usize = 16;
const PAGE_SIZE: usize = 16;
/// Pages a request.
const MAX_PAGES: usize = 8;
/// Requests that run at once.
const BATCH: usize = 4;

struct Request {
    id: usize,
    prompt: usize,
    /// Its length when it is finished.
    total: usize,
    /// Its tokens in the cache.
    len: usize,
    pages: Vec<i32>,
}

impl Request {
    /// Stands in for the model's projections.
    fn project(&self, name: &str, heads: usize, tokens: Range<usize>) -> Vec<bf16> {
        tokens.flat_map(|token| activations((name, self.id, token), heads * DIM)).collect()
    }

    fn slot(&self, token: usize) -> i32 {
        self.pages[token / PAGE_SIZE] * PAGE_SIZE as i32 + (token % PAGE_SIZE) as i32
    }

    /// Checks the results of its last `new` tokens against dense attention over its whole history.
    fn check(&self, new: usize, out: &[bf16]) -> Result {
        let q = self.project("q", HEADS, self.len - new..self.len);
        let [k, v] = ["k", "v"].map(|name| self.project(name, KV_HEADS, 0..self.len));
        let dense = attention(Queries::Dense { batch: 1, len: new }, Keys::Dense { len: self.len });
        check(&dense, Tensors::new().q(&q).k(&k).v(&v), out)
    }
}

fn attention(queries: Queries, keys: Keys) -> Problem {
    Problem::new(DType::Bf16, HEADS, DIM, queries, keys).kv_heads(KV_HEADS).mask(Mask::Causal)
}

struct Cache {
    k: Buffer<bf16>,
    v: Buffer<bf16>,
    free_pages: Vec<i32>,
}

/// The plans and buffers of one kind of step: append the new tokens, then attend.
struct Step {
    append: Plan,
    attend: Plan,
    q: Buffer<bf16>,
    new_k: Buffer<bf16>,
    new_v: Buffer<bf16>,
    slots: Buffer<i32>,
    kv_lens: Buffer<i32>,
    page_table: Buffer<i32>,
    cu_seqlens_q: Option<Buffer<i32>>,
    out: Buffer<bf16>,
    workspace: Buffer<u8>,
}

impl Step {
    fn new(device: &Device, queries: Queries) -> Result<Self> {
        let (tokens, batch) = (queries.tokens(), queries.batch());
        let keys = Keys::Paged { pages: PAGES, page_size: PAGE_SIZE, max_pages: MAX_PAGES };
        let attend = attention(queries, keys).plan(device)?;
        Ok(Self {
            append: Append::new(DType::Bf16, tokens, KV_HEADS, DIM, PAGES, PAGE_SIZE).plan(device)?,
            q: device.alloc(tokens * HEADS * DIM)?,
            new_k: device.alloc(tokens * KV_HEADS * DIM)?,
            new_v: device.alloc(tokens * KV_HEADS * DIM)?,
            slots: device.alloc(tokens)?,
            kv_lens: device.alloc(batch)?,
            page_table: device.alloc(batch * MAX_PAGES)?,
            cu_seqlens_q: matches!(queries, Queries::Ragged { .. }).then(|| device.alloc(batch + 1)).transpose()?,
            out: device.alloc(tokens * HEADS * DIM)?,
            workspace: device.alloc(attend.workspace_bytes())?,
            attend,
        })
    }

    /// Fills the inputs with each request's next `new(request)` tokens. A place that is left over has no slot and
    /// no keys.
    fn load(&mut self, requests: &mut [Request], new: fn(&Request) -> usize) -> Result {
        let (mut slots, mut kv_lens, mut offsets) = (Vec::new(), Vec::new(), vec![0]);
        for (place, request) in requests.iter_mut().enumerate() {
            let (first, tokens) = (slots.len(), request.len..request.len + new(request));
            self.q.write(first * HEADS * DIM, &request.project("q", HEADS, tokens.clone()))?;
            self.new_k.write(first * KV_HEADS * DIM, &request.project("k", KV_HEADS, tokens.clone()))?;
            self.new_v.write(first * KV_HEADS * DIM, &request.project("v", KV_HEADS, tokens.clone()))?;
            self.page_table.write(place * MAX_PAGES, &request.pages)?;
            request.len = tokens.end;
            slots.extend(tokens.map(|token| request.slot(token)));
            kv_lens.push(request.len as i32);
            offsets.push(slots.len() as i32);
        }
        slots.resize(self.slots.len(), -1);
        kv_lens.resize(self.kv_lens.len(), 0);
        self.slots.write(0, &slots)?;
        self.kv_lens.write(0, &kv_lens)?;
        Ok(self.cu_seqlens_q.as_mut().map_or(Ok(()), |buffer| buffer.write(0, &offsets))?)
    }

    fn enqueue(&mut self, stream: &Stream, cache: &mut Cache) -> fmha::Result<()> {
        let new = Tensors::new().input(NewK, &self.new_k).input(NewV, &self.new_v).input(Slots, &self.slots);
        self.append.run(stream, new.output(K, &mut cache.k).output(V, &mut cache.v))?;

        let mut tensors = Tensors::new().q(&self.q).k(&cache.k).v(&cache.v);
        if let Some(offsets) = &self.cu_seqlens_q {
            tensors = tensors.cu_seqlens_q(offsets);
        }
        let tensors = tensors.page_table(&self.page_table).kv_lens(&self.kv_lens);
        self.attend.run(stream, tensors.out(&mut self.out).workspace(&mut self.workspace))
    }

    fn check(&self, requests: &[Request], new: fn(&Request) -> usize) -> Result {
        let mut out = self.out.to_vec()?.into_iter();
        requests.iter().try_for_each(|request| {
            request.check(new(request), &out.by_ref().take(new(request) * HEADS * DIM).collect::<Vec<_>>())
        })
    }
}

/// Takes waiting requests, for as long as there are places and pages for them.
fn admit(waiting: &mut VecDeque<Request>, places: usize, cache: &mut Cache) -> Vec<Request> {
    let pages = |request: &Request| request.total.div_ceil(PAGE_SIZE);
    let next = || {
        let mut request = waiting.pop_front_if(|request| pages(request) <= cache.free_pages.len())?;
        request.pages = cache.free_pages.split_off(cache.free_pages.len() - pages(&request));
        Some(request)
    };
    std::iter::from_fn(next).take(places).collect()
}

fn prefill(device: &Device, stream: &Stream, cache: &mut Cache, requests: &mut [Request]) -> Result {
    let prompts = requests.iter().map(|request| request.prompt);
    let (total, max_len) = (prompts.clone().sum(), prompts.max().unwrap_or(0));
    // Planning is cheap, so each batch of prompts has a plan of its own size.
    let mut step = Step::new(device, Queries::Ragged { batch: requests.len(), total, max_len })?;
    step.load(requests, |request| request.prompt)?;
    step.enqueue(stream, cache)?;
    step.check(requests, |request| request.prompt)
}

fn main() -> Result {
    let device = Device::open("auto")?;
    let stream = device.stream()?;
    let elements = PAGES * PAGE_SIZE * KV_HEADS * DIM;
    let free_pages = (0..PAGES as i32).collect();
    let mut cache = Cache { k: device.alloc(elements)?, v: device.alloc(elements)?, free_pages };
    let mut decode = Step::new(&device, Queries::Dense { batch: BATCH, len: 1 })?;
    let mut graph = stream.capture(|| decode.enqueue(&stream, &mut cache))?;

    let sizes = [(30, 5), (7, 2), (100, 3), (1, 6), (64, 4), (15, 3), (45, 2)];
    let request = |(id, (prompt, reply))| Request { id, prompt, total: prompt + reply, len: 0, pages: Vec::new() };
    let mut waiting: VecDeque<_> = sizes.into_iter().enumerate().map(request).collect();
    let mut running = Vec::new();
    while !(waiting.is_empty() && running.is_empty()) {
        let mut admitted = admit(&mut waiting, BATCH - running.len(), &mut cache);
        if !admitted.is_empty() {
            prefill(&device, &stream, &mut cache, &mut admitted)?;
            running.append(&mut admitted);
        }

        decode.load(&mut running, |_| 1)?;
        // SAFETY: `decode` and `cache` still hold the plans and buffers that were captured.
        unsafe { graph.launch(&stream) }?;
        decode.check(&running, |_| 1)?;

        for request in running.extract_if(.., |request| request.len == request.total) {
            println!("request {} is done: {} tokens, all right", request.id, request.total);
            cache.free_pages.extend(request.pages);
        }
    }
    println!("served on {device}");
    Ok(())
}
