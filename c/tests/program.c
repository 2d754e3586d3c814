// Uses fmha from C on the device that its argument names, and exits with 0 if every result and refusal is right.
// With Q = 0, attention is the mean of the visible values, and lse the logarithm of their number.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fmha.h"

enum { DIM = 64, KEYS = 5, PAGE_SIZE = 4 };

#define REQUIRE(condition)                                                                      \
    do {                                                                                        \
        if (!(condition)) {                                                                     \
            fprintf(stderr, "line %d: %s (last error: %s)\n", __LINE__, #condition, fmha_last_error()); \
            exit(1);                                                                            \
        }                                                                                       \
    } while (0)
#define OK(call) REQUIRE((call) == FMHA_STATUS_OK)
#define REFUSED(call, status, word) REQUIRE((call) == (status) && strstr(fmha_last_error(), (word)))
#define COUNT(array) (sizeof(array) / sizeof *(array))

static FmhaDevice *device;
static FmhaBuffer *buffers[128];
static size_t buffer_count;

static uint16_t bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static FmhaBuffer *buffer(const void *data, size_t bytes) {
    FmhaBuffer **made = &buffers[buffer_count++];
    OK(fmha_buffer_alloc(device, bytes, made));
    if (data) OK(fmha_buffer_write(*made, data, bytes));
    return *made;
}

// Rows of DIM channels, filled with first, first + step and so on.
static FmhaBuffer *rows(size_t count, float first, float step) {
    uint16_t values[8 * DIM];
    for (size_t i = 0; i < count * DIM; i++) values[i] = bf16(first + step * (float)(i / DIM));
    return buffer(values, count * DIM * sizeof *values);
}

static FmhaTensor tensor(const char *name, const FmhaBuffer *memory) {
    return (FmhaTensor){.name = name, .address = fmha_buffer_address(memory)};
}

// Fills the cache's pages 1 and 0, in that order, with the rows 1 to KEYS.
static FmhaBuffer *append(bool i64_slots) {
    const FmhaAppend description = {
        .size = sizeof description, .tokens = KEYS, .kv_heads = 1, .head_dim = DIM, .k_as_v = true,
        .pages = 2, .page_size = PAGE_SIZE, .i64_slots = i64_slots,
    };
    const int32_t narrow[KEYS] = {4, 5, 6, 7, 0};
    const int64_t wide[KEYS] = {4, 5, 6, 7, 0};
    const FmhaBuffer *slots = i64_slots ? buffer(wide, sizeof wide) : buffer(narrow, sizeof narrow);
    FmhaBuffer *cache = rows(2 * PAGE_SIZE, NAN, 0);
    const FmhaTensor tensors[] = {
        tensor("new_k", rows(KEYS, 1, 1)), tensor("slots", slots), tensor("k", cache),
    };
    FmhaPlan *plan;
    OK(fmha_plan_append(device, &description, &plan));
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);
    return cache;
}

// A page holds the keys of both heads and then their values, each head's rows together.
static void interleaved_head_major_cache(void) {
    const FmhaAppend description = {
        .size = sizeof description, .tokens = 1, .kv_heads = 2, .head_dim = DIM, .pages = 1, .page_size = 2,
    };
    const uint32_t slot = 1;
    const size_t strides[] = {8 * DIM, DIM, 2 * DIM, 1};
    uint16_t found[8 * DIM];
    const FmhaBuffer *cache = rows(8, 0, 0);
    const FmhaTensor tensors[] = {
        tensor("new_k", rows(2, 1, 1)), tensor("new_v", rows(2, 3, 1)), tensor("slots", buffer(&slot, sizeof slot)),
        {"k", fmha_buffer_address(cache), strides, 4}, {"v", fmha_buffer_address(cache) + sizeof found / 2, strides, 4},
    };
    FmhaPlan *plan;
    OK(fmha_plan_append(device, &description, &plan));
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);
    OK(fmha_buffer_read(cache, found, sizeof found));
    const float due[] = {0, 1, 0, 2, 0, 3, 0, 4};
    for (size_t i = 0; i < COUNT(found); i++) REQUIRE(found[i] == bf16(due[i / DIM]));
}

