// The chunked delta rule, written once for a CPU thread and for a block of GPU threads. A vector
// times a matrix scales its rows, * is elementwise, and low() keeps what is below the diagonal.
//
//   G[i,j] = the decay from token j to token i     a = that from the state S     e = G's last row
//   T = (I + β low(KKᵀ*G))⁻¹      P = QKᵀ*G
//   N = V - a KS      U = T(βN)      O = a QS + PU      S' = a[last] S + Kᵀ(eU)
//
// A document's first token has a decay of 0, which keeps documents apart. The decays are products,
// never quotients, so none can overflow. With D the gradient of S':
//
//   R = Tᵀ(PᵀdO + e KD)      dV = βR      dS = a[last] D + Qᵀ(a dO) - Kᵀ(a dV)
//   X = dO Uᵀ*G      Y = -low(RUᵀ*G)      dQ = a dO Sᵀ + XK      dβ = rowsum(R*N + YK*K)
//   K₁ = β YK - a dV Sᵀ      K₂ = XᵀQ + (βY)ᵀK + e UDᵀ      dK = K₁ + K₂
//   dg = the sums from each token on of rowsum(Q*dQ + K*(K₁ - K₂)), plus sum(S'*D)
//
// The file that includes this defines MEGALITH_TEAM_CODE, the attributes of a Team's code, and
// includes it inside a namespace of its own. A Team's methods return when all of its threads have
// finished them:
//
// - each(count, f): f(i) for each i.
// - product(c, a, b, add): c = ab, or c += ab. Either factor may be transposed.
// - scale(out, factors, x, sign, add): out = sign · factors x, or out += that. Null factors are 1.
// - times(x, y): x *= y.
// - dots(sums, x, y, sign, add): sums = sign · rowsum(x*y), or sums += that.
// - invert(t, l): t = (I + low(l))⁻¹.
// - clear(x), load(x, from) and store(x, to).

// A matrix of fp32 whose sizes are multiples of 16.
struct ChunkMatrix {
  float* data;
  int rows, columns, stride;
  bool transposed = false;  // The sizes are those of the stored matrix.

  constexpr float* operator[](int64_t row) const { return data + row * stride; }
  constexpr ChunkMatrix t() const { return {data, rows, columns, stride, true}; }
  constexpr ChunkMatrix part(int first, int count) const {
    return {data + first, rows, count, stride};
  }
};

// One head's values for a chunk's tokens, from `column` on. Past its ends it reads as zeros.
struct ChunkOfHead {
  ConstTensor matrix;
  int64_t offset, rows, columns;
};

// Hands out matrices from a range of floats.
struct ChunkMemory {
  float* next;

  constexpr float* vector() { return matrix(1, op::DeltaRule::kChunk).data; }
  constexpr ChunkMatrix matrix(int64_t rows, int64_t columns) {
    next += rows * columns;
    return {next - rows * columns, int(rows), int(columns), int(columns)};
  }
};

// The most floats that a Team's own matrices take.
constexpr int64_t delta_team_floats(const op::DeltaRule& op) {
  constexpr int64_t kChunk = op::DeltaRule::kChunk;
  const int64_t k = op.key_width(), v = op.value_width();
  return kChunk * (7 * k + 3 * v + 2 * kChunk + 3) + k * v + (k + kChunk - 1) / kChunk * kChunk;
}

template <typename Team>
class ChunkedDeltaRule {
 public:
  static constexpr int kChunk = op::DeltaRule::kChunk;

  MEGALITH_TEAM_CODE ChunkedDeltaRule(const op::DeltaRule& op, const Team& team, float* memory)
      : op_(op), team_(team), memory_{memory} {}

  // Finds G, T and P for a row of the workspace.
  MEGALITH_TEAM_CODE void prepare(int64_t index) const {
    const Chunk c = chunk(index);
    ChunkMemory own = memory_;
    const ChunkMatrix q = by_keys(own), k = by_keys(own), l = own.matrix(kChunk, kChunk);
    float* decays = own.vector();
    const auto* gates = reinterpret_cast<const float*>(op_.in.gates.address());
    const auto* first_keys = reinterpret_cast<const int32_t*>(op_.documents.first_key.address());
    const int64_t heads = op_.out.count;
    team_.each(kChunk, [&](int i) {
      const bool is_real = i < c.tokens;
      const int64_t at = 2 * heads * (c.first_token + i) + c.head;
      c.beta[i] = is_real ? gates[at] : 0;
      decays[i] = !is_real ? 1
                  : op_.documents.before(c.first_token + i, first_keys) == 0
                      ? 0
                      : expf(gates[at + heads]);
    });
    team_.each(kChunk, [&](int j) {
      float decay = 1;
      for (int i = 0; i < kChunk; ++i) {
        if (i > j) decay = flushed(decay * decays[i]);
        c.g[i][j] = i >= j ? decay : 0;
      }
      c.e[j] = decay;
    });
    team_.each(kChunk, [&](int i) { c.a[i] = flushed(decays[0] * c.g[i][0]); });

    load_queries_and_keys(c, q, k);
    team_.product(l, k, k.t(), false);
    team_.times(l, c.g);
    team_.scale(l, c.beta, l, 1, false);
    team_.invert(c.t, l);
    team_.product(c.p, q, k.t(), false);
    team_.times(c.p, c.g);
  }

