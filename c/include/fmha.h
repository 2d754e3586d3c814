// The C interface of fmha. Generated from c/src: FMHA_BLESS=1 cargo test -p fmha-c rewrites it.
//
// Zero a description, set its `size`, fill in what applies, and plan it. Then run the plan on named tensors.
// A description from an older or a newer header works too, unless it sets a field that the library does not know.
// Every pointer must be valid for its type, or null where that is allowed; a null that is not is reported.
// Devices and plans may be shared among threads.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The type of queries and outputs.
#define FMHA_DTYPE_BF16 0

#define FMHA_DTYPE_F16 1

// Only for the inputs of `FmhaCompress`.
#define FMHA_DTYPE_F32 2

// Only for `FmhaAttention` over an FP8 cache: an e4m3 `q` with `q_scale`, FP8 products, and a bf16 `out`.
#define FMHA_DTYPE_E4M3 3

// `k` and `v` are [batch, k_len, kv_heads, dim].
#define FMHA_KEYS_DENSE 0

// They are [k_total, kv_heads, dim], with `cu_seqlens_k`.
#define FMHA_KEYS_RAGGED 1

// They are [pages, page_size, kv_heads, dim], with `page_table` and `kv_lens`.
#define FMHA_KEYS_PAGED 2

// Rows of `k` and `extra_k` are listed in `indices` and `extra_indices`.
#define FMHA_KEYS_LISTED 3

// A window of `k` and the completed entries of `extra_k` follow from `kv_lens`, through a page table each.
#define FMHA_KEYS_WINDOW_AND_COMPRESSED 4

// As `FMHA_KEYS_LISTED`, but a pool with `max_pages` has a page table, and its list holds logical indices.
#define FMHA_KEYS_LOGICAL 5

// A window of `k` follows from `kv_lens`, and `extra_k` has a list, which is logical if it has `max_pages`.
#define FMHA_KEYS_WINDOW_AND_LISTED 6

// As `FMHA_KEYS_PAGED`, with lists in CSR form of at most `max_pages` each: `page_offsets`, `page_indices`, and
// `last_page_lens` or `kv_lens`.
#define FMHA_KEYS_PAGE_LISTS 7

// The queries' own type.
#define FMHA_FORMAT_PLAIN 0

// e4m3, with `k_scale` and `v_scale`.
#define FMHA_FORMAT_FP8 1

// DeepSeek-V4's rows of 584 bytes.
#define FMHA_FORMAT_FP8_V4 2

// DeepSeek-V3.2's rows of 656 bytes.
#define FMHA_FORMAT_FP8_V32 3

// Index keys of 132 bytes.
#define FMHA_FORMAT_FP8_INDEX 4

// Index keys of 68 bytes.
#define FMHA_FORMAT_FP4_INDEX 5

// DeepSeek-V4.1's rows of 528 bytes.
#define FMHA_FORMAT_FP8_V41 6

// DeepSeek-V4.1's entries of 288 bytes.
#define FMHA_FORMAT_FP4_V41 7

// Rows of 528 bytes, each with its scales right after its codes.
#define FMHA_FORMAT_FP8_V41_INTERLEAVED 8

// Entries of 288 bytes, likewise.
#define FMHA_FORMAT_FP4_V41_INTERLEAVED 9

// Which keys are visible.
#define FMHA_MASK_NONE 0

#define FMHA_MASK_CAUSAL 1

#define FMHA_MASK_WINDOW 2

#define FMHA_MASK_BAND 3

#define FMHA_MASK_SEGMENTED 4

// The shape of `sink_bias`.
#define FMHA_SINK_BIAS_NONE 0

#define FMHA_SINK_BIAS_PER_HEAD 1

#define FMHA_SINK_BIAS_SHARED 2

// How `FmhaNormRope` quantises rows of 128 channels: not at all, as an index key of 132 bytes, or first as one of 68.
#define FMHA_QUANTISE_NONE 0

#define FMHA_QUANTISE_FP8 1

#define FMHA_QUANTISE_FP4 2

// What a call returns. After a failure, `fmha_last_error` says more, and no output has been set.
typedef enum FmhaStatus {
    // It worked.
    FMHA_STATUS_OK = 0,
    // An argument or a description is wrong.
    FMHA_STATUS_INVALID = 1,
    // A size is past a limit.
    FMHA_STATUS_LIMIT = 2,
    // The device has no kernel for this, or is too old.
    FMHA_STATUS_UNSUPPORTED = 3,
    // A tensor does not fit the plan.
    FMHA_STATUS_TENSOR = 4,
    // There is no such device, or no driver.
    FMHA_STATUS_NO_DEVICE = 5,
    // The driver or the simulator reported a fault, or memory ran out.
    FMHA_STATUS_DRIVER = 6,
    // A bug in fmha.
    FMHA_STATUS_INTERNAL = 7,
} FmhaStatus;