static const FmhaAttention ATTENTION = {
    .size = sizeof ATTENTION, .heads = 1, .head_dim = DIM, .batch = 1, .q_len = 2, .mask = FMHA_MASK_CAUSAL,
    .keys = FMHA_KEYS_PAGED, .cache = {.pages = 2, .page_size = PAGE_SIZE, .max_pages = 2},
};

static void attend(const FmhaBuffer *cache, FmhaBuffer *out, FmhaBuffer *lse) {
    FmhaPlan *plan;
    OK(fmha_plan_attention(device, &ATTENTION, &plan));
    const int32_t pages[] = {1, 0}, length = KEYS;
    const size_t both_queries_in_one_row[] = {0, 0, 0, 1};
    FmhaTensor tensors[] = {
        {"q", fmha_buffer_address(rows(1, 0, 0)), both_queries_in_one_row, 4},
        tensor("k", cache), tensor("v", cache), tensor("out", out), tensor("lse", lse),
        tensor("workspace", buffer(NULL, fmha_plan_workspace_bytes(plan))),
        tensor("page_table", buffer(pages, sizeof pages)), tensor("kv_lens", buffer(&length, sizeof length)),
    };
    REFUSED(fmha_plan_run(plan, NULL, tensors, COUNT(tensors) - 1), FMHA_STATUS_TENSOR, "kv_lens");
    tensors[1].address += 2;
    REFUSED(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)), FMHA_STATUS_TENSOR, "`k`");
    tensors[1].address -= 2;
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);

    uint16_t means[2 * DIM];
    float logarithms[2];
    OK(fmha_buffer_read(out, means, sizeof means));
    OK(fmha_buffer_read(lse, logarithms, sizeof logarithms));
    for (size_t i = 0; i < COUNT(means); i++) REQUIRE(means[i] == bf16(i < DIM ? 2.5f : 3));
    REQUIRE(fabsf(logarithms[0] - logf(4)) < 1e-3f && fabsf(logarithms[1] - logf(5)) < 1e-3f);
}

// One key of ones, so that `out` is V's scale, and `lse` the product of all the factors of its score.
static void fp8_products(void) {
    FmhaAttention description = {
        .size = sizeof description, .dtype = FMHA_DTYPE_E4M3, .heads = 1, .head_dim = DIM, .batch = 1, .q_len = 1,
        .k_len = 1, .scale = 1.0f / DIM,
    };
    FmhaPlan *plan;
    REFUSED(fmha_plan_attention(device, &description, &plan), FMHA_STATUS_INVALID, "FP8 cache");
    description.cache.format = FMHA_FORMAT_FP8;
    OK(fmha_plan_attention(device, &description, &plan));
    uint8_t codes[DIM];
    memset(codes, 0x38, sizeof codes);
    const float scales[] = {2, 3, 5};
    const FmhaBuffer *ones = buffer(codes, sizeof codes), *out = rows(1, NAN, 0), *lse = buffer(NULL, sizeof(float));
    const FmhaTensor tensors[] = {
        tensor("q", ones), tensor("k", ones), tensor("v", ones), tensor("out", out), tensor("lse", lse),
        tensor("q_scale", buffer(scales, 4)), tensor("k_scale", buffer(scales + 1, 4)),
        tensor("v_scale", buffer(scales + 2, 4)), tensor("workspace", buffer(NULL, fmha_plan_workspace_bytes(plan))),
    };
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);
    uint16_t found[DIM];
    float logarithm;
    OK(fmha_buffer_read(out, found, sizeof found));
    OK(fmha_buffer_read(lse, &logarithm, sizeof logarithm));
    for (size_t i = 0; i < DIM; i++) REQUIRE(found[i] == bf16(5));
    REQUIRE(fabsf(logarithm - 6) < 1e-3f);
}

