// Rows that a bias pushes far down as a whole, such as a padded query's under an additive mask.
#pragma once

namespace sf {

// lse is the largest score plus the log of a sum. Below this, float32 loses so much of the log that exp(score - lse) no
// longer adds up to one: at the lowest float every weight comes out as 1. A backward pass then sums the weights again.
inline constexpr float kFaintLse = -4096;

}  // namespace sf
