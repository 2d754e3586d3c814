//! Generates greedily with candle-transformers' Llama: with its plain attention, and with its `flash-attn` feature, which
//! Cargo.toml patches to fmha. It fails if the tokens differ.

use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Error, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama, LlamaConfig};
use tokenizers::Tokenizer;

const NEW_TOKENS: usize = 64;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().collect();
    let [_, folder, dtype] = &arguments[..] else { bail!("usage: generate MODEL_FOLDER bf16|f16") };
    let (folder, dtype, device) = (Path::new(folder), dtype.parse()?, Device::new_cuda(0)?);
    let tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::msg)?;
    let config: LlamaConfig = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    let tensors = candle_core::safetensors::load(folder.join("model.safetensors"), &device)?;
    let weights = VarBuilder::from_tensors(tensors, dtype, &device);
    let load = |with_fmha| Model::load(&weights, config.clone().into_config(with_fmha));
    let (plain, fmha) = (load(false)?, load(true)?);

    let mut differing = 0;
    for question in questions() {
        let chat = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
        let prompt = tokenizer.encode(chat, false).map_err(Error::msg)?;
        let (due, found) = (plain.timed(prompt.get_ids())?, fmha.timed(prompt.get_ids())?);
        println!("{:?}", tokenizer.decode(&found.tokens, true).map_err(Error::msg)?);
        for (name, run) in [("plain", &due), ("fmha", &found)] {
            let [prefill, decode] = run.tokens_a_second;
            println!("  {name:5}  prefill of {}: {prefill:.0} tokens/s  decode: {decode:.1} tokens/s", prompt.len());
        }
        match (0..NEW_TOKENS).find(|&step| due.tokens[step] != found.tokens[step]) {
            None => println!("  all {NEW_TOKENS} tokens are the same"),
            Some(step) => {
                let logits = due.logits[step].to_vec1::<f32>()?;
                let [own, other] = [&due, &found].map(|run| logits[run.tokens[step] as usize]);
                println!("  token {step} differs: plain attention gives its own a logit of {own}, and fmha's {other}");
                differing += 1;
            }
        }
    }
    ensure!(differing == 0, "{differing} answers differ");
    Ok(())
}

/// Two short ones, and one long enough for attention to count.
fn questions() -> [String; 3] {
    let list: Vec<_> = (1..=160).map(|n| format!("Box {n} holds {} apples.", n * 7 % 10)).collect();
    [
        "Explain how a rainbow forms.".into(),
        "Write a Python function that tests whether a number is prime.".into(),
        format!("{}\nRepeat this list from its start.", list.join(" ")),
    ]
}

struct Model {
    llama: Llama,
    config: Config,
    dtype: DType,
    device: Device,
}

struct Run {
    tokens: Vec<u32>,
    logits: Vec<Tensor>,
    /// Of the prefill, and of the steps after it.
    tokens_a_second: [f64; 2],
}

impl Model {
    fn load(weights: &VarBuilder, config: Config) -> Result<Self> {
        let llama = Llama::load(weights.clone(), &config)?;
        Ok(Self { llama, config, dtype: weights.dtype(), device: weights.device().clone() })
    }

    /// The first run loads the kernels.
    fn timed(&self, prompt: &[u32]) -> Result<Run> {
        self.generate(prompt)?;
        self.generate(prompt)
    }

    /// It goes on past the end of the answer, so that every run has as many tokens.
    fn generate(&self, prompt: &[u32]) -> Result<Run> {
        let mut cache = Cache::new(true, self.dtype, &self.config, &self.device)?;
        let (mut all, mut logits, mut seconds, mut cached) = (prompt.to_vec(), Vec::new(), [0.0; 2], 0);
        self.device.synchronize()?;
        for step in 0..NEW_TOKENS {
            let start = Instant::now();
            let input = Tensor::new(&all[cached..], &self.device)?.unsqueeze(0)?;
            logits.push(self.llama.forward(&input, cached, &mut cache)?.squeeze(0)?);
            cached = all.len();
            all.push(logits[step].argmax(0)?.to_scalar()?);
            seconds[step.min(1)] += start.elapsed().as_secs_f64();
        }
        let tokens_a_second = [prompt.len() as f64 / seconds[0], (NEW_TOKENS - 1) as f64 / seconds[1]];
        Ok(Run { tokens: all.split_off(prompt.len()), logits, tokens_a_second })
    }
}
