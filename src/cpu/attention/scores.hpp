// What a call's options do to a block of a unit's scores. Each is a pass of its own over a row that is in the L1 cache,
// so a call pays for only the options that it has.
#pragma once

#include "cpu/attention/unit.hpp"

namespace sf::cpu::SF_ISA {

// Whether the mask is false, or the bias minus infinity, throughout the block.
bool is_hidden(const AttentionUnit& unit, Range rows, Range keys);

// Turns products into scores: softcap, bias and ALiBi, and minus infinity for the keys that a row does not see and up
// to a whole number of vectors. With softcap, `cap_slopes` gets its derivatives, if given.
void finish_scores(const AttentionUnit& unit, Range rows, Range keys, Matrix scores, Matrix cap_slopes = {});

// Multiplies each value by dropout's factor for its score: zero or the gain.
void apply_dropout(const AttentionUnit& unit, Range rows, Range keys, Matrix values);

}  // namespace sf::cpu::SF_ISA