// Combines the two rows as if they were parts of one, with a sink worth one key: (4 * 2.5 + 5 * 3) / (4 + 5 + 1).
static void merge(const FmhaBuffer *outs, const FmhaBuffer *lses) {
    const FmhaMerge description = {.size = sizeof description, .parts = 2, .tokens = 1, .heads = 1, .v_dim = DIM, .sink = true};
    const float sink = 0;
    FmhaBuffer *out = rows(1, NAN, 0);
    const FmhaTensor tensors[] = {
        tensor("partial_out", outs), tensor("partial_lse", lses), tensor("sink", buffer(&sink, sizeof sink)), tensor("out", out),
    };
    FmhaPlan *plan;
    OK(fmha_plan_merge(device, &description, &plan));
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);
    uint16_t merged[DIM];
    OK(fmha_buffer_read(out, merged, sizeof merged));
    for (size_t i = 0; i < DIM; i++) REQUIRE(merged[i] == bf16(2.5f));
}

// Both pools are the cache, whose table skips the indices -1 and 8. The logical 0 and 4 are the rows 1 and 5.
static void logical_indices(const FmhaBuffer *cache) {
    const FmhaCache paged = {.pages = 2, .page_size = PAGE_SIZE, .max_pages = 2};
    FmhaAttention description = {
        .size = sizeof description, .heads = 1, .head_dim = DIM, .batch = 1, .q_len = 1,
        .keys = FMHA_KEYS_WINDOW_AND_LISTED, .window = 2, .cache = paged, .extra = paged,
    };
    description.extra.topk = 4;
    const int32_t pages[] = {1, 0}, length = KEYS, indices[] = {0, -1, 8, 4};
    FmhaBuffer *table = buffer(pages, sizeof pages), *list = buffer(indices, sizeof indices), *out = rows(1, NAN, 0);
    FmhaTensor tensors[] = {
        tensor("kv_lens", buffer(&length, sizeof length)), tensor("workspace", buffer(NULL, 1 << 20)),
        tensor("q", rows(1, 0, 0)), tensor("out", out), tensor("k", cache), tensor("page_table", table),
        tensor("extra_k", cache), tensor("extra_page_table", table), tensor("extra_indices", list),
    };
    // First beside a window of the rows 4 and 5, then beside the same list.
    for (int run = 0; run < 2; run++) {
        FmhaPlan *plan;
        OK(fmha_plan_attention(device, &description, &plan));
        OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
        fmha_plan_free(plan);
        uint16_t means[DIM];
        OK(fmha_buffer_read(out, means, sizeof means));
        for (size_t i = 0; i < DIM; i++) REQUIRE(means[i] == bf16(run == 0 ? 3.75f : 3));
        description.keys = FMHA_KEYS_LOGICAL, description.window = 0, description.cache.topk = 4;
        tensors[0] = tensor("indices", list);
    }
}

// A page of two rows of 528 bytes, 1 and 2 * 4, beside an interleaved one of 288, whose second entry is -3 * 1.5.
static void v41_records(void) {
    enum { CHANNELS = 512 };
    const FmhaAttention description = {
        .size = sizeof description, .heads = 1, .head_dim = CHANNELS, .batch = 1, .q_len = 1, .keys = FMHA_KEYS_LISTED,
        .cache = {.format = FMHA_FORMAT_FP8_V41, .pages = 1, .page_size = 2, .topk = 2},
        .extra = {.format = FMHA_FORMAT_FP4_V41_INTERLEAVED, .pages = 1, .page_size = 2, .topk = 1},
    };
    uint8_t tokens[2 * 528], entries[2 * 288] = {0};
    memset(tokens, 0x38, 512), memset(tokens + 512, 0x40, 512), memset(tokens + 1024, 127, 16), memset(tokens + 1040, 129, 16);
    memset(entries + 288, 0xDD, 256), memset(entries + 544, 0x3C, 32);
    const int32_t slots[] = {1, 0};
    FmhaBuffer *list = buffer(slots, sizeof slots), *out = rows(CHANNELS / DIM, NAN, 0);
    FmhaPlan *plan;
    OK(fmha_plan_attention(device, &description, &plan));
    const FmhaTensor tensors[] = {
        tensor("q", rows(CHANNELS / DIM, 0, 0)), tensor("k", buffer(tokens, sizeof tokens)), tensor("indices", list),
        tensor("extra_k", buffer(entries, sizeof entries)), tensor("extra_indices", list), tensor("out", out),
        tensor("workspace", buffer(NULL, fmha_plan_workspace_bytes(plan))),
    };
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);
    uint16_t means[CHANNELS];
    OK(fmha_buffer_read(out, means, sizeof means));
    for (size_t i = 0; i < CHANNELS; i++) REQUIRE(means[i] == bf16(1.5f));
}

