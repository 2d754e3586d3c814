//! Bulk and tensor copies, and `st.async`.
//!
//! Shared memory changes at once, but counts as in use until the copy is awaited. Global memory changes only then.

use super::copy::group;
use super::memory::{Data, cache_hints, global, ordering, space};
use super::{Action, effect, unknown};
use crate::fault::{Result, ensure};
use crate::machine::{Cluster, Place, Proxy, Reg, Shared, Signal, Space, Stream, Use, lanes};
use crate::ptx::{Address, Decoder};
use crate::tensor_map::{Swizzle, Tensor};

const COMPLETE_TX: &str = "mbarrier::complete_tx::bytes";

/// Bytes on their way to global memory.
pub(crate) struct BulkStore {
    pub warp: usize,
    pub time: u32,
    address: u64,
    bytes: Vec<u8>,
}

/// The side of a copy that is not its shared-memory buffer.
enum Far {
    Linear { space: Space, address: Address, len: Reg },
    Tensor { map: Address, coordinates: Vec<Reg>, gather: bool },
}

/// What one lane copies: rows that follow each other in shared memory, before the swizzle.
struct Transfer {
    row_len: u32,
    swizzle: Swizzle,
    /// For each row, where its part that is in range lies in global memory, and which part that is.
    rows: Vec<(u64, std::ops::Range<usize>)>,
}

impl Transfer {
    fn len(&self) -> u32 {
        self.row_len * self.rows.len() as u32
    }

    /// Runs of bytes as (shared offset, offset in the rows, length).
    fn runs(&self, start: u32) -> impl Iterator<Item = (u32, usize, u32)> {
        let run = if self.swizzle == Swizzle::None { self.len().max(1) } else { 16 };
        (0..self.len()).step_by(run as usize).map(move |at| (self.swizzle.apply(start + at), at as usize, run))
    }

    /// Adds the rows of the box whose first element is at `corner`.
    fn add_box(&mut self, tensor: &Tensor, corner: &[i64]) -> Result {
        let element = tensor.strides[0] as i64;
        ensure!(corner[0] * element % 16 == 0, Misaligned, "a box at column {} is not 16-byte aligned", corner[0]);
        let clip = |column: i64| ((column - corner[0]) * element).clamp(0, self.row_len.into()) as usize;
        let columns = clip(0)..clip(tensor.dims[0] as i64);
        let first = tensor.address.wrapping_add_signed(corner[0].max(0) * element);
        for mut row in 0..tensor.box_dims[1..tensor.rank].iter().product::<u32>() {
            let address = (1..tensor.rank).try_fold(first, |address, axis| {
                let index = u64::try_from(corner[axis] + i64::from(row % tensor.box_dims[axis])).ok()?;
                row /= tensor.box_dims[axis];
                (index < tensor.dims[axis]).then(|| address.wrapping_add(index.wrapping_mul(tensor.strides[axis])))
            });
            self.rows.push(address.map_or((0, 0..0), |address| (address, columns.clone())));
        }
        Ok(())
    }
}

impl Far {
    fn alignment(&self) -> u32 {
        if matches!(self, Far::Tensor { .. }) { 128 } else { 16 }
    }

    fn resolve(&self, cluster: &mut Cluster, lane: usize, stores: bool) -> Result<Transfer> {
        match self {
            &Far::Linear { space, address, len } => {
                let (row_len, address) =
                    (cluster.bulk_len(len, lane)?, global(cluster.place(space, address, lane, 16)?)?);
                Ok(Transfer { row_len, swizzle: Swizzle::None, rows: vec![(address, 0..row_len as usize)] })
            }
            Far::Tensor { map, coordinates, gather } => {
                let tensor = cluster.tensor(Space::Generic, *map, lane)?;
                let corner: Vec<i64> = coordinates.iter().map(|reg| (cluster.word(*reg, lane) as i32).into()).collect();
                let (rank, row_len) = (tensor.rank, tensor.box_dims[0] * tensor.strides[0] as u32);
                let fills_span = tensor.swizzle == Swizzle::None || row_len == tensor.swizzle.span();
                ensure!(fills_span, Unsupported, "boxes that are narrower than their swizzle are not modelled");
                ensure!(!stores || corner.iter().all(|at| *at >= 0), TensorMap, "a store starts at {corner:?}");
                let mut transfer = Transfer { row_len, swizzle: tensor.swizzle, rows: vec![] };
                if *gather {
                    ensure!(rank == 2 && tensor.box_dims[1] == 1, TensorMap, "a gather needs rank 2 and one-row boxes");
                    corner[1..].iter().try_for_each(|row| transfer.add_box(&tensor, &[corner[0], *row]))?;
                } else {
                    ensure!(rank == corner.len(), TensorMap, "{} coordinates for a map of rank {rank}", corner.len());
                    transfer.add_box(&tensor, &corner)?;
                }
                Ok(transfer)
            }
        }
    }
}