// Device memory. Copying and freeing it wait for all the work of its context.
typedef struct FmhaBuffer FmhaBuffer;

// One context of a GPU, with the kernels that have been loaded into it.
typedef struct FmhaDevice FmhaDevice;

// An operation with its kernels loaded.
typedef struct FmhaPlan FmhaPlan;

// Memory in pages: a paged cache or a sparse pool. For dense and ragged keys, only `format` applies.
//
// It never grows, since it lies inside `FmhaAttention`: a new option of a pool is a new field at the end of that.
typedef struct FmhaCache {
    // An `FMHA_FORMAT_`.
    uint32_t format;
    size_t pages;
    size_t page_size;
    // Columns of its page table.
    size_t max_pages;
    // Listed keys: indices a query.
    size_t topk;
    // Listed keys: whether there is a `topk_lens` for this pool.
    bool topk_lens;
} FmhaCache;

// Attention, as the Rust `Problem` documents it. A field that is 0 has its default.
typedef struct FmhaAttention {
    // `sizeof(FmhaAttention)`.
    size_t size;
    // An `FMHA_DTYPE_`.
    uint32_t dtype;
    size_t heads;
    size_t kv_heads;
    size_t head_dim;
    size_t v_dim;
    size_t batch;
    // Queries in each sequence; for ragged ones, in the longest.
    size_t q_len;
    // Whether `q` is [q_total, heads, head_dim], with `cu_seqlens_q`.
    bool ragged_q;
    size_t q_total;
    // An `FMHA_KEYS_`.
    uint32_t keys;
    // Dense keys in each sequence; for ragged ones, in the longest.
    size_t k_len;
    size_t k_total;
    // `k` and `v`.
    struct FmhaCache cache;
    // `extra_k`, unless its `page_size` is 0.
    struct FmhaCache extra;
    // Tokens in each compressed entry of `extra_k`.
    size_t compression_ratio;
    // Whether dense keys, or page lists, come with `kv_lens`.
    bool kv_lens;
    bool k_as_v;
    bool transposed_v;
    // An `FMHA_MASK_`.
    uint32_t mask;
    // Keys in the window, the query's own included: of `FMHA_MASK_WINDOW` or an `FMHA_KEYS_WINDOW_`.
    size_t window;
    size_t band_left;
    size_t band_right;
    // The segmented mask: its compressed entries, its valid rows (0 for all) and whether it is causal.
    size_t n_comp;
    size_t swa_len;
    bool segment_causal;
    float scale;
    float softcap;
    bool sink;
    // An `FMHA_SINK_BIAS_`.
    uint32_t sink_bias;
    bool unnormalised;
    bool row_max;
    // Rows of `rope_table`, to rotate the output back.
    size_t inverse_rope;
    // Split-KV: the parts that each sequence's keys are split into.
    size_t splits;
    bool batch_invariant;
    // Runs the sm_80 kernels on any GPU.
    bool force_sm80;
    // The most SMs that the call may occupy, or 0 for all.
    size_t max_sms;
    // Gives ragged rows that lie in no sequence an `out` of 0 and an `lse` of minus infinity.
    bool clear_padding;
    // Skips the plan kernel, for layers after the first. The workspace's last run must have had the same description
    // but for this field, and the same lengths; if not, the results are wrong.
    bool reuse_schedule;
    // With a `head_dim` of 576: `q` has the 512 latent channels, and `q_rope` the 64 rotary ones.
    bool q_rope;
    // The same for `k` and `k_rope`. It needs `k_as_v`.
    bool k_rope;
    // With `FMHA_KEYS_PAGE_LISTS`: the entries of `page_indices`.
    size_t page_indices;
} FmhaAttention;

// Combines `partial_out` [parts, tokens, heads, v_dim] by `partial_lse` into `out` and, optionally, `lse`.
typedef struct FmhaMerge {
    // `sizeof(FmhaMerge)`.
    size_t size;
    uint32_t dtype;
    size_t parts;
    size_t tokens;
    size_t heads;
    size_t v_dim;
    bool sink;
} FmhaMerge;

// An RMS norm, RoPE on the last 64 channels, and perhaps the Hadamard rotation, as the Rust `RowTransform` documents them.
//
// It never grows, since it lies inside other descriptions.
typedef struct FmhaRowTransform {
    // Rows of `rope_table`.
    size_t rope_rows;
    // What the norm adds to the mean square; 0 for 1e-6.
    float eps;
    // Leaves the norm out.
    bool no_norm;
    // Whether the norm has a `weight`.
    bool weight;
    bool hadamard;
} FmhaRowTransform;

