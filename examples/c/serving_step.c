/* Steps of an inference engine in C99. In each, one call per layer serves prefills and decodes together: it rotates the
 * queries and new keys, appends to a paged cache, and attends. Every row is then compared with plain causal attention
 * over the whole sequence. */
#include <heedful/heedful.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

enum { LAYERS = 2, HEADS = 8, KV_HEADS = 2, DIM = 128, SEQUENCES = 3, STEPS = 3 };
enum { PAGE_SIZE = 16, PAGES_PER_SEQUENCE = 4, PAGES = SEQUENCES * PAGES_PER_SEQUENCE };
enum { LONGEST = PAGE_SIZE * PAGES_PER_SEQUENCE };

/* The tokens that each sequence brings to each step. The third joins while the others decode. */
static const int32_t schedule[STEPS][SEQUENCES] = {{37, 16, 0}, {1, 1, 50}, {1, 1, 1}};
static const int32_t page_table[SEQUENCES][PAGES_PER_SEQUENCE] = {{7, 2, 9, 4}, {0, 11, 5, 3}, {10, 1, 8, 6}};

typedef uint16_t bfloat16;

/* A token's row of a fused QKV projection, and of the output. */
typedef struct {
  bfloat16 q[HEADS][DIM];
  bfloat16 k[KV_HEADS][DIM];
  bfloat16 v[KV_HEADS][DIM];
} Projection;

typedef struct {
  bfloat16 values[HEADS * DIM];
} Output;

typedef struct {
  heedful_tensor k_cache;
  heedful_tensor v_cache;
  Projection inputs[SEQUENCES][LONGEST];
  Output outputs[SEQUENCES][LONGEST];
} Layer;

static heedful_device device;
static Layer layers[LAYERS];
static int32_t cached[SEQUENCES];