impl Cluster<'_> {
    pub(super) fn tensor(&mut self, space: Space, map: Address, lane: usize) -> Result<Tensor> {
        let (place, mut bytes) = (self.place(space, map, lane, 64)?, [0; 128]);
        ensure!(!matches!(place, Place::Shared(_)), TensorMap, "a tensor map cannot be in shared memory");
        self.load(place, &mut bytes, Use::Read)?;
        Tensor::decode(&bytes)
    }

    fn bulk_len(&self, len: Reg, lane: usize) -> Result<u32> {
        let len = self.word(len, lane);
        ensure!(len.is_multiple_of(16), Misaligned, "a bulk copy of {len} bytes is not a multiple of 16");
        ensure!(len < 1 << 20, OutOfBounds, "a bulk copy of {len} bytes is larger than shared memory");
        Ok(len)
    }

    /// Writes the chosen stores to global memory.
    pub(crate) fn finish_bulk_stores(&mut self, chosen: impl Fn(&BulkStore) -> bool) -> Result {
        let mut stores = self.bulk_stores.extract_if(.., |store| chosen(store));
        stores.try_for_each(|store| self.global.write(store.address, &store.bytes))
    }

    /// The CTAs of a multicast mask.
    pub(super) fn multicast(&self, mask: Reg, lane: usize) -> Result<impl Iterator<Item = usize> + use<>> {
        let (mask, ctas) = (self.word(mask, lane) & 0xFFFF, self.ctas.len());
        ensure!(mask != 0 && mask >> ctas == 0, OutOfBounds, "multicast mask {mask:#b} in a cluster of {ctas}");
        Ok(lanes(mask))
    }

    /// Writes to some CTA's shared memory on behalf of an mbarrier there. Whoever sees the bytes arrive knows that
    /// the warp got as far as sending them.
    fn push(&mut self, to: Shared, bytes: &[u8], barrier: Shared, proxy: Proxy) -> Result {
        ensure!(barrier.cta == to.cta, Barrier, "the mbarrier is not in the destination's CTA");
        let (barrier, len) = (self.mbarrier(barrier)?, bytes.len() as u32);
        self.touch(to, len, self.access_until(Use::Write, barrier), proxy)?.copy_from_slice(bytes);
        self.warps[self.current].release(&mut self.mbarriers[barrier].gathering);
        self.send(barrier, Signal::Bytes(len));
        Ok(())
    }
}

pub(super) fn decode(d: &mut Decoder) -> Result<Action> {
    d.require(&["async"])?;
    if let Some(action) = group(d, Stream::Bulk) {
        return action;
    }
    let (tensor, gather) = (d.has("tensor"), d.has("tile::gather4"));
    let rank = d.modifier(|name| name.strip_suffix('d')?.parse::<usize>().ok());
    d.ignore(&["tile"]);
    let far = |d: &mut Decoder| -> Result<_> {
        let (map, coordinates) = d.tensor()?;
        ensure!(coordinates.len() == if gather { 5 } else { rank.unwrap_or(0) }, Unsupported, "wrong coordinate count");
        Ok((map, coordinates))
    };
    let finish = |d: &mut Decoder, (address, coordinates)| match tensor {
        true => Ok(Far::Tensor { map: address, coordinates, gather }),
        false => d.source().map(|len| Far::Linear { space: Space::Global, address, len }),
    };
    let action = match (d.has("prefetch"), space(d), space(d)) {
        (true, Space::Global, Space::Generic) => {
            let (source, _) = (far(d)?, d.require(&["L2"])?);
            let far = finish(d, source)?;
            effect(move |cluster| lanes(cluster.mask).try_for_each(|lane| far.resolve(cluster, lane, false).map(drop)))
        }
        (false, Space::Global, Space::Shared) => {
            let (destination, buffer) = (far(d)?, d.address()?);
            d.require(&["bulk_group"])?;
            store(buffer, finish(d, destination)?)
        }
        (false, to @ (Space::Shared | Space::Cluster), Space::Global) => {
            let (buffer, source) = (d.address()?, far(d)?);
            let far = finish(d, source)?;
            load(d, to, buffer, far)
        }
        (false, Space::Cluster, Space::Shared) if !tensor => between_ctas(d),
        _ => Err(unknown()),
    };
    cache_hints(d)?;
    action
}

