// Compiled once for each instruction set; FLASHGCG_VARIANT names the table that dispatch.cpp finds.
#include "cpu/simd/attention.h"
#include "cpu/simd/products.h"
#include "cpu/simd/rowwise.h"
#include "cpu/simd/topk.h"

namespace flashgcg {

extern const Kernels FLASHGCG_VARIANT;
const Kernels FLASHGCG_VARIANT = {linear,   gated_linear, head_losses,      attention,
                                  add_norm, rotary,       gated_activation, lowest_k};

}  // namespace flashgcg
