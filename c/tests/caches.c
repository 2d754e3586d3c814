// An MLA cache in two tensors, through page lists in CSR form. Only the rotary channels tell its keys apart.

#include "require.h"

enum { LATENT = 512, ROPE = 64, ONE = 0x3F80, TWO = 0x4000 };

static FmhaDevice *device;
static FmhaBuffer *buffers[32];
static size_t buffer_count;

static FmhaTensor tensor(const char *name, const void *data, size_t bytes) {
    FmhaBuffer **made = &buffers[buffer_count++];
    OK(fmha_buffer_alloc(device, bytes, made));
    if (data) OK(fmha_buffer_write(*made, data, bytes));
    return (FmhaTensor){.name = name, .address = fmha_buffer_address(*made)};
}

#define INTS(name, ...) tensor(name, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}))

// Two rows of bf16, each of one value.
static FmhaTensor rows(const char *name, size_t dim, uint16_t first, uint16_t second) {
    uint16_t values[2 * LATENT];
    for (size_t i = 0; i < 2 * dim; i++) values[i] = i < dim ? first : second;
    return tensor(name, values, 2 * dim * sizeof *values);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    OK(fmha_device_open(argv[1], &device));
    const FmhaTensor k = rows("k", LATENT, 0, 0), k_rope = rows("k_rope", ROPE, 0, 0);
    const FmhaAppend append = {
        .size = sizeof append, .tokens = 2, .kv_heads = 1, .head_dim = LATENT + ROPE, .pages = 2, .page_size = 1,
        .k_as_v = true, .k_rope = true,
    };
    const FmhaTensor appended[] = {
        k, k_rope, rows("new_k", LATENT, ONE, TWO), rows("new_k_rope", ROPE, 0, ONE), INTS("slots", 1, 0),
    };
    FmhaPlan *plan;
    OK(fmha_plan_append(device, &append, &plan));
    OK(fmha_plan_run(plan, NULL, appended, 5));
    fmha_plan_free(plan);

    FmhaAttention attention = {
        .size = sizeof attention, .heads = 2, .kv_heads = 1, .head_dim = LATENT + ROPE, .batch = 1, .q_len = 1,
        .keys = FMHA_KEYS_PAGE_LISTS, .page_indices = 3, .cache = {.pages = 2, .page_size = 1, .max_pages = 2},
        .scale = 1, .k_as_v = true, .q_rope = true, .k_rope = true,
    };
    OK(fmha_plan_attention(device, &attention, &plan));
    const FmhaTensor out = rows("out", LATENT, 0, 0);
    const FmhaBuffer *result = buffers[buffer_count - 1];
    const FmhaTensor tensors[] = {
        rows("q", LATENT, 0, 0), rows("q_rope", ROPE, 0, ONE), k, k_rope, out,
        tensor("workspace", NULL, fmha_plan_workspace_bytes(plan)),
        INTS("page_offsets", 1, 3), INTS("page_indices", -1, 1, 0), INTS("last_page_lens", 1),
    };
    OK(fmha_plan_run(plan, NULL, tensors, sizeof tensors / sizeof *tensors));
    fmha_plan_free(plan);
    // The first head takes the mean, 1.5, and the second only the second key.
    uint16_t found[2 * LATENT];
    OK(fmha_buffer_read(result, found, sizeof found));
    for (size_t i = 0; i < 2 * LATENT; i++) REQUIRE(found[i] == (i < LATENT ? 0x3FC0 : TWO));

    attention.k_as_v = false;
    REFUSED(fmha_plan_attention(device, &attention, &plan), FMHA_STATUS_INVALID, "k_rope");
    attention.keys = FMHA_KEYS_PAGED;
    REFUSED(fmha_plan_attention(device, &attention, &plan), FMHA_STATUS_INVALID, "page_indices");
    while (buffer_count) fmha_buffer_free(buffers[--buffer_count]);
    fmha_device_free(device);
    return 0;
}