fn load(d: &mut Decoder, space: Space, buffer: Address, far: Far) -> Result<Action> {
    d.require(&[COMPLETE_TX])?;
    let paired = d.any(&["cta_group::1", "cta_group::2"]) == Some("cta_group::2");
    let (barrier, multicast) = (d.address()?, d.has("multicast::cluster").then(|| d.source()).transpose()?);
    effect(move |cluster| {
        for lane in lanes(cluster.mask) {
            let transfer = far.resolve(cluster, lane, false)?;
            let mut bytes = vec![0; transfer.len() as usize];
            for ((address, part), row) in transfer.rows.iter().zip(bytes.chunks_mut(transfer.row_len.max(1) as usize)) {
                if !part.is_empty() {
                    cluster.global()?.read(*address, &mut row[part.clone()])?;
                }
            }
            let to = cluster.shared(space, buffer, lane, far.alignment())?;
            let barrier = cluster.shared(if paired { Space::Cluster } else { space }, barrier, lane, 8)?;
            // With `.cta_group::2` the barrier's address chooses the even or the odd CTA of each destination's pair.
            let signalled = |cta: usize| if paired { cta & !1 | barrier.cta & 1 } else { cta };
            let near = multicast.is_some() || signalled(to.cta) == barrier.cta;
            ensure!(near, Barrier, "the mbarrier is not in the destination's CTA");
            for cta in multicast.map_or(Ok(vec![to.cta]), |mask| cluster.multicast(mask, lane).map(Vec::from_iter))? {
                let barrier = cluster.mbarrier(Shared { cta: signalled(cta), ..barrier })?;
                let access = cluster.access_until(Use::Write, barrier);
                for (offset, at, len) in transfer.runs(to.offset) {
                    let piece = cluster.touch(Shared { cta, offset }, len, access, Proxy::Async)?;
                    piece.copy_from_slice(&bytes[at..][..len as usize]);
                }
                cluster.send(barrier, Signal::Bytes(transfer.len()));
            }
        }
        Ok(())
    })
}

fn store(buffer: Address, far: Far) -> Result<Action> {
    effect(move |cluster| {
        let (warp, time) = (cluster.current, cluster.warp().issue(Stream::Bulk));
        let access = cluster.access(Use::Read, Stream::Bulk);
        for lane in lanes(cluster.mask) {
            let (transfer, mut bytes) = (far.resolve(cluster, lane, true)?, vec![]);
            let from = cluster.shared(Space::Shared, buffer, lane, far.alignment())?;
            for (offset, _, len) in transfer.runs(from.offset) {
                bytes.extend_from_slice(cluster.touch(Shared { offset, ..from }, len, access, Proxy::Async)?);
            }
            for ((address, part), row) in transfer.rows.iter().zip(bytes.chunks(transfer.row_len.max(1) as usize)) {
                if !part.is_empty() {
                    cluster.global()?.check(*address, part.len())?;
                    cluster.bulk_stores.push(BulkStore {
                        warp,
                        time,
                        address: *address,
                        bytes: row[part.clone()].into(),
                    });
                }
            }
        }
        Ok(())
    })
}

fn between_ctas(d: &mut Decoder) -> Result<Action> {
    d.require(&[COMPLETE_TX])?;
    let (destination, source, len, barrier) = (d.address()?, d.address()?, d.source()?, d.address()?);
    effect(move |cluster| {
        for lane in lanes(cluster.mask) {
            let (from, len) = (cluster.shared(Space::Shared, source, lane, 16)?, cluster.bulk_len(len, lane)?);
            let barrier = cluster.shared(Space::Cluster, barrier, lane, 8)?;
            let access = cluster.access_until(Use::Read, cluster.mbarrier(barrier)?);
            let bytes = cluster.touch(from, len, access, Proxy::Async)?.to_vec();
            cluster.push(cluster.shared(Space::Cluster, destination, lane, 16)?, &bytes, barrier, Proxy::Async)?;
        }
        Ok(())
    })
}

pub(super) fn store_async(d: &mut Decoder) -> Result<Action> {
    d.require(&[COMPLETE_TX])?;
    d.ignore(&["weak"]);
    let (_, space, address, regs, barrier) = (ordering(d), space(d), d.address()?, d.sources()?, d.address()?);
    let data = Data::new(d, regs)?;
    effect(move |cluster| {
        for lane in lanes(cluster.mask) {
            let (to, bytes) = (cluster.shared(space, address, lane, data.len() as u32)?, data.bytes(cluster, lane));
            cluster.push(to, &bytes[..data.len()], cluster.shared(space, barrier, lane, 8)?, Proxy::Generic)?;
        }
        Ok(())
    })
}
