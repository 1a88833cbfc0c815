/* heedful: exact attention for inference. This is the stable C ABI; docs/semantics.md defines what it computes.
 *
 * Every struct that begins with `struct_size` may grow at its end in later versions. Start each from HEEDFUL_INIT,
 * which sets the size and leaves every field at its default (zero). A group of options passed as NULL is all defaults.
 * No pointer into these structs is kept after a call returns. All functions may be called from several threads. */
#ifndef HEEDFUL_HEEDFUL_H
#define HEEDFUL_HEEDFUL_H

#include <stddef.h>
#include <stdint.h>

#define HEEDFUL_VERSION_MAJOR 0
#define HEEDFUL_VERSION_MINOR 1
#define HEEDFUL_VERSION_PATCH 0

#define HEEDFUL_API __attribute__((visibility("default")))

/* heedful_masking masking = HEEDFUL_INIT(heedful_masking); */
#ifdef __cplusplus /* where a partial initialiser draws a warning */
#define HEEDFUL_INIT(type)              \
  [] {                                  \
    type initial{};                     \
    initial.struct_size = sizeof(type); \
    return initial;                     \
  }()
#else
#define HEEDFUL_INIT(type) {.struct_size = sizeof(type)}
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---- */

typedef int32_t heedful_status;
enum {
  HEEDFUL_OK = 0,
  HEEDFUL_INVALID_ARGUMENT = 1, /* a shape, value or combination that has no meaning */
  HEEDFUL_INVALID_TYPE = 2,     /* a tensor of the wrong element type */
  HEEDFUL_INVALID_LAYOUT = 3,   /* strides or alignment that a contiguous copy of the tensor would cure */
  HEEDFUL_UNSUPPORTED = 4,      /* a valid request that no usable back end can honour */
  HEEDFUL_BAD_INDEX_DATA = 5,   /* a length, page, cache row, slot or position out of range */
  HEEDFUL_RUNTIME_ERROR = 6,    /* the CUDA runtime or the allocator failed */
  HEEDFUL_INTERRUPTED = 7       /* `interrupt` was set, and the outputs are unfinished */
};

/* Why this thread's last failed call failed. It begins with the argument's name where one is at fault. */
HEEDFUL_API const char* heedful_last_error(void);

/* "major.minor.patch" of the loaded library. */
HEEDFUL_API const char* heedful_version(void);

/* ---- Values ---- */

typedef int32_t heedful_dtype;
enum {
  HEEDFUL_FLOAT32 = 1,
  HEEDFUL_FLOAT16 = 2,
  HEEDFUL_BFLOAT16 = 3,
  HEEDFUL_FLOAT8_E4M3 = 4,
  HEEDFUL_FLOAT8_E5M2 = 5,
  HEEDFUL_INT32 = 6,
  HEEDFUL_BOOL = 7,  /* one byte */
  HEEDFUL_INT64 = 8, /* for `slots` alone */
  HEEDFUL_UINT8 = 9  /* for records alone */
};

enum { HEEDFUL_DEVICE_CPU = 0, HEEDFUL_DEVICE_CUDA = 1 };

typedef struct heedful_device {
  int32_t kind;
  int32_t index;
} heedful_device;

#define HEEDFUL_MAX_RANK 5

/* A view of the caller's memory. With `dtype` 0 the tensor is absent. Strides count elements. */
typedef struct heedful_tensor {
  void* data;
  heedful_device device;
  heedful_dtype dtype;
  int32_t rank;
  int64_t shape[HEEDFUL_MAX_RANK];
  int64_t strides[HEEDFUL_MAX_RANK];
} heedful_tensor;

typedef struct heedful_optional_int {
  int32_t present;
  int64_t value;
} heedful_optional_int;

typedef struct heedful_optional_real {
  int32_t present;
  double value;
} heedful_optional_real;

/* A factor: a number, or an FP32 tensor, or neither (1). */
typedef struct heedful_factor {
  heedful_optional_real number;
  heedful_tensor tensor;
} heedful_factor;

