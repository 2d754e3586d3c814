//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, ValueEnum};
use fmha::{Arch, DType, Mask, Problem};

/// Fused attention for NVIDIA GPUs. The exit status is 0, 1 if a check finds a wrong result, or 2 for any other fault.
#[derive(Parser)]
#[command(name = "fmha", version, arg_required_else_help = false)]
pub enum Command {
    /// Compute attention for the tensors in a safetensors file.
    Run(Box<Run>),
    /// Take the rows of `x` through an RMS norm and RoPE.
    NormRope(NormRopeFlags),
    /// Write the rows of `new_k` and `new_v` to their slots in `k` and `v`.
    Append(PoolFlags),
    /// Pool the tokens of `kv` and `gate` into compressed entries.
    Compress(CompressFlags),
    /// Choose each query's best keys, as DeepSeek's indexer does, for the tensors in a safetensors file.
    IndexTopk(IndexTopk),
    /// Run the two matrix products with no softmax, and say what a wrong output resembles.
    Diagnose(DeviceChoice),
    /// Show the GPUs, the shipped kernels and the limits.
    Info {
        /// List each kernel.
        #[arg(long)]
        kernels: bool,
    },
}

#[derive(Args)]
pub struct DeviceChoice {
    /// auto, cuda, cuda:N, reference (not for `diagnose`), or the simulator: sim80, sim90, sim100.
    #[arg(long, default_value = "auto", value_name = "D")]
    pub device: String,
    /// Run the sm_80 kernels, on whichever device.
    #[arg(long)]
    sm80: bool,
}

impl DeviceChoice {
    pub fn arch(&self) -> Option<Arch> {
        self.sm80.then_some(Arch::Sm80)
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Run {
    /// The inputs: q, k, v and others by name.
    #[arg(value_name = "CASE.safetensors", required_unless_present = "example")]
    pub case: Option<PathBuf>,
    /// Where `out` and `lse` go.
    #[arg(short, long, value_name = "RESULT.safetensors", required_unless_present_any = ["check", "example"])]
    pub output: Option<PathBuf>,
    /// Take built-in inputs instead of a file, and check the result.
    #[arg(long, conflicts_with_all = ["case", "layout", "transposed_v"])]
    pub example: bool,
    /// Compare with the f64 reference, and print the worst row.
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub device: DeviceChoice,
    #[command(flatten, next_help_heading = "Visible keys")]
    pub visible: Visible,
    #[command(flatten, next_help_heading = "Computation")]
    pub options: Options,
    #[command(flatten, next_help_heading = "Storage")]
    pub storage: Storage,
}

/// What `norm-rope`, `append` and `compress` share.
#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct RowFlags {
    /// The inputs by name, with any pool and state as they are before the call.
    #[arg(value_name = "CASE.safetensors")]
    pub case: PathBuf,
    /// Where the tensors go that the call writes.
    #[arg(short, long, value_name = "RESULT.safetensors", required_unless_present = "check")]
    pub output: Option<PathBuf>,
    /// Compare the rows in bf16 with the f64 reference, and every byte that is made from them with its encoder's.
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub device: DeviceChoice,
    /// What the norm adds to the mean square [default: 1e-6].
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub eps: Option<f32>,
    /// Leave the norm out.
    #[arg(long, conflicts_with = "eps")]
    pub no_norm: bool,
    /// Add the Hadamard rotation, for 128 channels.
    #[arg(long)]
    pub hadamard: bool,
    /// Do not round the f32 scales of the indexer's FP8 rows up to a power of two.
    #[arg(long)]
    pub no_pow2_scale: bool,
}

#[derive(Args)]
pub struct NormRopeFlags {
    #[command(flatten)]
    pub rows: RowFlags,
    /// Give e4m3 codes and `out_scale`; with fp4, of rows that were first rounded to FP4.
    #[arg(long, alias = "quantize", value_parser = ["fp8", "fp4"])]
    pub quantise: Option<String>,
}

#[derive(Args)]
pub struct PoolFlags {
    #[command(flatten)]
    pub rows: RowFlags,
    /// Records of 528 or 288 bytes have their scales right after their codes.
    #[arg(long)]
    pub interleaved: bool,
}

#[derive(Args)]
pub struct CompressFlags {
    #[command(flatten)]
    pub pool: PoolFlags,
    /// Tokens for each entry: 4 or 128.
    #[arg(long, value_name = "N")]
    pub compress_ratio: usize,
}

#[derive(Args)]
pub struct Visible {
    /// Keys up to the query's own; the last query faces the last key.
    #[arg(long)]
    causal: bool,
    /// The last N keys, the query's own included.
    #[arg(long, value_name = "N", conflicts_with_all = ["band", "n_comp"])]
    pub window: Option<usize>,
    /// L keys before the query's own and R after it.
    #[arg(long, value_name = "L,R", value_parser = band, conflicts_with = "n_comp", allow_hyphen_values = true)]
    band: Option<(usize, usize)>,
    /// Only the keys in the query's own chunk of N.
    #[arg(long, value_name = "N", conflicts_with = "n_comp")]
    pub chunk: Option<usize>,
    /// The segmented mask: every query sees the first N keys.
    #[arg(long, value_name = "N")]
    n_comp: Option<usize>,
    /// Only the first N of the other keys are valid.
    #[arg(long, value_name = "N", requires = "n_comp", conflicts_with_all = ["window", "band"])]
    swa_len: Option<usize>,
    /// Tokens for each entry of `extra_k`, where that has `extra_page_table` and no indices.
    #[arg(long, value_name = "N", requires = "window")]
    pub compress_ratio: Option<usize>,
}

impl Visible {
    pub fn mask(&self) -> Mask {
        match (self.n_comp, self.window, self.band) {
            (Some(n_comp), ..) => Mask::Segmented { n_comp, swa_len: self.swa_len, causal: self.causal },
            (_, Some(len), _) => Mask::Window(len),
            (.., Some((left, right))) => Mask::Band { left, right: if self.causal { 0 } else { right } },
            _ if self.causal => Mask::Causal,
            _ => Mask::None,
        }
    }
}

fn band(text: &str) -> Result<(usize, usize), &'static str> {
    let counts = text.split_once(',').and_then(|(left, right)| left.trim().parse().ok().zip(right.trim().parse().ok()));
    counts.ok_or("a band is two counts of keys, such as 127,0")
}

