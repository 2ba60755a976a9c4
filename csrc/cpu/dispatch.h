// Which instruction sets this processor runs. Compiled without any of their flags.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace flashgcg {

// Fastest first.
std::vector<std::string> instruction_sets();

// Throws std::invalid_argument for a set that this processor lacks.
const Kernels& kernels_for(const std::string& instruction_set);

bool has_amx();

}  // namespace flashgcg