/* ---- Groups of options ---- */

/* Where each sequence's queries and keys lie. Tensors are int32. */
typedef struct heedful_batching {
  size_t struct_size;
  heedful_tensor cu_seqlens_q; /* [batch + 1]; q is then [tokens, heads, dim] */
  heedful_tensor cu_seqlens_k; /* [batch + 1]; k and v are then [tokens, kv_heads, dim] */
  heedful_optional_int max_seqlen_q;
  heedful_optional_int max_seqlen_k;
  heedful_tensor seqlens_q;  /* [batch] */
  heedful_tensor seqlens_k;  /* [batch]; cache slots in use, left padding included, appended keys not */
  heedful_tensor leftpad_k;  /* [batch] */
  heedful_tensor cache_rows; /* [batch]; the row of the cache or of the page table */
  heedful_tensor page_table; /* [rows, pages per row]; k and v are then [pages, page_size, kv_heads, dim] */
} heedful_batching;

enum { HEEDFUL_ALIGN_END = 0, HEEDFUL_ALIGN_START = 1 };

/* Which keys a query sees. */
typedef struct heedful_masking {
  size_t struct_size;
  int32_t causal;
  int32_t align;
  heedful_optional_int window_left;
  heedful_optional_int window_right;
  int64_t sink_tokens;
  heedful_optional_int chunk;
  heedful_tensor mask;      /* bool, broadcast to [batch, heads, len_q, len_k] */
  heedful_tensor tree_mask; /* bool [batch, len_q, len_q] */
} heedful_masking;

/* The first and last key that each query sees. Each is optional: int32 in q's shape less its last two axes. */
typedef struct heedful_key_ranges {
  size_t struct_size;
  heedful_tensor first_key;
  heedful_tensor last_key;
} heedful_key_ranges;

/* A mask of len_q by len_k in squares, with a list of those that each row of squares sees. Tensors are int32. */
typedef struct heedful_block_mask {
  size_t struct_size;
  heedful_tensor indices; /* [batch or 1, heads or 1, rows of squares, width], strictly ascending */
  heedful_tensor counts;  /* the entries in use: that shape less its last axis */
  int64_t len_q;
  int64_t len_k;
  int64_t block_size;             /* 64 or 128 */
  heedful_tensor pattern_indices; /* optional, in the shape of `indices`; -1 for a square that hides nothing */
  heedful_tensor patterns;        /* [count, block_size, block_size / 32]: a bit for each query and key */
} heedful_block_mask;

/* Each query's own keys. Tensors are int32. */
typedef struct heedful_key_lists {
  size_t struct_size;
  heedful_tensor indices;          /* q's token axes, then [width] or [kv_heads or 1, width]; -1 is skipped */
  heedful_tensor counts;           /* optional: the entries in use, for each query token */
  heedful_optional_int block_size; /* the keys that an entry names; 1 by default */
  int32_t slots;                   /* entries count through the cache's first two axes, not the sequence's keys */
} heedful_key_lists;

/* The narrowest type that sums may have. */
enum { HEEDFUL_ACCUMULATE_FP32 = 0, HEEDFUL_ACCUMULATE_FP16 = 1 };

/* How a dot product becomes a score. */
typedef struct heedful_scoring {
  size_t struct_size;
  heedful_optional_real scale;
  heedful_optional_real softcap;
  heedful_tensor alibi_slopes; /* FP32 [heads] or [batch, heads] */
  heedful_tensor bias;         /* FP32, FP16 or BF16, broadcast to [batch, heads, len_q, len_k] */
  heedful_tensor sink_logits;  /* FP32, FP16 or BF16 [heads] */
  int32_t accumulate;
} heedful_scoring;