#[derive(Args)]
pub struct Options {
    /// The factor of the scores [default: 1 / sqrt(D)].
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    scale: Option<f32>,
    /// Bound the scores smoothly to plus or minus X.
    #[arg(long, value_name = "X")]
    softcap: Option<f32>,
    /// Split-KV: split each sequence's keys into N parts [default: as many as fill the GPU].
    #[arg(long, value_name = "N")]
    splits: Option<usize>,
    /// Make each row's bits independent of the rest of the batch.
    #[arg(long)]
    batch_invariant: bool,
    /// Occupy at most N SMs [default: all].
    #[arg(long, value_name = "N")]
    max_sms: Option<usize>,
    /// Leave `out` unnormalised, in f32, with `row_max` and `row_sum` beside it.
    #[arg(long, alias = "unnormalized")]
    unnormalised: bool,
    /// Also give `row_max`, each row's largest score.
    #[arg(long)]
    row_max: bool,
}

impl Options {
    pub fn apply(&self, problem: Problem) -> Problem {
        // With no `..`, a flag that is left out here does not compile.
        let &Self { scale, softcap, splits, batch_invariant, max_sms, unnormalised, row_max } = self;
        problem
            .scale(scale.unwrap_or(problem.scale))
            .softcap(softcap)
            .splits(splits)
            .batch_invariant(batch_invariant)
            .max_sms(max_sms)
            .unnormalised(unnormalised)
            .row_max(row_max)
    }
}

#[derive(Args)]
pub struct Storage {
    /// The order of dimensions in q, k, v and the results: tokens or heads first.
    #[arg(long, value_enum, default_value = "bthd", ignore_case = true)]
    pub layout: Order,
    /// Round q, k and v to this type.
    #[arg(long, value_enum, ignore_case = true)]
    pub dtype: Option<Half>,
    /// v is [B,Hkv,D,Tk].
    #[arg(long)]
    pub transposed_v: bool,
    /// In pools of 528 or 288 bytes, each row's scales follow its own codes.
    #[arg(long)]
    pub interleaved: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Order {
    #[value(alias = "bshd")]
    Bthd,
    #[value(alias = "bhsd")]
    Bhtd,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Half {
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["fp16", "float16"])]
    F16,
}

impl From<Half> for DType {
    fn from(half: Half) -> Self {
        match half {
            Half::Bf16 => Self::Bf16,
            Half::F16 => Self::F16,
        }
    }
}

#[derive(Args)]
pub struct IndexTopk {
    /// The inputs: q, k, weights and kv_lens, and perhaps q_scale, page_table and cu_seqlens_q.
    #[arg(value_name = "CASE.safetensors")]
    pub case: PathBuf,
    /// Where `out` goes.
    #[arg(short, long, value_name = "RESULT.safetensors", required_unless_present = "check")]
    pub output: Option<PathBuf>,
    /// The keys that each query chooses.
    #[arg(long, value_name = "N")]
    pub topk: usize,
    /// Tokens for each key.
    #[arg(long, value_name = "N", default_value_t = 4)]
    pub compress_ratio: usize,
    /// CTAs for each tile of queries [default: as the lengths ask].
    #[arg(long, value_name = "N")]
    pub splits: Option<usize>,
    /// Compare with the f64 reference.
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub device: DeviceChoice,
}
