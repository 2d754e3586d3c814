//! One DeepSeek-V4 attention layer of each kind, over FP8 pools: append, prefill, then decode under a CUDA graph.
//!
//! Window-only and HCA layers need no index lists. A CSA layer takes the lists that the model's indexer makes.

mod common;

use std::ops::Range;

use common::{Result, activations, check};
use fmha::Operand::*;
use fmha::{
    Append, Buffer, DType, Device, Format, Keys, Memory, Operand, Plan, Pool, Problem, Queries, Selection, Stream,
    Tensors, bf16, reference,
};

/// V4-Flash's 64 heads, shared among 8 GPUs.
const HEADS: usize = 8;
const DIM: usize = 512;
const WINDOW: usize = 128;
/// The model takes 512 or 1,024. Fewer make a choice necessary in a sequence this short.
const TOPK: usize = 16;
/// The first token to be decoded completes an entry of both kinds.
const PROMPT: usize = 127;
const TOTAL: usize = 131;
const PAGES: usize = 3;
const PAGE_SIZE: usize = 64;
const POOL_BYTES: usize = PAGES * PAGE_SIZE * 584;
/// The request's pages, in both pools.
const PAGE_TABLE: [i32; PAGES] = [2, 0, 1];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    WindowOnly,
    /// Sees every completed entry of 128 tokens.
    Hca,
    /// Sees the best of the completed entries of 4 tokens.
    Csa,
}

impl Kind {
    fn ratio(self) -> Option<usize> {
        match self {
            Self::WindowOnly => None,
            Self::Hca => Some(128),
            Self::Csa => Some(4),
        }
    }

    fn problem(self, tokens: usize) -> Problem {
        let pool = |selection| Pool::new(Format::Fp8V4, PAGES, PAGE_SIZE, selection);
        let listed = |topk| pool(Selection::Listed { topk, lens: false });
        let keys = match self {
            Self::Csa => Keys::Gathered { pool: listed(WINDOW), extra: Some(listed(TOPK)) },
            _ => Keys::Gathered {
                pool: pool(Selection::Window { len: WINDOW, max_pages: PAGES }),
                extra: self.ratio().map(|ratio| pool(Selection::Compressed { ratio, max_pages: PAGES })),
            },
        };
        Problem::new(DType::Bf16, HEADS, DIM, Queries::Dense { batch: 1, len: tokens }, keys)
            .sink(true)
            .inverse_rope(TOTAL)
    }

    /// The index tensors that the layer reads for these tokens.
    fn indices(self, tokens: Range<usize>) -> Vec<(Operand, Vec<i32>)> {
        let mut tensors = vec![(Positions, tokens.clone().map(|token| token as i32).collect())];
        if self == Self::Csa {
            // The latest entries stand in for the indexer's choice, and -1 fills a list up.
            let latest = |count, end: usize| (1..=count).map(move |back| end.checked_sub(back).map_or(-1, slot));
            tensors.push((Indices, tokens.clone().flat_map(|token| latest(WINDOW, token + 1)).collect()));
            tensors.push((ExtraIndices, tokens.flat_map(|token| latest(TOPK, (token + 1) / 4)).collect()));
        } else {
            tensors.extend([(KvLens, vec![tokens.end as i32]), (PageTable, PAGE_TABLE.to_vec())]);
            tensors.extend(self.ratio().map(|_| (ExtraPageTable, PAGE_TABLE.to_vec())));
        }
        tensors
    }
}

fn slot(row: usize) -> i32 {
    PAGE_TABLE[row / PAGE_SIZE] * PAGE_SIZE as i32 + (row % PAGE_SIZE) as i32
}

/// The cosines and then the sines of each position. The compressed layers' own frequencies are left out here.
fn rope_table() -> Vec<f32> {
    let angles = |position: usize| (0..32).map(move |pair| position as f64 * 1e4_f64.powf(f64::from(pair) / -32.0));
    let row = |position| angles(position).map(f64::cos).chain(angles(position).map(f64::sin));
    (0..TOTAL).flat_map(row).map(|value| value as f32).collect()
}

fn append(tokens: usize) -> Append {
    Append::new(DType::Bf16, tokens, 1, DIM, PAGES, PAGE_SIZE).format(Format::Fp8V4)
}

/// A tensor on the device, and on the host for the reference.
struct Mirrored<T: fmha::Scalar> {
    host: Vec<T>,
    device: Buffer<T>,
}

impl<T: fmha::Scalar> Mirrored<T> {
    fn new(device: &Device, host: Vec<T>) -> Result<Self> {
        Ok(Self { device: device.upload(&host)?, host })
    }

    fn set(&mut self, host: Vec<T>) -> Result {
        self.host = host;
        Ok(self.device.write(0, &self.host)?)
    }

    fn side(&self, host: bool) -> &dyn Memory {
        if host { &self.host } else { &self.device }
    }
}

struct Layer {
    kind: Kind,
    /// The window rows, and the compressed entries if there are any, each with its tokens a row.
    pools: Vec<(Mirrored<u8>, usize)>,
    sink: Mirrored<f32>,
    rope_table: Mirrored<f32>,
}

/// The inputs of a step of a fixed number of tokens.
struct Inputs {
    q: Mirrored<bf16>,
    indices: Vec<(Operand, Mirrored<i32>)>,
    /// For each pool, a row and a slot a token. A token that completes no entry has slot -1.
    rows: Vec<(Mirrored<bf16>, Mirrored<i32>)>,
}

