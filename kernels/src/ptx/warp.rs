//! What the 32 lanes of a warp do together. All of them must make the same call.

use fmha_params::Span;

/// This thread's number in its warp.
pub fn lane() -> u32 {
    super::cta::thread() % 32
}

/// [`lane`], unknown to the compiler and the assembler, which would otherwise keep all that is made from it in
/// registers.
pub fn lane_afresh() -> u32 {
    from_lane(lane(), lane()) % 32
}

/// [`lane`], read anew from a register of its own. That is slow, but leaves nothing to keep for a path that is rare.
pub fn lane_by_hardware() -> u32 {
    let lane: u32 = pure!(reg32: "mov.u32 {}, %laneid;");
    lane % 32
}

/// This warp's number in its CTA.
pub fn index() -> u32 {
    uniform(super::cta::thread() / 32)
}

macro_rules! collective {
    ($template:expr, $($operands:tt)*) => {{
        let result;
        // SAFETY: it reads and writes registers only.
        unsafe { core::arch::asm!($template, out(reg32) result, $($operands)*, options(nomem, nostack)) };
        result
    }};
}

/// The `value` of lane `source`.
pub fn from_lane(value: u32, source: u32) -> u32 {
    collective!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;", in(reg32) value, in(reg32) source)
}

/// The `value` of the lane that is `distance` before this one, or 0 if there is none.
pub fn from_below_or_zero(value: u32, distance: u32) -> u32 {
    collective!(
        "{{ .reg .pred p; .reg .b32 v; shfl.sync.up.b32 v|p, {1}, {2}, 0, -1; selp.u32 {0}, v, 0, p; }}",
        in(reg32) value, in(reg32) distance
    )
}

/// [`from_lane`] for a global address.
pub fn address_from_lane(address: u64, source: u32) -> u64 {
    address_from_neighbour::<32>(address, source)
}

/// The `value` of lane `index` in this lane's aligned group of `LANES`.
pub fn from_neighbour<const LANES: u32>(value: u32, index: u32) -> u32 {
    collective!("shfl.sync.idx.b32 {}, {}, {}, {}, -1;", in(reg32) value, in(reg32) index, const (32 - LANES) << 8 | 31)
}

/// [`from_neighbour`] for a global address.
pub fn address_from_neighbour<const LANES: u32>(address: u64, index: u32) -> u64 {
    let [low, high] = [address as u32, (address >> 32) as u32].map(|half| from_neighbour::<LANES>(half, index));
    u64::from(high) << 32 | u64::from(low)
}

/// The `value` of the lane that has this one's place in `quad`, one of the eight aligned groups of four.
pub fn from_quad(value: u32, quad: u32) -> u32 {
    collective!("shfl.sync.idx.b32 {}, {}, {}, 0x31F, -1;", in(reg32) value, in(reg32) 4 * quad)
}

/// A value that all lanes share, in a form from which the assembler can tell that they do.
pub fn uniform(value: u32) -> u32 {
    from_lane(value, 0)
}

/// [`uniform`] for both ends of a span.
pub fn uniform_span(span: Span) -> Span {
    Span { start: uniform(span.start), end: uniform(span.end) }
}

/// Whether this is the one lane that the warp chooses, in a way from which the assembler can tell that it is alone.
#[cfg(not(arch = "sm80"))]
pub fn is_chosen() -> bool {
    let chosen: u32 = collective!("{{ .reg .pred p; elect.sync _|p, {1}; selp.u32 {0}, 1, 0, p; }}", const -1);
    chosen != 0
}

/// Runs `role` in that lane.
#[cfg(not(arch = "sm80"))]
pub fn alone(role: impl FnOnce()) {
    if is_chosen() {
        role();
    }
    sync();
}

/// The `value` of the lane whose number differs from this one's in the bits of `mask`.
pub fn exchange(value: u32, mask: u32) -> u32 {
    collective!("shfl.sync.bfly.b32 {}, {}, {}, 31, -1;", in(reg32) value, in(reg32) mask)
}

/// [`exchange`] for an `f32`.
pub fn exchange_f32(value: f32, mask: u32) -> f32 {
    f32::from_bits(exchange(value.to_bits(), mask))
}

/// Folds `value` over each aligned group of `LANES` lanes; every lane gets its group's result.
pub fn reduce<const LANES: u32>(value: f32, fold: impl Fn(f32, f32) -> f32) -> f32 {
    (0..LANES.ilog2()).fold(value, |value, step| fold(value, exchange_f32(value, 1 << step)))
}

/// The sum of `value` over all lanes.
pub fn sum(value: u32) -> u32 {
    collective!("redux.sync.add.u32 {}, {}, -1;", in(reg32) value)
}

/// The largest `value` of any lane.
pub fn max(value: u32) -> u32 {
    collective!("redux.sync.max.u32 {}, {}, -1;", in(reg32) value)
}

/// The sum of `value` over the lanes up to and including this one.
pub fn running_sum(value: u32) -> u32 {
    [1, 2, 4, 8, 16].into_iter().fold(value, |sum, distance| {
        let earlier = from_lane(sum, lane().wrapping_sub(distance) % 32);
        sum.wrapping_add(if lane() >= distance { earlier } else { 0 })
    })
}

/// Whether `condition` holds in any lane.
pub fn any(condition: bool) -> bool {
    let any: u32 = collective!(
        "{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.any.pred p, p, -1; selp.u32 {0}, 1, 0, p; }}",
        in(reg32) u32::from(condition)
    );
    any != 0
}

/// One bit for each lane in which `condition` holds.
pub fn ballot(condition: bool) -> u32 {
    collective!("{{ .reg .pred p; setp.ne.u32 p, {1}, 0; vote.sync.ballot.b32 {0}, p, -1; }}", in(reg32) u32::from(condition))
}

/// Waits for all lanes, and orders their memory accesses.
pub fn sync() {
    // SAFETY: it touches no memory.
    unsafe { ordered!("bar.warp.sync -1;") }
}
