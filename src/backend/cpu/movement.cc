// Operations that fill, move or add rows.
#include "backend/cpu/kernels.h"

#define HWY_TARGET_INCLUDE "backend/cpu/movement.cc"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>
#include "backend/cpu/random-inl.h"

HWY_BEFORE_NAMESPACE();
namespace megalith::cpu::HWY_NAMESPACE {
namespace {

void copy(const op::Copy& op, KernelContext& context) {
  context.for_each_piece(op.to.bytes(), [&](int64_t first, int64_t count) {
    std::memcpy(op.to.data<char>() + first, op.from.data<char>() + first, count);
  });
}

void cast(const op::Cast& op, KernelContext& context) {
  context.for_each_piece(op.to.size(), [&](int64_t first, int64_t count) HWY_ATTR {
    copy_row(Row(op.from) + first, count, Row(op.to) + first);
  });
}

void fill(const op::Fill& op, KernelContext& context) {
  context.for_each_piece(op.out.size(), [&](int64_t first, int64_t count) HWY_ATTR {
    const Row out = Row(op.out) + first;
    for (const Part p : Parts{count}) out.set(p, splat(op.value));
  });
}

// uniform() of base/philox.h, lane by lane.
HWY_INLINE Vec uniform_lanes(WordVec words) {
  const auto high = hn::BitCast(hn::RebindToSigned<Floats>(), hn::ShiftRight<9>(words));
  return (hn::ConvertTo(Floats(), high) + splat(0.5F)) * splat(0x1p-23F);
}

void fill_normal(const op::FillNormal& op, KernelContext& context) {
  const int64_t width = op.out.columns();
  context.for_each_row(op.out.rows(), width, [&](int64_t row) HWY_ATTR {
    // A draw gives four columns, and the tile may begin inside one.
    for (int64_t at = -(op.first_column % 4); at < width; at += 4 * kLanes) {
      const auto [words] = draw_lanes(op.key, hn::Iota(Words(), (op.first_column + at) / 4),
                                      splat_word(op.first_row + row), 0);
      Vec normal[4];
      for (int i = 0; i < 4; i += 2) {
        const Vec logarithm = hn::Log(Floats(), uniform_lanes(words[i]));
        const Vec radius = hn::Sqrt(splat(-2) * logarithm) * splat(op.std_dev);
        const Vec angle = uniform_lanes(words[i + 1]) * splat(2 * M_PI);
        normal[i] = radius * hn::Cos(Floats(), angle);
        normal[i + 1] = radius * hn::Sin(Floats(), angle);
      }
      float values[4 * kLanes];
      hn::StoreInterleaved4(normal[0], normal[1], normal[2], normal[3], Floats(), values);
      const int64_t first = std::max<int64_t>(at, 0), end = std::min(at + 4 * kLanes, width);
      copy_row(Row(values + (first - at)), end - first, Row(op.out, row) + first);
    }
  });
}

void gather(const op::Embedding& op, KernelContext& context) {
  context.for_each_row(op.out.rows(), op.out.columns(), [&](int64_t t) HWY_ATTR {
    const Row out(op.out, t);
    const int32_t entry = local_id(op.ids.data<int32_t>()[t], op.first_id, op.table.rows());
    if (entry >= 0) {
      (op.accumulate ? add_row<Row> : copy_row)(Row(op.table, entry), op.out.columns(), out);
    } else if (!op.accumulate) {
      std::memset(out.data(), 0, op.out.columns() * size_of(op.out.type()));
    }
  });
}

// Each entry of the table belongs to one task, which adds its rows in order.
void scatter_add(const op::ScatterAdd& op, KernelContext& context) {
  context.for_each(context.size(), [&](int64_t task, int) HWY_ATTR {
    for (int64_t t = 0; t < op.rows.rows(); ++t) {
      const int32_t entry = local_id(op.ids.data<int32_t>()[t], op.first_id, op.table.rows());
      if (entry >= 0 && entry % context.size() == task)
        add_row(Row(op.rows, t), op.rows.columns(), Row(op.table, entry));
    }
  });
}

template <typename Values>
void dropout_add_on(const op::DropoutAdd& op, KernelContext& context) {
  context.for_each_row(op.out.rows(), op.out.columns(),
                       [&](int64_t row) HWY_ATTR { dropout_add_row<Values>(op, row); });
}
MEGALITH_CHOOSE_ROWS(op::DropoutAdd, dropout_add, out)

}  // namespace
}  // namespace megalith::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace megalith::cpu {
MEGALITH_DISPATCH(op::Copy, copy)
MEGALITH_DISPATCH(op::Cast, cast)
MEGALITH_DISPATCH(op::Fill, fill)
MEGALITH_DISPATCH(op::FillNormal, fill_normal)
MEGALITH_DISPATCH(op::Embedding, gather)
MEGALITH_DISPATCH(op::ScatterAdd, scatter_add)
MEGALITH_DISPATCH(op::DropoutAdd, dropout_add)
}  // namespace megalith::cpu
#endif
