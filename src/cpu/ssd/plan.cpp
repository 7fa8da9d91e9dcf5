#include "cpu/ssd/plan.hpp"

namespace sf::cpu {
namespace {

// SSD's states put the values first.
Tensor keys_first(const Tensor& states) { return states.transposed(2, 3); }

ChunkScan as_chunk_scan(const Ssd& p) {
  ChunkScan scan{static_cast<const MatrixScan&>(p), p.C, p.B, p.x, p.z};
  scan.skip = p.D;
  scan.seq_idx = p.seq_idx;
  scan.initial_state = keys_first(p.initial_state);
  scan.checkpoints = p.checkpoints;
  scan.gates = {.step = p.dt,
                .bias = p.dt_bias,
                .rate = p.A,
                .softplus = p.dt_softplus,
                .least = p.dt_min,
                .most = p.dt_max,
                .step_is_beta = true};
  return scan;
}

ChunkForward as_chunks(const SsdForward& p) { return {as_chunk_scan(p), p.out, keys_first(p.final_state)}; }

ChunkBackward as_chunks(const SsdBackward& p) {
  ChunkBackward scan{as_chunk_scan(p), p.dout, keys_first(p.dfinal_state)};
  scan.dq = p.dC;
  scan.dk = p.dB;
  scan.dv = p.dx;
  scan.dz = p.dz;
  scan.dinitial_state = keys_first(p.dinitial_state);
  scan.dstep = p.ddt;
  scan.dbias = p.ddt_bias;
  scan.drate = p.dA;
  scan.dskip = p.dD;
  scan.skip_per_head = p.d_per_head;
  return scan;
}

}  // namespace

ChunkPlan plan(const SsdForward& p, const Device& device) {
  return plan_chunks(as_chunks(p), device, "sf_ssd_forward");
}

void launch(const SsdForward& p, const ChunkPlan& plan, const Device& device, const Resources& resources) {
  SF_FOR_ISA(device.isa, chunk_forward)(as_chunks(p), plan, resources);
}

ChunkBackwardPlan plan(const SsdBackward& p, const Device& device) {
  return plan_chunks(as_chunks(p), device, "sf_ssd_backward");
}

void launch(const SsdBackward& p, const ChunkBackwardPlan& plan, const Device& device, const Resources& resources) {
  SF_FOR_ISA(device.isa, chunk_backward)(as_chunks(p), plan, resources);
}

}  // namespace sf::cpu