/* Real value = stored value x scale; the output is multiplied by `out_scale` before it is stored. */
typedef struct heedful_scales {
  size_t struct_size;
  heedful_factor q_scale; /* tensors broadcast to [batch, kv_heads] */
  heedful_factor k_scale;
  heedful_factor v_scale;
  heedful_factor out_scale; /* a tensor has one element */
} heedful_scales;

/* Keys and values to write into the cache at slot `seqlens_k`. */
typedef struct heedful_append {
  size_t struct_size;
  heedful_tensor k; /* [batch, len_new, kv_heads, dim], or [tokens, kv_heads, dim] with cu_seqlens_new or slots */
  heedful_tensor v;
  heedful_tensor cu_seqlens_new; /* int32 [batch + 1] */
} heedful_append;

enum {
  HEEDFUL_ROTATE_DEFAULT = 0,
  HEEDFUL_ROTATE_NEW_KEYS = 1,
  HEEDFUL_ROTATE_ALL_KEYS = 2,
  HEEDFUL_ROTATE_NO_KEYS = 3
};

typedef struct heedful_rotary {
  size_t struct_size;
  heedful_tensor cos; /* [positions, width / 2], in FP32 or the data's type */
  heedful_tensor sin;
  int32_t interleaved;
  int32_t keys;
  heedful_tensor positions_q; /* int32, one per token: the shape of the rotated tensor less its last two axes */
  heedful_tensor positions_k;
} heedful_rotary;

/* One step's work list, shared by every layer. The caller owns `data`, on the tensors' device. An
 * update leaves an int64_t at its start: how many keys a call need not read, because their sequences share them. */
typedef struct heedful_plan {
  size_t struct_size;
  void* data;
  size_t bytes;
  int64_t made_for[32]; /* private: written when the plan is updated */
} heedful_plan;

/* How the work is divided. None of these changes what is computed. */
typedef struct heedful_scheduling {
  size_t struct_size;
  heedful_optional_int splits;        /* split-KV: the splits of every sequence's keys */
  heedful_tensor splits_per_sequence; /* int32 [batch] */
  int32_t batch_invariant;
  int32_t sm_margin;
  const heedful_plan* plan;
} heedful_scheduling;

/* ---- Where a call runs ---- */

/* The first bad index data that a GPU met. Zero it once, in memory that the GPU can write. */
typedef struct heedful_error_record {
  int32_t words[4]; /* private: read by heedful_check_errors */
} heedful_error_record;

typedef struct heedful_execution {
  size_t struct_size;
  const char* backend; /* NULL: HEEDFUL_BACKEND in the environment, else the fastest for the tensors' device */
  void* stream;        /* a cudaStream_t */
  void* workspace;     /* 16-byte aligned, on the tensors' device; needs no initialising; one stream at a time */
  size_t workspace_bytes;
  heedful_error_record* errors; /* NULL: bad index data on a GPU shows only as NaN output */
  /* Optional. Attention on the CPU stops soon after another thread or a signal handler makes this nonzero. */
  const volatile int32_t* interrupt;
} heedful_execution;

/* ---- Attention ---- */

typedef struct heedful_attention_args {
  size_t struct_size;
  heedful_tensor q;
  heedful_tensor k;
  heedful_tensor v;
  heedful_tensor out; /* q's shape with v's dim; its type is the output type */
  heedful_tensor lse; /* optional: FP32, out's shape less its last axis */
  const heedful_batching* batching;
  const heedful_masking* masking;
  const heedful_scoring* scoring;
  const heedful_scales* scales;
  const heedful_append* append;
  const heedful_rotary* rotary;
  const heedful_scheduling* scheduling;
  const heedful_key_ranges* key_ranges;
  const heedful_block_mask* block_mask;
  const heedful_key_lists* key_lists;
} heedful_attention_args;

HEEDFUL_API heedful_status heedful_attention(const heedful_attention_args* args, const heedful_execution* execution);

typedef struct heedful_explanation {
  size_t struct_size;
  char backend[16];
  char kernel[112];
  size_t workspace_bytes; /* also enough for any call with these options and fewer or shorter sequences */
  size_t plan_bytes;
} heedful_explanation;