// Writes `new_k` and `new_v` [tokens, kv_heads, dim] to the `slots` of `k` and `v`.
typedef struct FmhaAppend {
    // `sizeof(FmhaAppend)`.
    size_t size;
    uint32_t dtype;
    size_t tokens;
    size_t kv_heads;
    size_t head_dim;
    size_t v_dim;
    bool k_as_v;
    uint32_t format;
    size_t pages;
    size_t page_size;
    // What is done to the rows on their way, unless its `rope_rows` is 0. It takes `positions` `[tokens]`.
    struct FmhaRowTransform transform;
    // Makes the scale of an index key of 132 bytes its largest magnitude over 448, and not a power of two.
    bool no_pow2_scale;
    // Whether `slots` holds `int64_t`, and not `int32_t` or `uint32_t`. One outside the cache is skipped.
    bool i64_slots;
    // With a `head_dim` of 576 and `k_as_v`: `new_k_rope` and `k_rope` have the last 64 channels.
    bool k_rope;
} FmhaAppend;

// Takes `x` [tokens, heads, head_dim] through `transform` at `positions`, into `out`, which may be `x`.
typedef struct FmhaNormRope {
    // `sizeof(FmhaNormRope)`.
    size_t size;
    size_t tokens;
    size_t heads;
    size_t head_dim;
    struct FmhaRowTransform transform;
    // Unless it is 0, the extent of a dimension before the tokens of every tensor.
    size_t batch;
    // An `FMHA_QUANTISE_`. With one, `out` takes e4m3 codes, and `out_scale` [tokens, heads] their scales.
    uint32_t quantise;
    // As in `FmhaAppend`.
    bool no_pow2_scale;
} FmhaNormRope;

// Pools `kv` under the softmax of `gate` and `bias` into the entries of `pool`, as the Rust `Compress` documents it.
typedef struct FmhaCompress {
    // `sizeof(FmhaCompress)`.
    size_t size;
    // Of `kv` and `gate`: `FMHA_DTYPE_BF16` or `FMHA_DTYPE_F32`.
    uint32_t dtype;
    size_t batch;
    // Tokens in each sequence; for ragged ones, in the longest.
    size_t q_len;
    // Whether `kv` and `gate` have `q_total` rows, with `cu_seqlens_q`.
    bool ragged_q;
    size_t q_total;
    size_t head_dim;
    size_t compression_ratio;
    struct FmhaRowTransform transform;
    // It has no lists.
    struct FmhaCache pool;
    // Rings in `state`; 0 for one a sequence.
    size_t rings;
    // Rows in a ring; 0 for 8 at ratio 4, and 128 at ratio 128.
    size_t ring_rows;
    // Whether `state_slots` gives each sequence's ring.
    bool state_slots;
    // As in `FmhaAppend`.
    bool no_pow2_scale;
} FmhaCompress;

// Writes to `out` [tokens, topk] the keys of `k` with the highest scores against `q` [tokens, heads, 128], under
// `weights` [tokens, heads] and `kv_lens`, as the Rust `IndexTopk` documents it.
typedef struct FmhaIndexTopk {
    // `sizeof(FmhaIndexTopk)`.
    size_t size;
    // `FMHA_FORMAT_PLAIN` with bf16 queries, or `FMHA_FORMAT_FP8_INDEX` or `FMHA_FORMAT_FP4_INDEX` with e4m3 ones.
    uint32_t format;
    size_t heads;
    size_t topk;
    size_t batch;
    // Queries in each sequence; for ragged ones, in the longest.
    size_t q_len;
    // Whether `q` is [q_total, heads, 128], with `cu_seqlens_q`.
    bool ragged_q;
    size_t q_total;
    // `FMHA_KEYS_DENSE` with `k_len`, or `FMHA_KEYS_PAGED` with the three fields after it.
    uint32_t keys;
    size_t k_len;
    size_t pages;
    size_t page_size;
    size_t max_pages;
    // Tokens for each key, or 0 for 4.
    size_t compression_ratio;
    // Whether `weights` is bf16, and not f32.
    bool bf16_weights;
    // Whether there is a `q_scale`.
    bool q_scale;
    // Runs the sm_80 kernels on any GPU.
    bool force_sm80;
    // The CTAs for each tile of queries, or 0 to let the lengths decide.
    size_t splits;
} FmhaIndexTopk;