// The keys are 4, 3, 2 and 1 in every channel, and their pages are exchanged. 17 tokens make four keys visible.
static void index_topk(void) {
    FmhaIndexTopk description = {
        .size = sizeof description, .heads = 1, .topk = 3, .batch = 1, .q_len = 1, .keys = FMHA_KEYS_PAGED, .pages = 2,
        .page_size = 2, .max_pages = 2, .splits = 1,
    };
    uint16_t q[128], k[4 * 128];
    for (size_t i = 0; i < COUNT(k); i++) q[i % 128] = bf16(1), k[i] = bf16(4 - (float)(i / 128));
    const int32_t length = 17, table[] = {1, 0};
    const float weight = 1;
    int32_t best[3];
    FmhaBuffer *out = buffer(NULL, sizeof best);
    const FmhaTensor tensors[] = {
        tensor("q", buffer(q, sizeof q)), tensor("k", buffer(k, sizeof k)), tensor("weights", buffer(&weight, sizeof weight)),
        tensor("kv_lens", buffer(&length, sizeof length)), tensor("page_table", buffer(table, sizeof table)), tensor("out", out),
    };
    FmhaPlan *plan;
    OK(fmha_plan_index_topk(device, &description, &plan));
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);
    OK(fmha_buffer_read(out, best, sizeof best));
    REQUIRE(best[0] == 0 && best[1] == 2 && best[2] == 3);
    description.k_len = 4;
    REFUSED(fmha_plan_index_topk(device, &description, &plan), FMHA_STATUS_INVALID, "k_len");
}

// Of three ragged rows, only the middle one is in a sequence.
static void clear_padding(void) {
    const FmhaAttention description = {
        .size = sizeof description, .heads = 1, .head_dim = DIM, .batch = 1, .ragged_q = true, .q_total = 3, .q_len = 1,
        .k_len = 2, .k_as_v = true, .clear_padding = true,
    };
    const int32_t starts[] = {1, 2};
    FmhaPlan *plan;
    OK(fmha_plan_attention(device, &description, &plan));
    FmhaBuffer *out = rows(3, NAN, 0);
    const FmhaTensor tensors[] = {
        tensor("q", rows(3, 0, 0)), tensor("k", rows(2, 1, 1)), tensor("cu_seqlens_q", buffer(starts, sizeof starts)),
        tensor("out", out), tensor("workspace", buffer(NULL, fmha_plan_workspace_bytes(plan))),
    };
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);
    uint16_t means[3 * DIM];
    OK(fmha_buffer_read(out, means, sizeof means));
    for (size_t i = 0; i < COUNT(means); i++) REQUIRE(means[i] == bf16(i / DIM == 1 ? 1.5f : 0));
}

