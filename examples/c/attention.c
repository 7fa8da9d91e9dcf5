/* Causal attention on the CPU through the C interface: plan, bring a workspace, run. */
#include <seqfuse/seqfuse.h>
#include <stdio.h>
#include <stdlib.h>

enum { kLength = 256, kHeadSize = 64 };

static float q[kLength][kHeadSize], k[kLength][kHeadSize], v[kLength][kHeadSize], out[kLength][kHeadSize];

static DLTensor tensor_of(void* data) {
  static int64_t shape[] = {1, kLength, 1, kHeadSize}; /* batch, length, heads, head size */
  const DLTensor tensor = {.data = data, .device = {kDLCPU, 0}, .ndim = 4, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  return tensor;
}

static void check(sf_status status) {
  if (status == SF_OK) return;
  fprintf(stderr, "seqfuse: %s\n", sf_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  /* q and k stay zero, so all scores are equal and each query gets the mean of the values up to its own. */
  for (int i = 0; i < kLength; ++i) v[i][0] = (float)i;

  const DLTensor tensors[] = {tensor_of(q), tensor_of(k), tensor_of(v), tensor_of(out)};
  const sf_attention_forward_args args = {.struct_size = sizeof args,
                                          .q = &tensors[0],
                                          .k = &tensors[1],
                                          .v = &tensors[2],
                                          .out = &tensors[3],
                                          .causal = 1};
  sf_context context = {.struct_size = sizeof context};
  sf_plan plan = {.struct_size = sizeof plan};

  check(sf_attention_forward_plan(&args, &context, &plan));
  context.workspace = malloc(plan.workspace_bytes);
  context.workspace_bytes = plan.workspace_bytes;
  check(sf_attention_forward(&args, &context));
  free(context.workspace);

  const float mean = out[100][0];
  printf("seqfuse %s ran %s: the mean of 0 to 100 is %g\n", sf_version(), plan.kernel, mean);
  return mean > 49.999F && mean < 50.001F ? EXIT_SUCCESS : EXIT_FAILURE;
}
