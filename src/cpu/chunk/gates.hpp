// The passes over each token's scalars, before and after the chunks.
#pragma once

#include "cpu/chunk/plan.hpp"

namespace sf::cpu::SF_ISA {

// Fills the plan's g and beta for the tokens in use.
void compute_gates(const ChunkScan& p, const GatedPlan& plan, const Resources& resources);

// Writes dstep, dbeta, dbias and drate from the plan's shares of dg and dbeta.
void differentiate_gates(const ChunkBackward& p, const ChunkBackwardPlan& plan, const Resources& resources);

}  // namespace sf::cpu::SF_ISA
