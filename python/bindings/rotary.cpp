#include <seqfuse/rotary.h>

#include "entry.hpp"

namespace sf::python {
namespace {

using Rotary = sf_rotary_args;
const Entry rotary("rotary", sf_rotary_plan, sf_rotary,
                   {input("x", &Rotary::x), input("cos", &Rotary::cos), input("sin", &Rotary::sin),
                    input("offsets", &Rotary::offsets), input("cu_seqlens", &Rotary::cu_seqlens),
                    output("out", &Rotary::out), value("offset", &Rotary::offset),
                    value("interleaved", &Rotary::interleaved), value("inverse", &Rotary::inverse)});

using Append = sf_cache_append_args;
const Entry append("cache_append", sf_cache_append_plan, sf_cache_append,
                   {input("k", &Append::k), input("v", &Append::v), output("k_cache", &Append::k_cache),
                    output("v_cache", &Append::v_cache), input("cache_lengths", &Append::cache_lengths),
                    input("cu_seqlens", &Append::cu_seqlens), input("cache_rows", &Append::cache_rows),
                    input("page_table", &Append::page_table), input("cos", &Append::cos), input("sin", &Append::sin),
                    input("offsets", &Append::offsets), input("q", &Append::q),
                    input("cu_seqlens_q", &Append::cu_seqlens_q), output("new_lengths", &Append::new_lengths),
                    output("q_out", &Append::q_out), value("interleaved", &Append::interleaved),
                    value("queries_stay", &Append::queries_stay)});

}  // namespace
}  // namespace sf::python
