//! The two products of attention, for the 64 rows of a warpgroup.

use fmha_params::pipeline::layout::ROW_BYTES;

use crate::pipeline::tile::Tile;
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{pin, wgmma_e4m3};

/// Registers lent to a running product. Only waiting gives them back, so an early use does not compile.
#[must_use]
pub struct InFlight<const N: usize>([f32; N]);

impl<const N: usize> InFlight<N> {
    /// Waits for the product. `LATER` is the number of products started after it, which may go on running.
    pub fn wait<const LATER: u32>(mut self) -> [f32; N] {
        wgmma::wait::<LATER>();
        pin(&mut self.0);
        self.0
    }
}

/// Starts `Q K^T`.
pub fn scores<const DIM: u32, const KEYS: u32, const N: usize>(
    query: Tile<64, DIM>,
    keys: Tile<KEYS, DIM>,
) -> InFlight<N>
where
    [f32; N]: Accumulator,
{
    const { assert!(2 * N == KEYS as usize) };
    let query = query.afresh();
    wgmma::fence();
    // SAFETY: the accumulator goes into an `InFlight`.
    let mut scores = unsafe { <[f32; N]>::product::<0, 0>(query.column_step(0), keys.column_step(0)) };
    for step in 1..DIM / 16 {
        // SAFETY: likewise.
        unsafe { scores.add_product::<0, 0>(query.column_step(step), keys.column_step(step)) };
    }
    wgmma::commit();
    InFlight(scores)
}

/// Starts `output + P V`, or without `keep` just `P V`.
///
/// P is packed scores: the two layouts match, so they need no shuffle.
pub fn accumulate<const DIM: u32, const KEYS: u32, const N: usize, const P: usize>(
    mut output: [f32; N],
    keep: bool,
    mut probs: [u32; P],
    values: Tile<KEYS, DIM>,
) -> InFlight<N>
where
    [f32; N]: Accumulator,
{
    const { assert!(2 * N == DIM as usize && 4 * P == KEYS as usize) };
    pin(&mut output);
    pin(&mut probs);
    wgmma::fence();
    for step in 0..P / 4 {
        let a = core::array::from_fn(|i| probs[4 * step + i]);
        // SAFETY: the accumulator goes into an `InFlight`, and the probabilities were given up by the caller.
        unsafe { output.add_register_product::<1>(a, values.row_step(step as u32), keep | (step > 0)) };
    }
    wgmma::commit();
    InFlight(output)
}

/// Starts `Q K^T` over so many `CHANNELS` of e4m3, which lie two to a column.
pub fn e4m3_scores<const CHANNELS: u32, const COLUMNS: u32>(
    query: Tile<64, COLUMNS>,
    keys: Tile<128, COLUMNS>,
) -> InFlight<64> {
    let query = query.afresh();
    wgmma::fence();
    // SAFETY: the accumulator goes into an `InFlight`.
    let mut scores = unsafe { wgmma_e4m3::shared_product(query.column_step(0), keys.column_step(0)) };
    for step in 1..CHANNELS / 32 {
        // SAFETY: likewise.
        unsafe { wgmma_e4m3::add_shared_product(&mut scores, query.column_step(step), keys.column_step(step)) };
    }
    wgmma::commit();
    InFlight(scores)
}

/// Starts `P V` in e4m3 for 64 channels, which are the rows of `values`. The `probs` must not change until it has ended.
///
/// It may overwrite a result that has been `used`. The assembler must not know that, or it would start the product
/// before that use, on more registers than there are.
pub fn e4m3_values(probs: &[u32; 16], values: Tile<64, 64>, used: Option<[f32; 32]>) -> InFlight<32> {
    let (a, first) = (|step: usize| probs.as_chunks().0[step], values.column_step(0));
    let (mut output, never) = (used.unwrap_or([0.0; 32]), hidden_false(values));
    wgmma::fence();
    // SAFETY: the accumulator goes into an `InFlight`, and the probabilities are only read.
    unsafe {
        match used {
            Some(_) => wgmma_e4m3::add_product_if(&mut output, a(0), first, never),
            None => output = wgmma_e4m3::product(a(0), first),
        }
    }
    for step in 1..4 {
        // SAFETY: likewise.
        unsafe { wgmma_e4m3::add_product(&mut output, a(step), values.column_step(step as u32)) };
    }
    wgmma::commit();
    InFlight(output)
}

/// Like [`e4m3_scores`] for one `half` of the keys, over a result that has been `used`.
pub fn e4m3_half_scores<const CHANNELS: u32, const COLUMNS: u32>(
    query: Tile<64, COLUMNS>,
    keys: Tile<128, COLUMNS>,
    half: u32,
    mut used: [f32; 32],
) -> InFlight<32> {
    let (query, never) = (query.afresh(), hidden_false(keys));
    wgmma::fence();
    for step in 0..CHANNELS / 32 {
        let (a, b) = (query.column_step(step), keys.column_step(step).advance(half * 64 * ROW_BYTES));
        // SAFETY: the accumulator goes into an `InFlight`.
        unsafe { wgmma_e4m3::add_narrow_shared_product_if(&mut used, a, b, never || step != 0) };
    }
    wgmma::commit();
    InFlight(used)
}

/// False, in a way that the assembler cannot see through: no tile lies at address 1.
fn hidden_false<const ROWS: u32, const COLUMNS: u32>(tile: Tile<ROWS, COLUMNS>) -> bool {
    tile.slab_row(0, 0) == 1
}