static float to_float(bfloat16 value) {
  const uint32_t bits = (uint32_t)value << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

/* A contiguous tensor on the device, copied from `source` unless that is NULL. */
static heedful_tensor make_tensor(const void* source, heedful_dtype dtype, int32_t rank, const int64_t* shape) {
  heedful_tensor tensor = {.device = device, .dtype = dtype, .rank = rank};
  int64_t elements = 1;
  for (int32_t axis = rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = elements;
    elements *= shape[axis];
  }
  tensor.data = device_copy(source, (size_t)elements * (dtype == HEEDFUL_BFLOAT16 ? 2 : 4));
  return tensor;
}

/* The q, k or v of some projections, as [tokens, heads, dim]. Strides spare a copy. */
static heedful_tensor slice(void* projections, size_t member_offset, int64_t tokens, int64_t heads) {
  return (heedful_tensor){.data = (char*)projections + member_offset,
                          .device = device,
                          .dtype = HEEDFUL_BFLOAT16,
                          .rank = 3,
                          .shape = {tokens, heads, DIM},
                          .strides = {sizeof(Projection) / sizeof(bfloat16), DIM, 1}};
}

/* Varlen q, k, v and out for these tokens. */
static heedful_attention_args upload_tokens(const Projection* tokens, int32_t count) {
  void* projections = device_copy(tokens, (size_t)count * sizeof *tokens);
  heedful_attention_args args = HEEDFUL_INIT(heedful_attention_args);
  args.q = slice(projections, offsetof(Projection, q), count, HEADS);
  args.k = slice(projections, offsetof(Projection, k), count, KV_HEADS);
  args.v = slice(projections, offsetof(Projection, v), count, KV_HEADS);
  args.out = make_tensor(NULL, HEEDFUL_BFLOAT16, 3, (int64_t[]){count, HEADS, DIM});
  return args;
}

static heedful_rotary make_rotary(void) {
  static float cosines[LONGEST][DIM / 2];
  static float sines[LONGEST][DIM / 2];
  for (int position = 0; position < LONGEST; ++position) {
    for (int pair = 0; pair < DIM / 2; ++pair) {
      const double angle = position * pow(10000.0, -2.0 * pair / DIM);
      cosines[position][pair] = (float)cos(angle);
      sines[position][pair] = (float)sin(angle);
    }
  }
  heedful_rotary rotary = HEEDFUL_INIT(heedful_rotary);
  rotary.cos = make_tensor(cosines, HEEDFUL_FLOAT32, 2, (int64_t[]){LONGEST, DIM / 2});
  rotary.sin = make_tensor(sines, HEEDFUL_FLOAT32, 2, (int64_t[]){LONGEST, DIM / 2});
  return rotary;
}

/* Random numbers of either sign, from 0.5 to 2, stand in for a model. */
static void make_layer(Layer* layer) {
  layer->k_cache = make_tensor(NULL, HEEDFUL_BFLOAT16, 4, (int64_t[]){PAGES, PAGE_SIZE, KV_HEADS, DIM});
  layer->v_cache = make_tensor(NULL, HEEDFUL_BFLOAT16, 4, layer->k_cache.shape);
  bfloat16* values = (bfloat16*)layer->inputs;
  for (size_t index = 0; index < sizeof layer->inputs / sizeof *values; ++index) {
    values[index] = (bfloat16)(0x3F00 | (rand() & 0x80FF));
  }
}

static void attend(const heedful_attention_args* args, heedful_execution* execution) {
  size_t bytes = 0;
  check(heedful_attention_workspace(args, execution, &bytes));
  if (bytes > execution->workspace_bytes) {
    execution->workspace = device_copy(NULL, bytes);
    execution->workspace_bytes = bytes;
  }
  check(heedful_attention(args, execution));
}

static void make_plan(const heedful_attention_args* args, const heedful_execution* execution, heedful_plan* plan) {
  heedful_explanation explanation = HEEDFUL_INIT(heedful_explanation);
  check(heedful_attention_explain(args, execution, &explanation));
  printf("%d tokens on %s: %s\n", (int)args->q.shape[0], explanation.backend, explanation.kernel);
  plan->data = device_copy(NULL, explanation.plan_bytes);
  plan->bytes = explanation.plan_bytes;
  check(heedful_plan_update(args, execution, plan));
}

static void serve_step(const int32_t* counts, const heedful_masking* masking, const heedful_rotary* rotary,
                       heedful_execution* execution) {
  int32_t offsets[SEQUENCES + 1] = {0};
  for (int s = 0; s < SEQUENCES; ++s) offsets[s + 1] = offsets[s] + counts[s];

  heedful_batching batching = HEEDFUL_INIT(heedful_batching);
  batching.cu_seqlens_q = make_tensor(offsets, HEEDFUL_INT32, 1, (int64_t[]){SEQUENCES + 1});
  batching.seqlens_k = make_tensor(cached, HEEDFUL_INT32, 1, (int64_t[]){SEQUENCES});
  batching.page_table = make_tensor(page_table, HEEDFUL_INT32, 2, (int64_t[]){SEQUENCES, PAGES_PER_SEQUENCE});
  heedful_plan plan = HEEDFUL_INIT(heedful_plan);
  heedful_scheduling scheduling = HEEDFUL_INIT(heedful_scheduling);
  scheduling.plan = &plan;

  for (Layer* layer = layers; layer < layers + LAYERS; ++layer) {
    static Projection varlen[SEQUENCES * LONGEST];
    for (int s = 0; s < SEQUENCES; ++s) {
      memcpy(&varlen[offsets[s]], &layer->inputs[s][cached[s]], (size_t)counts[s] * sizeof(Projection));
    }
    heedful_attention_args args = upload_tokens(varlen, offsets[SEQUENCES]);
    heedful_append append = HEEDFUL_INIT(heedful_append);
    append.k = args.k;
    append.v = args.v;
    append.cu_seqlens_new = batching.cu_seqlens_q;
    args.k = layer->k_cache;
    args.v = layer->v_cache;
    args.append = &append;
    args.batching = &batching;
    args.masking = masking;
    args.rotary = rotary;
    args.scheduling = &scheduling;

    if (layer == layers) make_plan(&args, execution, &plan); /* all layers share it */
    attend(&args, execution);

    const Output* rows = args.out.data;
    for (int s = 0; s < SEQUENCES; ++s) {
      copy_to_host(&layer->outputs[s][cached[s]], &rows[offsets[s]], (size_t)counts[s] * sizeof(Output));
    }
  }
  check(heedful_check_errors(device, execution->errors));
  for (int s = 0; s < SEQUENCES; ++s) cached[s] += counts[s]; /* the caller advances the lengths */
}

static double relative_error(const Output* got, const Output* expected) {
  double error = 0;
  double norm = 0;
  for (int index = 0; index < HEADS * DIM; ++index) {
    error += pow(to_float(got->values[index]) - to_float(expected->values[index]), 2);
    norm += pow(to_float(expected->values[index]), 2);
  }
  return sqrt(error / norm);
}

/* How many of a sequence's served rows differ from those of one call with no cache. */
static int count_wrong_rows(const Layer* layer, int sequence, const heedful_masking* masking,
                            const heedful_rotary* rotary, heedful_execution* execution) {
  const int32_t length = cached[sequence];
  heedful_batching batching = HEEDFUL_INIT(heedful_batching);
  batching.cu_seqlens_q = make_tensor((int32_t[]){0, length}, HEEDFUL_INT32, 1, (int64_t[]){2});
  batching.cu_seqlens_k = batching.cu_seqlens_q;
  heedful_attention_args args = upload_tokens(layer->inputs[sequence], length);
  args.batching = &batching;
  args.masking = masking;
  args.rotary = rotary;
  attend(&args, execution);

  static Output expected[LONGEST];
  copy_to_host(expected, args.out.data, (size_t)length * sizeof(Output));
  const double tolerance = 2 * 4e-3; /* each side has BF16's error */
  int wrong = 0;
  for (int token = 0; token < length; ++token) {
    wrong += !(relative_error(&layer->outputs[sequence][token], &expected[token]) <= tolerance);
  }
  return wrong;
}

int main(void) {
  device = open_device();
  heedful_execution execution = HEEDFUL_INIT(heedful_execution);
  check(heedful_error_record_create(device, &execution.errors));
  heedful_masking masking = HEEDFUL_INIT(heedful_masking);
  masking.causal = 1;
  const heedful_rotary rotary = make_rotary();
  for (int layer = 0; layer < LAYERS; ++layer) make_layer(&layers[layer]);

  for (int step = 0; step < STEPS; ++step) serve_step(schedule[step], &masking, &rotary, &execution);

  int rows = 0;
  int wrong = 0;
  for (int layer = 0; layer < LAYERS; ++layer) {
    for (int s = 0; s < SEQUENCES; ++s) {
      rows += cached[s];
      wrong += count_wrong_rows(&layers[layer], s, &masking, &rotary, &execution);
    }
  }
  printf("%d of %d served rows agree with attention over the whole sequence\n", rows - wrong, rows);
  check(heedful_error_record_destroy(execution.errors));
  close_device();
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
