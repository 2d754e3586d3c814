//! The tensor maps of one run.

use fmha_params::attention::Args;
use fmha_params::kv::tma::{KeyMaps, Maps, TensorMap, piece_rows};
use fmha_params::kv::{self, Rope, Storage};
use fmha_params::pipeline::layout::SLAB_COLUMNS;
use fmha_params::tensor::Rows;

use crate::driver::{Queue, Swizzle, TensorMapSpec};
use crate::problem::{dim_beside, saturate};
use crate::{Keys, Problem, Result};

pub(crate) fn encode(queue: &Queue, problem: &Problem, args: &Args) -> Result<Maps> {
    let encoder = Encoder { queue, problem, args };
    let mut maps = encoder.inputs(true)?;
    if !args.outputs.unnormalised {
        maps.out = encoder.subtiles(args.outputs.out, args.v.dim)?;
    }
    Ok(maps)
}

/// The decode kernel needs no pieces of V, and stores by its threads.
pub(super) fn encode_for_decode(queue: &Queue, problem: &Problem, args: &Args) -> Result<Maps> {
    Encoder { queue, problem, args }.inputs(false)
}

struct Encoder<'a> {
    queue: &'a Queue<'a>,
    problem: &'a Problem,
    args: &'a Args,
}

impl Encoder<'_> {
    /// The maps of Q, and of K and V if they are stored as rows.
    fn inputs(&self, values_in_pieces: bool) -> Result<Maps> {
        let (&Problem { q_rope, k_rope, head_dim, .. }, args) = (self.problem, self.args);
        let dim = |has_rope| saturate(dim_beside(has_rope, head_dim));
        let q = self.subtiles(args.q, dim(q_rope) / if self.problem.fp8_queries { 2 } else { 1 })?;
        let q_rope = if q_rope { self.subtiles(args.rope.q, Rope::CHANNELS)? } else { q };
        // A map that is not used must still be valid, as the kernel warms it.
        let unused = KeyMaps { run: q, piece: q, row: q };
        let blocks = |operand: kv::Operand, in_pieces| {
            if matches!(operand.storage, Storage::Plain | Storage::Fp8) {
                self.blocks(operand, in_pieces)
            } else {
                Ok(unused)
            }
        };
        // K comes in pieces only if it is V too, or if a block has more runs than a warp has lanes.
        let keys_in_pieces = args.v.storage == Storage::SameAsKeys || args.schedule.run_rows < 8;
        let k = blocks(kv::Operand { dim: dim(k_rope), ..args.k }, keys_in_pieces)?;
        let v = match k_rope {
            true => blocks(kv::Operand { rows: args.rope.k, dim: Rope::CHANNELS, ..args.k }, keys_in_pieces)?,
            false => blocks(args.v, values_in_pieces)?,
        };
        Ok(Maps { q, out: q, k, v, q_rope })
    }

    fn subtiles(&self, rows: Rows, dim: u32) -> Result<TensorMap> {
        let ([outer, tokens], schedule) = (self.problem.queries.extents(), &self.args.schedule);
        let [outer_stride, token_stride, head_stride] = rows.strides;
        let axes = [(saturate(self.problem.heads), head_stride), (tokens, token_stride), (outer, outer_stride)];
        self.map(rows.address, dim, axes, [schedule.tile_heads, schedule.subtile_tokens])
    }

    fn blocks(&self, operand: kv::Operand, in_pieces: bool) -> Result<KeyMaps> {
        // Two FP8 codes pass for one element.
        let columns = if operand.storage == Storage::Fp8 { operand.dim / 2 } else { operand.dim };
        let Args { batch, pages, schedule, q, .. } = self.args;
        let (outer, tokens) = match self.problem.keys {
            Keys::Paged { .. } => (pages.count, pages.size),
            _ => (batch.size, batch.kv_tokens),
        };
        let [outer_stride, token_stride, head_stride] = operand.rows.strides;
        let axes = [(tokens, token_stride), (saturate(self.problem.kv_heads), head_stride), (outer, outer_stride)];
        // With no keys at all, every load is out of range, but a map cannot be empty.
        let (address, axes) =
            if operand.rows.exists() { (operand.rows.address, axes) } else { (q.address, [(1, 0); 3]) };
        let map = |height| self.map(address, columns, axes, [height, 1]);
        let run = map(schedule.run_rows)?;
        let shorter = |height| if in_pieces && height != schedule.run_rows { map(height) } else { Ok(run) };
        Ok(KeyMaps { run, piece: shorter(piece_rows(schedule.run_rows))?, row: shorter(1)? })
    }

    /// `axes` are the extents and strides outside the channels, innermost first. The box is one slab by `extents`.
    fn map(&self, address: u64, channels: u32, axes: [(u32, u64); 3], extents: [u32; 2]) -> Result<TensorMap> {
        let map = self.queue.encode_tensor_map(&TensorMapSpec {
            dtype: self.problem.dtype,
            address,
            dims: &[channels, axes[0].0, axes[1].0, axes[2].0].map(u64::from),
            strides: &axes.map(|(extent, stride)| if extent == 1 { 16 } else { stride }),
            box_dims: &[SLAB_COLUMNS, extents[0], extents[1], 1],
            swizzle: Swizzle::Bytes128,
        })?;
        Ok(TensorMap(map.0))
    }
}
