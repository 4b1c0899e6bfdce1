// Changes that keep a file's syntax, so that they reach what lies behind its parser.
#pragma once

#include <random>
#include <string>

namespace megalith::fuzz {

// One word or number of a text, or one small integer of a pickle, becomes an extreme or another.
std::string with_a_value_replaced(std::string bytes, std::mt19937& random);

}  // namespace megalith::fuzz