/* Which kernel heedful_attention would run and the memory it needs, or why none can. Reads no tensor's contents. */
HEEDFUL_API heedful_status heedful_attention_explain(const heedful_attention_args* args,
                                                     const heedful_execution* execution,
                                                     heedful_explanation* explanation);

/* The `workspace_bytes` of heedful_attention_explain alone. */
HEEDFUL_API heedful_status heedful_attention_workspace(const heedful_attention_args* args,
                                                       const heedful_execution* execution, size_t* bytes);

/* Fills `plan` from the shapes, lengths and mask rules of `args`, on the stream. Reads only the index tensors,
 * and needs no workspace. */
HEEDFUL_API heedful_status heedful_plan_update(const heedful_attention_args* args, const heedful_execution* execution,
                                               heedful_plan* plan);

/* ---- Multi-head latent attention, in its absorbed form ---- */

/* Tokens to write into the latent cache at slot `seqlens_k`. */
typedef struct heedful_mla_append {
  size_t struct_size;
  heedful_tensor latent; /* [batch, len_new, dim], or [tokens, dim] with cu_seqlens_new */
  heedful_tensor rope;
  heedful_tensor cu_seqlens_new; /* int32 [batch + 1] */
} heedful_mla_append;

/* A latent cache holds plain numbers, or FlashMLA's records, whose FP8 channels have a scale for each block. */
enum {
  HEEDFUL_CACHE_PLAIN = 0,
  HEEDFUL_CACHE_DEEPSEEK_V3_2 = 1, /* 656 bytes: a latent and a rope key */
  HEEDFUL_CACHE_DEEPSEEK_V4 = 2    /* 584 bytes: a latent */
};

/* More keys for the same softmax, from a cache with the first one's type, widths, format and scale. */
typedef struct heedful_extra_cache {
  size_t struct_size;
  heedful_tensor kv_latent;
  heedful_tensor k_rope;
  heedful_tensor indices; /* this and `counts` are as in heedful_key_lists, and name single slots */
  heedful_tensor counts;
} heedful_extra_cache;

/* A score is scale x (q_latent . kv_latent + q_rope . k_rope), and the values are kv_latent. A model with no rope part
 * leaves those tensors absent. */
typedef struct heedful_mla_decode_args {
  size_t struct_size;
  heedful_tensor q_latent; /* [batch, len_q, heads, dim], or [tokens, heads, dim] with cu_seqlens_q */
  heedful_tensor q_rope;
  heedful_tensor kv_latent; /* [rows, slots, dim], or [pages, page_size, dim] with page_table: no head axis */
  heedful_tensor k_rope;
  heedful_tensor out;          /* q_latent's shape; its type is the output type */
  heedful_tensor lse;          /* optional: FP32, out's shape less its last axis */
  heedful_optional_real scale; /* required */
  int32_t causal;              /* aligned at the end */
  heedful_factor q_scale;      /* of both queries; a tensor broadcasts to [batch, 1] */
  heedful_factor kv_scale;     /* of both caches; a tensor has one element */
  heedful_factor out_scale;
  const heedful_batching* batching; /* all but cu_seqlens_k */
  const heedful_mla_append* append;
  const heedful_rotary* rotary; /* rotates the rope parts alone */
  const heedful_scheduling* scheduling;
  heedful_optional_int window_left;
  heedful_optional_int window_right;
  heedful_tensor sink_logits; /* FP32, FP16 or BF16 [heads] */
  const heedful_key_lists* key_lists;
  const heedful_extra_cache* extra_cache;
  int64_t cache_format; /* with records, kv_latent's last axis is their bytes, and k_rope is absent */
} heedful_mla_decode_args;

HEEDFUL_API heedful_status heedful_mla_decode(const heedful_mla_decode_args* args, const heedful_execution* execution);