  // Carries some columns of the state through a sequence. `head` counts through all sequences. It
  // writes the output, or else keeps S, N and U for the backward pass.
  MEGALITH_TEAM_CODE void carry_state(int64_t head, int first, int count, bool keeps) const {
    ChunkMemory own = memory_;
    const ChunkMatrix q = by_keys(own), k = by_keys(own), s = own.matrix(op_.key_width(), count);
    const ChunkMatrix x = own.matrix(kChunk, count), y = own.matrix(kChunk, count),
                      own_u = own.matrix(kChunk, count);
    float* fade = own.next;
    team_.clear(s);
    for (int64_t i = 0; i < op_.chunks(); ++i) {
      const Chunk c = chunk(head * op_.chunks() + i);
      const ChunkMatrix n = keeps ? c.n.part(first, count) : y,
                        u = keeps ? c.u.part(first, count) : own_u;
      if (keeps) team_.scale(c.s.part(first, count), nullptr, s, 1, false);
      team_.load(k, of(op_.in.keys, c, c.head / op_.in.group()));
      team_.load(n, of(op_.in.values, c, c.head, first));
      team_.product(x, k, s, false);
      team_.scale(n, c.a, x, -1, true);
      team_.scale(x, c.beta, n, 1, false);
      team_.product(u, c.t, x, false);
      if (!keeps) {
        team_.load(q, of(op_.in.queries, c, c.head / op_.in.group()));
        team_.product(x, q, s, false);
        team_.scale(x, c.a, x, 1, false);
        team_.product(x, c.p, u, true);
        team_.store(x, of(op_.out, c, c.head, first));
      }
      decay_state(c, s, fade);
      team_.scale(x, c.e, u, 1, false);
      team_.product(s, k.t(), x, true);
    }
  }

  // Carries those columns of the state's gradient back. It writes dV, and keeps D and R.
  MEGALITH_TEAM_CODE void carry_gradient(const op::DeltaRuleBackward& back, int64_t head, int first,
                                         int count) const {
    ChunkMemory own = memory_;
    const ChunkMatrix q = by_keys(own), k = by_keys(own), d = own.matrix(op_.key_width(), count);
    const ChunkMatrix x = own.matrix(kChunk, count), d_out = own.matrix(kChunk, count);
    float* fade = own.next;
    team_.clear(d);
    for (int64_t i = op_.chunks() - 1; i >= 0; --i) {
      const Chunk c = chunk(head * op_.chunks() + i);
      const ChunkMatrix r = c.r.part(first, count);
      team_.scale(c.d.part(first, count), nullptr, d, 1, false);
      load_queries_and_keys(c, q, k);
      team_.load(d_out, of(op_.out, c, c.head, first));
      team_.product(x, k, d, false);
      team_.scale(x, c.e, x, 1, false);
      team_.product(x, c.p.t(), d_out, true);
      team_.product(r, c.t.t(), x, false);
      team_.scale(x, c.beta, r, 1, false);
      team_.store(x, of(back.d_values, c, c.head, first));

      decay_state(c, d, fade);
      team_.scale(x, c.a, x, -1, false);
      team_.product(d, k.t(), x, true);
      team_.scale(x, c.a, d_out, 1, false);
      team_.product(d, q.t(), x, true);
    }
  }

  // Writes the other gradients for a chunk of a key head, which `index` counts through all
  // sequences. dQ and dK are summed over its value heads.
  MEGALITH_TEAM_CODE void finish_gradients(const op::DeltaRuleBackward& back, int64_t index) const {
    ChunkMemory own = memory_;
    const ChunkMatrix q = by_keys(own), k = by_keys(own), dq = by_keys(own), dk = by_keys(own);
    const int64_t key_head = index / op_.chunks(), group = op_.in.group();
    const auto nth = [&](int64_t i) {
      return chunk((key_head * group + i) * op_.chunks() + index % op_.chunks());
    };
    const Chunk first = nth(0);
    load_queries_and_keys(first, q, k);
    team_.clear(dq);
    team_.clear(dk);
    for (int64_t i = 0; i < group; ++i) add_value_head(back, nth(i), q, k, dq, dk, own);
    team_.store(dq, of(back.d_queries, first, first.head / group));
    team_.store(dk, of(back.d_keys, first, first.head / group));
  }

 private:
  // A row of the workspace. Only a backward pass has room for the last five matrices.
  struct Chunk {
    int64_t index, head, first_token, tokens;
    float *beta, *a, *e;
    ChunkMatrix g, t, p, s, d, n, u, r;
  };

