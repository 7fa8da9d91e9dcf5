// The matrix unit of Xeons since Sapphire Rapids.
#pragma once

#include "cpu/matrix_unit.hpp"

namespace sf::cpu {

// For a CPU that has AMX: asks Linux to let this process use it. Null if it refuses, and on any other system.
const MatrixUnit* request_amx();

}  // namespace sf::cpu