/* As heedful_attention_explain, heedful_attention_workspace and heedful_plan_update. */
HEEDFUL_API heedful_status heedful_mla_decode_explain(const heedful_mla_decode_args* args,
                                                      const heedful_execution* execution,
                                                      heedful_explanation* explanation);
HEEDFUL_API heedful_status heedful_mla_decode_workspace(const heedful_mla_decode_args* args,
                                                        const heedful_execution* execution, size_t* bytes);
HEEDFUL_API heedful_status heedful_mla_decode_plan_update(const heedful_mla_decode_args* args,
                                                          const heedful_execution* execution, heedful_plan* plan);

/* ---- Attention with FP16 sums, on tensors packed beforehand. None needs a workspace. ---- */

/* Q, K or V in the order in which tensor cores take it; docs/packing.md has the layout. Both tensors are contiguous. */
typedef struct heedful_packed {
  heedful_tensor data;      /* FP16 [batch, heads, blocks, 128 * width], 16-byte aligned; the width is 64 or 128 */
  heedful_tensor exponents; /* int32 [batch, heads, blocks]; real value = stored value x 2^exponent */
  int64_t length;           /* the tokens that it holds, at most 128 * blocks */
  int64_t dim;              /* its channels in use, at most the width */
} heedful_packed;

/* The new tokens go after the `length` that are there, which is usually 0. The caller then advances it. */
typedef struct heedful_pack_q_args {
  size_t struct_size;
  heedful_tensor q; /* [batch, len, heads, dim] */
  heedful_packed packed;
  heedful_tensor seqlens;       /* optional: int32 [batch]; later tokens of q are not read, and count as zero */
  const heedful_rotary* rotary; /* by default at each token's index in `packed` */
} heedful_pack_q_args;

HEEDFUL_API heedful_status heedful_pack_q(const heedful_pack_q_args* args, const heedful_execution* execution);

typedef struct heedful_pack_kv_args {
  size_t struct_size;
  heedful_tensor k;
  heedful_tensor v;
  heedful_packed packed_k;
  heedful_packed packed_v;
  heedful_tensor seqlens;
  const heedful_rotary* rotary; /* rotates k */
} heedful_pack_kv_args;

HEEDFUL_API heedful_status heedful_pack_kv(const heedful_pack_kv_args* args, const heedful_execution* execution);

typedef struct heedful_attention_packed_args {
  size_t struct_size;
  heedful_packed q;
  heedful_packed k;
  heedful_packed v;
  heedful_tensor out;       /* [batch, q.length, heads, v.dim], of any float type */
  heedful_tensor lse;       /* optional: FP32, out's shape less its last axis */
  heedful_tensor seqlens_q; /* optional: int32 [batch] */
  heedful_tensor seqlens_k;
  heedful_factor out_scale;
  int32_t sm_margin;
  const heedful_masking* masking;
  const heedful_scoring* scoring; /* the sums may be FP16 whatever `accumulate` says */
} heedful_attention_packed_args;

HEEDFUL_API heedful_status heedful_attention_packed(const heedful_attention_packed_args* args,
                                                    const heedful_execution* execution);

/* ---- The parts of a step, on their own. None needs a workspace. ---- */

typedef struct heedful_append_kv_args {
  size_t struct_size;
  heedful_tensor k_cache;
  heedful_tensor v_cache;
  const heedful_append* append;
  /* Either `slots`: int32 or int64, one per new token, counting through the cache's first two axes; -1 skips it. */
  heedful_tensor slots;
  /* Or `batching`: seqlens_k, with cu_seqlens_k, cache_rows or page_table as in heedful_attention. */
  const heedful_batching* batching;
  const heedful_scales* scales; /* k_scale and v_scale */
  const heedful_rotary* rotary; /* rotates the new keys; with `slots` it needs positions_k */
} heedful_append_kv_args;

HEEDFUL_API heedful_status heedful_append_kv(const heedful_append_kv_args* args, const heedful_execution* execution);