  MEGALITH_TEAM_CODE Chunk chunk(int64_t index) const {
    const int64_t length = op_.documents.sequence_length, start = index % op_.chunks() * kChunk;
    const int64_t head = index / op_.chunks(), k = op_.key_width(), v = op_.value_width();
    ChunkMemory row{reinterpret_cast<float*>(op_.workspace.address()) +
                    index * op_.workspace.columns()};
    Chunk c{index,
            head % op_.out.count,
            head / op_.out.count * length + start,
            length - start < kChunk ? length - start : kChunk,
            row.vector(),
            row.vector(),
            row.vector(),
            row.matrix(kChunk, kChunk),
            row.matrix(kChunk, kChunk),
            row.matrix(kChunk, kChunk)};
    if (op_.workspace.columns() == 3 * kChunk * (kChunk + 1)) return c;
    c.s = row.matrix(k, v), c.d = row.matrix(k, v);
    c.n = row.matrix(kChunk, v), c.u = row.matrix(kChunk, v), c.r = row.matrix(kChunk, v);
    return c;
  }

  // Subnormal numbers are slow on some processors.
  static constexpr float flushed(float decay) { return decay < 1e-18F ? 0 : decay; }

  template <typename View>
  MEGALITH_TEAM_CODE static ChunkOfHead of(const View& x, const Chunk& c, int64_t head,
                                           int column = 0) {
    return {x.matrix, x.offset(c.first_token, head) + column, c.tokens, x.size - column};
  }
  MEGALITH_TEAM_CODE ChunkMatrix by_keys(ChunkMemory& memory) const {
    return memory.matrix(kChunk, op_.key_width());
  }
  MEGALITH_TEAM_CODE void load_queries_and_keys(const Chunk& c, ChunkMatrix q,
                                                ChunkMatrix k) const {
    team_.load(q, of(op_.in.queries, c, c.head / op_.in.group()));
    team_.load(k, of(op_.in.keys, c, c.head / op_.in.group()));
  }
  MEGALITH_TEAM_CODE void decay_state(const Chunk& c, ChunkMatrix state, float* fade) const {
    team_.each(state.rows, [&](int i) { fade[i] = c.a[kChunk - 1]; });
    team_.scale(state, fade, state, 1, false);
  }

  MEGALITH_TEAM_CODE void add_value_head(const op::DeltaRuleBackward& back, const Chunk& c,
                                         ChunkMatrix q, ChunkMatrix k, ChunkMatrix dq,
                                         ChunkMatrix dk, ChunkMemory own) const {
    const ChunkMatrix term = by_keys(own), yk = by_keys(own),
                      v = own.matrix(kChunk, op_.value_width());
    const ChunkMatrix x = own.matrix(kChunk, kChunk), y = own.matrix(kChunk, kChunk);
    float *d_beta = own.vector(), *d_decay = own.vector(), *of_state = own.next;

    team_.load(v, of(op_.out, c, c.head));
    team_.product(x, v, c.u.t(), false);
    team_.times(x, c.g);
    team_.product(term, v, c.s.t(), false);
    team_.scale(term, c.a, term, 1, false);
    team_.product(term, x, k, true);
    team_.dots(d_decay, q, term, 1, false);
    team_.scale(dq, nullptr, term, 1, true);

    // y is -Y, and yk is -YK.
    team_.product(y, c.r, c.u.t(), false);
    team_.times(y, c.g);
    team_.each(kChunk, [&](int i) { y[i][i] = 0; });
    team_.product(yk, y, k, false);
    team_.dots(d_beta, c.r, c.n, 1, false);
    team_.dots(d_beta, yk, k, -1, true);
    team_.product(term, c.r, c.s.t(), false);
    team_.scale(yk, c.a, term, 1, true);
    team_.scale(term, c.beta, yk, -1, false);  // K₁
    team_.dots(d_decay, k, term, 1, true);
    team_.scale(dk, nullptr, term, 1, true);

    team_.product(term, c.u, c.d.t(), false);
    team_.scale(term, c.e, term, 1, false);
    team_.product(term, x.t(), q, true);
    team_.scale(y, c.beta, y, -1, false);
    team_.product(term, y.t(), k, true);  // K₂
    team_.dots(d_decay, k, term, -1, true);
    team_.scale(dk, nullptr, term, 1, true);

    const bool is_last = (c.index + 1) % op_.chunks() == 0;
    if (!is_last) team_.dots(of_state, chunk(c.index + 1).s, c.d, 1, false);
    auto* d_gates = reinterpret_cast<float*>(back.d_gates.address());
    team_.each(1, [&](int) {
      float sum = 0;
      for (int i = 0; !is_last && i < c.d.rows; ++i) sum += of_state[i];
      for (int i = kChunk - 1; i >= 0; --i) {
        sum += d_decay[i];
        if (i >= c.tokens) continue;
        float* own_gates = d_gates + 2 * op_.out.count * (c.first_token + i) + c.head;
        own_gates[0] = d_beta[i];
        own_gates[op_.out.count] = sum;
      }
    });
  }

  const op::DeltaRule& op_;
  const Team& team_;
  ChunkMemory memory_;
};
