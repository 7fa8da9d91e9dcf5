#include <seqfuse/attention.h>

#include "entry.hpp"

namespace sf::python {
namespace {

// In both tables, the tensors and then the numbers that the passes share stand in one run each, in the same order.

using Forward = sf_attention_forward_args;
const Entry forward("attention_forward", sf_attention_forward_plan, sf_attention_forward,
                    {input("q", &Forward::q),
                     input("k", &Forward::k),
                     input("v", &Forward::v),
                     output("out", &Forward::out),
                     output("lse", &Forward::lse),
                     input("bias", &Forward::bias),
                     input("sinks", &Forward::sinks),
                     input("mask", &Forward::mask),
                     input("alibi_slopes", &Forward::alibi_slopes),
                     input("dropout_seed", &Forward::dropout_seed),
                     input("cu_seqlens_q", &Forward::cu_seqlens_q),
                     input("cu_seqlens_k", &Forward::cu_seqlens_k),
                     input("query_lengths", &Forward::query_lengths),
                     input("key_lengths", &Forward::key_lengths),
                     input("key_starts", &Forward::key_starts),
                     input("cache_rows", &Forward::cache_rows),
                     input("page_table", &Forward::page_table),
                     value("layout", &Forward::layout),
                     value("causal", &Forward::causal),
                     value("has_scale", &Forward::has_scale),
                     value("scale", &Forward::scale),
                     value("top_left", &Forward::top_left),
                     value("has_window", &Forward::has_window),
                     value("window_left", &Forward::window_left),
                     value("window_right", &Forward::window_right),
                     value("chunk", &Forward::chunk),
                     value("softcap", &Forward::softcap),
                     value("dropout", &Forward::dropout),
                     value("splits", &Forward::splits),
                     value("batch_invariant", &Forward::batch_invariant)});

using Backward = sf_attention_backward_args;
const Entry backward("attention_backward", sf_attention_backward_plan, sf_attention_backward,
                     {input("q", &Backward::q),
                      input("k", &Backward::k),
                      input("v", &Backward::v),
                      input("out", &Backward::out),
                      input("lse", &Backward::lse),
                      input("dout", &Backward::dout),
                      input("dlse", &Backward::dlse),
                      output("dq", &Backward::dq),
                      output("dk", &Backward::dk),
                      output("dv", &Backward::dv),
                      output("dbias", &Backward::dbias),
                      output("dsinks", &Backward::dsinks),
                      input("bias", &Backward::bias),
                      input("sinks", &Backward::sinks),
                      input("mask", &Backward::mask),
                      input("alibi_slopes", &Backward::alibi_slopes),
                      input("dropout_seed", &Backward::dropout_seed),
                      input("cu_seqlens_q", &Backward::cu_seqlens_q),
                      input("cu_seqlens_k", &Backward::cu_seqlens_k),
                      input("query_lengths", &Backward::query_lengths),
                      input("key_lengths", &Backward::key_lengths),
                      input("key_starts", &Backward::key_starts),
                      value("layout", &Backward::layout),
                      value("causal", &Backward::causal),
                      value("has_scale", &Backward::has_scale),
                      value("scale", &Backward::scale),
                      value("top_left", &Backward::top_left),
                      value("has_window", &Backward::has_window),
                      value("window_left", &Backward::window_left),
                      value("window_right", &Backward::window_right),
                      value("chunk", &Backward::chunk),
                      value("softcap", &Backward::softcap),
                      value("dropout", &Backward::dropout),
                      value("deterministic", &Backward::deterministic)});

}  // namespace
}  // namespace sf::python