// Two layers of a ragged prefill share a schedule. Without one in its workspace, the second has no work.
static void reuse_schedule(void) {
    enum { TOKENS = 300 };
    FmhaAttention description = {
        .size = sizeof description, .heads = 1, .head_dim = DIM, .batch = 2, .ragged_q = true, .q_total = TOKENS,
        .q_len = TOKENS, .k_len = 2, .k_as_v = true,
    };
    FmhaPlan *plans[2];
    OK(fmha_plan_attention(device, &description, &plans[0]));
    description.reuse_schedule = true;
    OK(fmha_plan_attention(device, &description, &plans[1]));
    const size_t bytes = fmha_plan_workspace_bytes(plans[0]);
    REQUIRE(fmha_plan_workspace_bytes(plans[1]) == bytes);
    const int32_t starts[] = {0, 20, TOKENS};
    static uint16_t means[TOKENS * DIM];
    void *zeros = calloc(1, bytes + sizeof means);
    FmhaBuffer *out = buffer(zeros, sizeof means);
    FmhaTensor tensors[] = {
        tensor("k", rows(4, 1, 0)), tensor("q", buffer(zeros, sizeof means)), tensor("out", out),
        tensor("cu_seqlens_q", buffer(starts, sizeof starts)), tensor("workspace", buffer(zeros, bytes)),
    };
    free(zeros);
    const struct { FmhaPlan *plan; float value, mean; } runs[] = {{plans[1], 1, 0}, {plans[0], 2, 2}, {plans[1], 3, 3}};
    for (size_t run = 0; run < COUNT(runs); run++) {
        tensors[0] = tensor("k", rows(4, runs[run].value, 0));
        OK(fmha_plan_run(runs[run].plan, NULL, tensors, COUNT(tensors)));
        OK(fmha_buffer_read(out, means, sizeof means));
        for (size_t i = 0; i < COUNT(means); i++) REQUIRE(means[i] == bf16(runs[run].mean));
    }
    fmha_plan_free(plans[0]), fmha_plan_free(plans[1]);
}

// The workspace of one long row, which holds a partial result for each CTA that shares it.
static size_t workspace_on(size_t max_sms) {
    const FmhaAttention description = {
        .size = sizeof description, .heads = 1, .head_dim = DIM, .batch = 1, .q_len = 1, .k_len = 1 << 20, .max_sms = max_sms,
    };
    FmhaPlan *plan;
    OK(fmha_plan_attention(device, &description, &plan));
    const size_t bytes = fmha_plan_workspace_bytes(plan);
    fmha_plan_free(plan);
    return bytes;
}

static void refusals(void) {
    const FmhaDevice *opened = device;
    FmhaPlan *plan = NULL;
    FmhaAttention wrong[] = {ATTENTION, ATTENTION, ATTENTION, ATTENTION};
    wrong[0].size = 8, wrong[1].mask = 99, wrong[2].window = 4, wrong[3].heads = 1025;
    REFUSED(fmha_plan_attention(device, &wrong[0], &plan), FMHA_STATUS_INVALID, "size");
    REFUSED(fmha_plan_attention(device, &wrong[1], &plan), FMHA_STATUS_INVALID, "mask");
    REFUSED(fmha_plan_attention(device, &wrong[2], &plan), FMHA_STATUS_INVALID, "window");
    REFUSED(fmha_plan_attention(device, &wrong[3], &plan), FMHA_STATUS_LIMIT, "1024");
    REFUSED(fmha_plan_attention(NULL, &ATTENTION, &plan), FMHA_STATUS_INVALID, "device");
    REFUSED(fmha_plan_attention(device, NULL, &plan), FMHA_STATUS_INVALID, "null");
    REFUSED(fmha_plan_attention(device, &ATTENTION, NULL), FMHA_STATUS_INVALID, "plan");
    REFUSED(fmha_plan_run(NULL, NULL, &(FmhaTensor){.name = "query"}, 1), FMHA_STATUS_INVALID, "query");
    REFUSED(fmha_attention_support(&ATTENTION, 7, 5), FMHA_STATUS_UNSUPPORTED, "7.5");
    REFUSED(fmha_device_open("cuda:999", &device), FMHA_STATUS_NO_DEVICE, "CUDA");
    REFUSED(fmha_device_load_kernels(NULL, false), FMHA_STATUS_INVALID, "device");
    REQUIRE(plan == NULL && device == opened);
}

