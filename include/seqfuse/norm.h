/* RMS norm and layer norm along the last axis, fused with a residual sum and a gate:
 *
 *     sum = x + residual
 *     out = (normalise(sum) weight + bias) act(gate)      or, with gate_first,
 *     out = normalise(sum act(gate)) weight + bias
 *
 * normalise(v) is v / sqrt(mean(v^2) + eps), taken over each group of consecutive features. Layer norm first takes
 * the group's mean from v.
 *
 * Tensors are float32, float16 or bfloat16, and the arithmetic is float32. gate and out have the dtype of x; the
 * others each have their own. The last axis has stride 1, and the axes before it step through memory like a single
 * one. Both passes give the same bits on every run.
 */
#ifndef SEQFUSE_NORM_H_
#define SEQFUSE_NORM_H_

#include <seqfuse/core.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum sf_norm_kind { SF_NORM_RMS = 0, SF_NORM_LAYER = 1 } sf_norm_kind;

typedef enum sf_norm_activation { SF_NORM_GATE_SILU = 0, SF_NORM_GATE_SIGMOID = 1 } sf_norm_activation;

typedef struct sf_norm_forward_args {
  size_t struct_size;
  const DLTensor* x;        /* (..., features) */
  const DLTensor* weight;   /* optional; (features) */
  const DLTensor* bias;     /* optional; (features) */
  const DLTensor* residual; /* optional; the shape of x */
  const DLTensor* gate;     /* optional; like x */
  const DLTensor* out;      /* written; like x, and may be x itself */
  const DLTensor* sum;      /* written, optional; the shape of x, and may be residual itself */
  int64_t kind;             /* an sf_norm_kind */
  int64_t group_size;       /* a divisor of features; zero: all of them */
  int64_t gate_activation;  /* an sf_norm_activation */
  int64_t gate_first;       /* nonzero: the gate acts before the norm */
  double eps;               /* finite and not negative */
} sf_norm_forward_args;

/* Gradients are written, not added to. The pass works out each group's statistics again, so the forward pass leaves it
 * nothing but the sum. */
typedef struct sf_norm_backward_args {
  size_t struct_size;
  const DLTensor* sum;    /* the forward call's sum, or its x if it had no residual */
  const DLTensor* weight; /* weight, bias, gate and kind to eps are those of the forward call */
  const DLTensor* bias;
  const DLTensor* gate;
  const DLTensor* dout;      /* like out */
  const DLTensor* dsum;      /* optional, else zeros; the gradient of the forward call's sum */
  const DLTensor* dx;        /* written; like dout */
  const DLTensor* dweight;   /* written, optional; (features) */
  const DLTensor* dbias;     /* written, optional; (features) */
  const DLTensor* dresidual; /* written, optional: the values of dx again, for a residual of another dtype */
  const DLTensor* dgate;     /* written; like gate, and given exactly when it is */
  int64_t kind;
  int64_t group_size;
  int64_t gate_activation;
  int64_t gate_first;
  double eps;
} sf_norm_backward_args;

SF_API sf_status sf_norm_forward_plan(const sf_norm_forward_args* args, const sf_context* context, sf_plan* plan);
SF_API sf_status sf_norm_forward(const sf_norm_forward_args* args, const sf_context* context);

SF_API sf_status sf_norm_backward_plan(const sf_norm_backward_args* args, const sf_context* context, sf_plan* plan);
SF_API sf_status sf_norm_backward(const sf_norm_backward_args* args, const sf_context* context);

#ifdef __cplusplus
}
#endif

#endif /* SEQFUSE_NORM_H_ */
