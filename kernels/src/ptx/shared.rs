//! Shared memory, by 32-bit addresses. A wrong address traps or spoils this CTA's own data; it reaches nothing else.

core::arch::global_asm!(".extern .shared .align 1024 .b8 shared_memory[];");

/// Where the CTA's shared memory starts.
pub fn base() -> u32 {
    pure!(reg32: "mov.u32 {}, shared_memory;")
}

/// [`base`], computed again. What two roles make from one value is made before they part, and takes a register in both.
pub fn base_afresh() -> u32 {
    let base;
    // SAFETY: it only writes a register.
    unsafe { ordered!("mov.u32 {}, shared_memory;", out(reg32) base) };
    base
}

/// Loads one word.
pub fn load(address: u32) -> u32 {
    let word;
    // SAFETY: no Rust reference points into shared memory.
    unsafe { ordered!("ld.shared.b32 {}, [{}];", out(reg32) word, in(reg32) address) };
    word
}

/// Loads one word in the lanes with `condition`. The others get `otherwise`.
pub fn load_or(condition: bool, address: u32, otherwise: u32) -> u32 {
    let mut word = otherwise;
    // SAFETY: no Rust reference points into shared memory.
    unsafe { only_if!(condition, "ld.shared.b32 {1}, [{2}];", inout(reg32) word, in(reg32) address) };
    word
}

/// Stores one word in the lanes with `condition`.
pub fn store_if(condition: bool, address: u32, word: u32) {
    // SAFETY: no Rust reference points into shared memory.
    unsafe { only_if!(condition, "st.shared.b32 [{1}], {2};", in(reg32) address, in(reg32) word) }
}

/// Adds one to a word, atomically. Lanes that name the same word take no longer for it.
pub fn increment(address: u32) {
    // SAFETY: no Rust reference points into shared memory.
    unsafe { ordered!("red.shared.add.u32 [{}], 1;", in(reg32) address) }
}

/// Loads one byte.
pub fn load_byte(address: u32) -> u32 {
    let byte;
    // SAFETY: no Rust reference points into shared memory.
    unsafe { ordered!("ld.shared.u8 {}, [{}];", out(reg32) byte, in(reg32) address) };
    byte
}

/// Loads 2 or 4 words, aligned to their size.
pub fn load_words<const N: usize>(address: u32) -> [u32; N] {
    let [mut a, mut b, mut c, mut d] = [0u32; 4];
    // SAFETY: no Rust reference points into shared memory.
    unsafe {
        match N {
            2 => ordered!("ld.shared.v2.b32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b, in(reg32) address),
            4 => ordered!(
                "ld.shared.v4.b32 {{{}, {}, {}, {}}}, [{}];",
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) address
            ),
            _ => const { assert!(matches!(N, 2 | 4)) },
        }
    }
    core::array::from_fn(|i| [a, b, c, d][i])
}

/// Loads four words in the lanes with `condition`. The others get zeros.
pub fn load_words_or_zeros(condition: bool, address: u32) -> [u32; 4] {
    let [mut a, mut b, mut c, mut d] = [0u32; 4];
    // SAFETY: no Rust reference points into shared memory.
    unsafe {
        only_if!(
            condition, "ld.shared.v4.b32 {{{1}, {2}, {3}, {4}}}, [{5}];",
            inout(reg32) a, inout(reg32) b, inout(reg32) c, inout(reg32) d, in(reg32) address
        )
    };
    [a, b, c, d]
}

/// Stores 2 or 4 words, aligned to their size, in the lanes with `condition`.
pub fn store_words_if<const N: usize>(condition: bool, address: u32, words: [u32; N]) {
    let [a, b, c, d] = core::array::from_fn(|i| words[i % N]);
    // SAFETY: no Rust reference points into shared memory.
    unsafe {
        match N {
            2 => {
                only_if!(condition, "st.shared.v2.b32 [{1}], {{{2}, {3}}};", in(reg32) address, in(reg32) a, in(reg32) b)
            }
            4 => only_if!(
                condition, "st.shared.v4.b32 [{1}], {{{2}, {3}, {4}, {5}}};",
                in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d
            ),
            _ => const { assert!(matches!(N, 2 | 4)) },
        }
    }
}

/// Stores four 8 x 8 matrices of a warp's fragment. Lane `l` gives the address of row `l % 8` of matrix `l / 8`.
#[cfg(not(arch = "sm80"))]
pub fn store_matrices(address: u32, [a, b, c, d]: [u32; 4]) {
    // SAFETY: no Rust reference points into shared memory.
    unsafe {
        ordered!(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
            in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d
        )
    }
}

/// Stores the transposes of two such matrices.
#[cfg(not(arch = "sm80"))]
pub fn store_two_transposed(address: u32, [a, b]: [u32; 2]) {
    // SAFETY: no Rust reference points into shared memory.
    unsafe {
        ordered!(
            "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [{}], {{{}, {}}};",
            in(reg32) address, in(reg32) a, in(reg32) b
        )
    }
}

/// Makes this thread's stores visible to TMA and the tensor cores. It goes between the stores and the signal.
#[cfg(not(arch = "sm80"))]
pub fn fence_for_async() {
    // SAFETY: it only orders accesses.
    unsafe { ordered!("fence.proxy.async.shared::cta;") }
}