typedef struct heedful_append_records_args {
  size_t struct_size;
  heedful_tensor records; /* [pages, page_size, bytes] */
  heedful_tensor latent;  /* [batch, len, 512] or [tokens, 512] */
  heedful_tensor rope;    /* likewise with 64, if the format has a rope key */
  heedful_tensor slots;   /* as in heedful_append_kv */
  int64_t cache_format;
} heedful_append_records_args;

HEEDFUL_API heedful_status heedful_append_records(const heedful_append_records_args* args,
                                                  const heedful_execution* execution);

typedef struct heedful_apply_rotary_args {
  size_t struct_size;
  heedful_tensor x;             /* [batch, len, heads, dim], or [tokens, heads, dim] */
  heedful_tensor out;           /* x's shape and type; may be x itself */
  const heedful_rotary* rotary; /* its tables and pairing */
  heedful_tensor positions;     /* int32, one per token; by default the index along the token axis */
} heedful_apply_rotary_args;

HEEDFUL_API heedful_status heedful_apply_rotary(const heedful_apply_rotary_args* args,
                                                const heedful_execution* execution);

/* Attention over disjoint sets of keys becomes attention over their union. */
typedef struct heedful_merge_states_args {
  size_t struct_size;
  int64_t count;
  const heedful_tensor* outs; /* `count` outputs of one shape and type: [batch, len, heads, dim] or [tokens, ...] */
  const heedful_tensor* lses; /* their LSEs */
  heedful_tensor out;         /* may be one of `outs` */
  heedful_tensor lse;         /* optional; may be one of `lses` */
} heedful_merge_states_args;

HEEDFUL_API heedful_status heedful_merge_states(const heedful_merge_states_args* args,
                                                const heedful_execution* execution);

/* ---- Bad index data on a GPU ---- */

/* A zeroed record in pinned host memory, for callers with no allocator at hand. Safe during graph capture.
 * Its memory belongs to the current CUDA context. The CPU reports faults at once, so its record is NULL. */
HEEDFUL_API heedful_status heedful_error_record_create(heedful_device device, heedful_error_record** record);
HEEDFUL_API heedful_status heedful_error_record_destroy(heedful_error_record* record);

/* Waits for the device, then reports what the record holds as HEEDFUL_BAD_INDEX_DATA and clears it. */
HEEDFUL_API heedful_status heedful_check_errors(heedful_device device, heedful_error_record* record);

/* For callers that do not know when a CUDA context ends: the record that the library keeps for the current one. Ask
 * for it at each call, and do not destroy it. Safe during graph capture. */
HEEDFUL_API heedful_status heedful_context_record(heedful_device device, heedful_error_record** record);
/* heedful_check_errors on each such record of the device whose context still exists. */
HEEDFUL_API heedful_status heedful_check_context_records(heedful_device device);

/* ---- This build and this machine ---- */

typedef struct heedful_backend_info {
  size_t struct_size;
  char name[16];
  int32_t device_kind;
  int32_t built;
  int32_t usable;
  char detail[200]; /* what it runs on, or why it cannot run */
} heedful_backend_info;

HEEDFUL_API int32_t heedful_backend_count(void);
HEEDFUL_API heedful_status heedful_backend_describe(int32_t index, heedful_backend_info* info);

typedef struct heedful_device_info {
  size_t struct_size;
  heedful_device device;
  char name[128];
  int32_t processors;         /* CPU threads, or SMs */
  int32_t compute_capability; /* 90 for 9.0; 0 for the CPU */
  uint64_t memory_bytes;
} heedful_device_info;

/* The CPU first, then each GPU. */
HEEDFUL_API int32_t heedful_device_count(void);
HEEDFUL_API heedful_status heedful_device_describe(int32_t index, heedful_device_info* info);

/* Threads that CPU calls use; 0 restores the default, which is OpenMP's. */
HEEDFUL_API heedful_status heedful_set_cpu_threads(int32_t threads);

#ifdef __cplusplus
}
#endif

#endif