impl Inputs {
    fn attention<'a>(&'a self, layer: &'a Layer, host: bool) -> Tensors<'a> {
        let pools = [K, ExtraK].into_iter().zip(&layer.pools).map(|(operand, (pool, _))| (operand, pool.side(host)));
        let indices = self.indices.iter().map(|(operand, tensor)| (*operand, tensor.side(host)));
        let tensors = Tensors::new().q(self.q.side(host)).sink(layer.sink.side(host));
        let tensors = tensors.input(RopeTable, layer.rope_table.side(host));
        pools.chain(indices).fold(tensors, |tensors, (operand, buffer)| tensors.input(operand, buffer))
    }
}

struct Step {
    tokens: usize,
    append: Plan,
    attend: Plan,
    inputs: Inputs,
    out: Buffer<bf16>,
    workspace: Buffer<u8>,
}

impl Step {
    fn new(device: &Device, layer: &Layer, tokens: usize) -> Result<Self> {
        let attend = layer.kind.problem(tokens).plan(device)?;
        let zeros = |heads| Mirrored::new(device, vec![bf16::ZERO; tokens * heads * DIM]);
        let indices =
            layer.kind.indices(0..tokens).into_iter().map(|(name, values)| Ok((name, Mirrored::new(device, values)?)));
        let rows = layer.pools.iter().map(|_| Ok((zeros(1)?, Mirrored::new(device, vec![-1; tokens])?)));
        Ok(Self {
            tokens,
            append: append(tokens).plan(device)?,
            inputs: Inputs {
                q: zeros(HEADS)?,
                indices: indices.collect::<Result<_>>()?,
                rows: rows.collect::<Result<_>>()?,
            },
            out: device.alloc(tokens * HEADS * DIM)?,
            workspace: device.alloc(attend.workspace_bytes())?,
            attend,
        })
    }

    /// Stands in for the model's projections, compressor and indexer, from token `first` on.
    fn load(&mut self, layer: &Layer, first: usize) -> Result {
        let tokens = first..first + self.tokens;
        self.inputs.q.set(activations(first, self.tokens * HEADS * DIM))?;
        for ((_, tensor), (_, values)) in self.inputs.indices.iter_mut().zip(layer.kind.indices(tokens.clone())) {
            tensor.set(values)?;
        }
        for ((rows, slots), &(_, ratio)) in self.inputs.rows.iter_mut().zip(&layer.pools) {
            rows.set(activations((first, ratio), self.tokens * DIM))?;
            slots.set(
                tokens.clone().map(|token| if (token + 1) % ratio == 0 { slot(token / ratio) } else { -1 }).collect(),
            )?;
        }
        Ok(())
    }

    fn enqueue(&mut self, stream: &Stream, layer: &mut Layer) -> fmha::Result<()> {
        for ((rows, slots), (pool, _)) in self.inputs.rows.iter().zip(&mut layer.pools) {
            let new = Tensors::new().input(NewK, &rows.device).input(Slots, &slots.device);
            self.append.run(stream, new.output(K, &mut pool.device))?;
        }
        self.attend.run(stream, self.inputs.attention(layer, false).out(&mut self.out).workspace(&mut self.workspace))
    }

    /// Does the same step on the host, and compares.
    fn check(&self, layer: &mut Layer) -> Result {
        for ((rows, slots), (pool, _)) in self.inputs.rows.iter().zip(&mut layer.pools) {
            let new = Tensors::new().input(NewK, &rows.host).input(Slots, &slots.host);
            reference::append(&append(self.tokens), new.output(K, &mut pool.host))?;
        }
        check(&layer.kind.problem(self.tokens), self.inputs.attention(layer, true), &self.out.to_vec()?)
    }
}

fn serve(device: &Device, stream: &Stream, kind: Kind) -> Result {
    // Bytes of 0xff are NaN, which must never reach a result.
    let pool = |ratio| Ok((Mirrored::new(device, vec![0xff; POOL_BYTES])?, ratio));
    let mut layer = Layer {
        kind,
        pools: [1].into_iter().chain(kind.ratio()).map(pool).collect::<Result<_>>()?,
        sink: Mirrored::new(device, activations("sink", HEADS).into_iter().map(bf16::to_f32).collect())?,
        rope_table: Mirrored::new(device, rope_table())?,
    };

    let mut prefill = Step::new(device, &layer, PROMPT)?;
    prefill.load(&layer, 0)?;
    prefill.enqueue(stream, &mut layer)?;
    prefill.check(&mut layer)?;

    let mut decode = Step::new(device, &layer, 1)?;
    let mut graph = stream.capture(|| decode.enqueue(stream, &mut layer))?;
    for token in PROMPT..TOTAL {
        decode.load(&layer, token)?;
        // SAFETY: `decode` and `layer` still hold the plans and buffers that were captured.
        unsafe { graph.launch(stream) }?;
        decode.check(&mut layer)?;
    }
    println!("{kind:?}: {PROMPT} tokens prefilled and {} decoded, all right on {device}", TOTAL - PROMPT);
    Ok(())
}

fn main() -> Result {
    let device = Device::open("auto")?;
    let stream = device.stream()?;
    [Kind::WindowOnly, Kind::Hca, Kind::Csa].into_iter().try_for_each(|kind| serve(&device, &stream, kind))
}
