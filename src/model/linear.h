// Products with weights. The tensor ranks cut them in pairs, by outputs and then by inputs, so that
// what lies between the two needs no other rank.
#pragma once

#include "model/lora.h"

namespace megalith {

// The arithmetic on one rank's part of a matrix.
struct Product {
  Param weight, bias;

  void forward(const Pass& pass, ConstTensor x, Tensor y) const;
  void input_gradient(const Pass& pass, ConstTensor dy, Tensor dx) const;
  void add_gradients(const Pass& pass, ConstTensor x, ConstTensor dy) const;
};

// From the stream to this rank's outputs, for every token.
class ColumnLinear {
 public:
  ColumnLinear(ParamTable& table, const std::string& name, const LinearOptions& options);

  void forward(const Pass& pass, ConstTensor x, Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const;

 private:
  Product product_;
  Adapters adapters_;
};

// From this rank's inputs, for every token, to the stream.
class RowLinear {
 public:
  RowLinear(ParamTable& table, const std::string& name, const LinearOptions& options);

  void forward(const Pass& pass, ConstTensor x, Tensor y) const;
  void backward(const Pass& pass, ConstTensor x, ConstTensor dy, Tensor dx) const;

 private:
  Product product_;
  Adapters adapters_;
};

}  // namespace megalith