// A failed copy leaves both sides as they were.
static void failed_copies(void) {
    uint8_t inside[16], outside[32], found[16];
    memset(inside, 1, sizeof inside), memset(outside, 2, sizeof outside);
    FmhaBuffer *memory = buffer(inside, sizeof inside);
    const size_t too_long[] = {17, 32, SIZE_MAX};
    for (size_t i = 0; i < COUNT(too_long); i++) {
        REFUSED(fmha_buffer_read(memory, outside, too_long[i]), FMHA_STATUS_INVALID, "buffer of 16");
        REFUSED(fmha_buffer_write(memory, outside, too_long[i]), FMHA_STATUS_INVALID, "buffer of 16");
    }
    for (size_t i = 0; i < sizeof outside; i++) REQUIRE(outside[i] == 2);
    OK(fmha_buffer_read(memory, found, sizeof found));
    REQUIRE(memcmp(found, inside, sizeof inside) == 0);
}

// The chunk leaves keys 4 to 7, which ALiBi weighs 1/8 to 1. The bias hides key 6, and the second range key 4 too.
static void modifiers(void) {
    FmhaAttention description = {
        .size = sizeof description, .heads = 1, .head_dim = DIM, .batch = 2, .q_len = 1, .k_len = 8, .chunk = 4,
        .key_ranges = true, .alibi_slopes = FMHA_ALIBI_PER_HEAD, .bias = FMHA_BIAS_BOOL,
    };
    const int32_t ranges[] = {0, 8, 5, 99};
    const uint8_t bias[] = {1, 1, 1, 1, 1, 1, 0, 1};
    const size_t shared_bias[] = {0, 0, 0, 1}, shared_rows[] = {0, DIM, DIM, 1};
    const float slope = logf(2);
    const FmhaBuffer *values = rows(8, 1, 1), *out = rows(2, NAN, 0), *lse = buffer(NULL, 2 * sizeof(float));
    FmhaPlan *plan;
    OK(fmha_plan_attention(device, &description, &plan));
    const FmhaTensor tensors[] = {
        tensor("q", rows(2, 0, 0)), tensor("out", out), tensor("lse", lse),
        {"k", fmha_buffer_address(values), shared_rows, 4}, {"v", fmha_buffer_address(values), shared_rows, 4},
        tensor("key_ranges", buffer(ranges, sizeof ranges)), tensor("alibi_slopes", buffer(&slope, sizeof slope)),
        {"bias", fmha_buffer_address(buffer(bias, sizeof bias)), shared_bias, 4},
        tensor("workspace", buffer(NULL, fmha_plan_workspace_bytes(plan))),
    };
    OK(fmha_plan_run(plan, NULL, tensors, COUNT(tensors)));
    fmha_plan_free(plan);
    float logarithms[2];
    OK(fmha_buffer_read(lse, logarithms, sizeof logarithms));
    REQUIRE(fabsf(logarithms[0] - logf(1.375f)) < 1e-3f && fabsf(logarithms[1] - logf(1.25f)) < 1e-3f);
    description.bias = FMHA_BIAS_NONE, description.bias_keys = 8;
    REFUSED(fmha_plan_attention(device, &description, &plan), FMHA_STATUS_INVALID, "bias_keys");
}

int main(int argc, char **argv) {
    OK(fmha_device_open(argc > 1 ? argv[1] : "cuda", &device));
    refusals();
    failed_copies();
    OK(fmha_device_load_kernels(device, false));
    OK(fmha_attention_support(&ATTENTION, 9, 0));
    FmhaBuffer *out = rows(2, NAN, 0), *lse = buffer(NULL, 2 * sizeof(float));
    attend(append(true), rows(2, NAN, 0), buffer(NULL, 2 * sizeof(float)));
    const FmhaBuffer *cache = append(false);
    attend(cache, out, lse);
    interleaved_head_major_cache();
    logical_indices(cache);
    merge(out, lse);
    fp8_products();
    v41_records();
    index_topk();
    clear_padding();
    reuse_schedule();
    modifiers();
    REQUIRE(workspace_on(1) < workspace_on(0));
    printf("right on %s\n", fmha_device_description(device));
    fmha_device_free(device);
    while (buffer_count > 0) fmha_buffer_free(buffers[--buffer_count]);
    return 0;
}
