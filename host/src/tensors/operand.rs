//! The names of the tensors.

use std::fmt;

macro_rules! operands {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)*) => {
        /// The part that a tensor plays in an operation.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Operand {
            $($(#[$doc])* $variant,)*
        }

        impl Operand {
            /// Every operand.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in messages, case files and Python.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

operands! {
    /// The queries.
    Q "q",
    /// The keys, their cache, or the first sparse pool.
    K "k",
    /// The values, or their cache.
    V "v",
    /// The result.
    Out "out",
    /// The natural logarithm of each row's sum of exponentials.
    #[doc(alias("logsumexp", "softmax_lse"))]
    Lse "lse",
    /// Each row's largest score.
    RowMax "row_max",
    /// Each row's sum of `exp(score - row_max)`.
    RowSum "row_sum",
    /// A logit for each head that joins the denominator.
    Sink "sink",
    /// A bias on the scores of the window segment.
    SinkBias "sink_bias",
    /// The keys in each sequence.
    KvLens "kv_lens",
    /// The pages of each sequence.
    #[doc(alias("block_table"))]
    PageTable "page_table",
    /// Where each sequence starts in ragged queries, and where the last ends.
    CuSeqlensQ "cu_seqlens_q",
    /// Where each sequence starts in ragged keys, and where the last ends.
    CuSeqlensK "cu_seqlens_k",
    /// The factor of each head of FP8 keys.
    KScale "k_scale",
    /// The factor of each head of FP8 values.
    VScale "v_scale",
    /// The slots that each query sees.
    Indices "indices",
    /// How many of each query's indices count.
    TopkLens "topk_lens",
    /// The second sparse pool.
    ExtraK "extra_k",
    /// The slots of the second pool that each query sees.
    ExtraIndices "extra_indices",
    /// How many of each query's extra indices count.
    ExtraTopkLens "extra_topk_lens",
    /// The pages of each sequence in the second pool.
    ExtraPageTable "extra_page_table",
    /// Each query's row of the RoPE table.
    Positions "positions",
    /// The cosines and sines of each position.
    RopeTable "rope_table",
    /// The results to merge.
    PartialOut "partial_out",
    /// The `lse` of the results to merge.
    PartialLse "partial_lse",
    /// The keys to append.
    NewK "new_k",
    /// The values to append.
    NewV "new_v",
    /// Where each appended row goes.
    Slots "slots",
    /// Scratch memory of [`Plan::workspace_bytes`](crate::Plan::workspace_bytes).
    Workspace "workspace",
    /// The rows to normalise and rotate.
    X "x",
    /// The factor of each channel in an RMS norm.
    Weight "weight",
    /// The scale of each row of a quantised result.
    OutScale "out_scale",
    /// The values that a compressor pools.
    Kv "kv",
    /// Their scores.
    Gate "gate",
    /// What attention, or a compressor, adds to the scores.
    Bias "bias",
    /// The rings in which a compressor keeps each sequence's last tokens.
    State "state",
    /// The ring of each sequence.
    StateSlots "state_slots",
    /// The pool that a compressor writes.
    EntryPool "pool",
    /// The weight of each of the indexer's heads.
    Weights "weights",
    /// The factors of FP8 queries.
    QScale "q_scale",
    /// The 64 rotary channels of MLA's queries.
    #[doc(alias("q_pe"))]
    QRope "q_rope",
    /// The 64 rotary channels of MLA's keys, or their cache.
    #[doc(alias("k_pe", "kpe_cache"))]
    KRope "k_rope",
    /// The rotary channels of the keys to append.
    NewKRope "new_k_rope",
    /// Where each sequence's list starts in `page_indices`, and where the last ends.
    #[doc(alias("kv_indptr", "paged_kv_indptr"))]
    PageOffsets "page_offsets",
    /// The pages of all sequences, one list after another.
    #[doc(alias("kv_indices", "paged_kv_indices"))]
    PageIndices "page_indices",
    /// The keys in each sequence's last page.
    #[doc(alias("paged_kv_last_page_len"))]
    LastPageLens "last_page_lens",
    /// The first key that each query may see, and the one after its last.
    KeyRanges "key_ranges",
    /// The slope of ALiBi for each head.
    AlibiSlopes "alibi_slopes",
}

impl Operand {
    pub(crate) const COUNT: usize = Self::ALL.len();

    /// The operand with this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|operand| operand.name() == name)
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