// One tensor of a run. It never grows, since callers pass arrays of it: a new kind of tensor is a new name.
typedef struct FmhaTensor {
    // "q", "k", "v", "out", "lse", "workspace", "page_table" and so on.
    const char *name;
    // The device address of its first element.
    uint64_t address;
    // `rank` strides in elements, outermost first.
    const size_t *strides;
    // Its number of dimensions, or 0 if it is packed.
    size_t rank;
} FmhaTensor;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens "cuda" or "cuda:N": the primary context of a GPU, which is also the CUDA runtime's. A build with the `sim`
// feature has "sim80", "sim90" and "sim100" too.
enum FmhaStatus fmha_device_open(const char *name, struct FmhaDevice **device);

// Uses a `CUcontext` of the caller's, which must outlive the device and everything made from it. That of a green
// context, from `cuCtxFromGreenCtx`, gives plans for its own SMs.
enum FmhaStatus fmha_device_from_context(void *context, struct FmhaDevice **device);

// The device's name, architecture and number of SMs, good for as long as the device; "" for null.
const char *fmha_device_description(const struct FmhaDevice *device);

// Loads every kernel of the device's architecture, or with `force_sm80` those of sm_80. The driver lets the context's
// work finish before it loads a kernel, so a plan that needs a new one may wait. After this call none does.
enum FmhaStatus fmha_device_load_kernels(const struct FmhaDevice *device, bool force_sm80);

// Frees a device, or does nothing for null. Its plans and buffers stay usable.
void fmha_device_free(struct FmhaDevice *device);

// Allocates `bytes`, which hold anything.
enum FmhaStatus fmha_buffer_alloc(const struct FmhaDevice *device, size_t bytes, struct FmhaBuffer **buffer);

// The buffer's device address; 0 if it is null or empty.
uint64_t fmha_buffer_address(const struct FmhaBuffer *buffer);

// Copies `bytes` from the host to the start of the buffer.
enum FmhaStatus fmha_buffer_write(struct FmhaBuffer *buffer, const void *from, size_t bytes);

// Copies `bytes` from the start of the buffer to the host.
enum FmhaStatus fmha_buffer_read(const struct FmhaBuffer *buffer, void *to, size_t bytes);

// Frees a buffer, or does nothing for null.
void fmha_buffer_free(struct FmhaBuffer *buffer);

// Says whether a GPU of this compute capability can run `attention`. It needs no GPU.
enum FmhaStatus fmha_attention_support(const struct FmhaAttention *attention, uint32_t major, uint32_t minor);

// Checks `attention`, and loads its kernels on `device`.
enum FmhaStatus fmha_plan_attention(const struct FmhaDevice *device,
                                    const struct FmhaAttention *attention,
                                    struct FmhaPlan **plan);

// Checks `merge`, and loads its kernel on `device`.
enum FmhaStatus fmha_plan_merge(const struct FmhaDevice *device, const struct FmhaMerge *merge, struct FmhaPlan **plan);

// Checks `append`, and loads its kernel on `device`.
enum FmhaStatus fmha_plan_append(const struct FmhaDevice *device,
                                 const struct FmhaAppend *append,
                                 struct FmhaPlan **plan);

// Checks `norm_rope`, and loads its kernel on `device`.
enum FmhaStatus fmha_plan_norm_rope(const struct FmhaDevice *device,
                                    const struct FmhaNormRope *norm_rope,
                                    struct FmhaPlan **plan);

// Checks `compress`, and loads its kernels on `device`.
enum FmhaStatus fmha_plan_compress(const struct FmhaDevice *device,
                                   const struct FmhaCompress *compress,
                                   struct FmhaPlan **plan);

// Checks `index_topk`, and loads its kernels on `device`.
enum FmhaStatus fmha_plan_index_topk(const struct FmhaDevice *device,
                                     const struct FmhaIndexTopk *index_topk,
                                     struct FmhaPlan **plan);

// The size of the "workspace" that a run needs. It may hold anything, and may be left out if this is 0.
size_t fmha_plan_workspace_bytes(const struct FmhaPlan *plan);

// Enqueues the plan on `stream`: a `CUstream` or `cudaStream_t` of the device's context, or null for the default one.
//
// It neither allocates nor waits, and may be captured in a graph. Names, strides and alignment are checked. That each
// tensor is large enough, and that no output overlaps another tensor, is the caller's to ensure.
enum FmhaStatus fmha_plan_run(const struct FmhaPlan *plan,
                              void *stream,
                              const struct FmhaTensor *tensors,
                              size_t count);

// Frees a plan, or does nothing for null.
void fmha_plan_free(struct FmhaPlan *plan);

// The message of this thread's last failure, good until its next one. It is never null.
const char *fmha_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
