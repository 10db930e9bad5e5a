// The work of one CUDA thread of an `.elementwise` or `.each` kernel.
#pragma once

#include "../detail/body.h"
#include "../views.h"

namespace jo::detail {

// What Batch<Key> reads for the item at `index` of the random stream. That class indexes its copy
// of the strides, which would put it in each thread's local memory.
struct ItemKey {
  uint32_t k0, k1;
  uint64_t item;

  JO_FN ItemKey(const void* data, int64_t offset, int64_t length, int64_t index) {
    auto* words = reinterpret_cast<const uint32_t*>(static_cast<const char*>(data) + offset);
    k0 = words[0];
    k1 = words[1];
    item = index + (length > 2 ? uint64_t(words[3]) << 32 | words[2] : 0);
  }
};

// Threads take packets of 16 bytes along the last batch axis, where an array is either contiguous
// or broadcast. A whole, aligned packet is one vector load.
//
// `at` is the call: an ElementwiseThreads, or its like for a kernel that NVRTC compiles.
template <class F, class Step, class S>
struct PacketLoop {
  static constexpr int width = sizeof(S) >= 16 ? 1 : sizeof(S) == 1 ? 8 : 16 / sizeof(S);

  template <class Call>
  JO_FN static void run(const F& f, const Call& at, int64_t thread, int64_t threads) {
    for (int64_t packet = thread; packet < at.packets; packet += threads) {
      run_packet(f, at, packet, IndicesTo<Step::inputs>(), IndicesTo<Step::outputs>());
    }
  }

 private:
  using V = typename Step::Vector;

  template <class T>
  struct alignas(width * sizeof(S)) PacketOf {
    T at[width];
  };
  using Packet = PacketOf<S>;

  template <class Call, int... K, int... J>
  JO_FN static void run_packet(const F& f, const Call& at, int64_t packet, Indices<K...>,
                               Indices<J...>) {
    const int last = at.rank - 1;
    const int64_t row = last ? packet / at.packets_per_row : 0;
    const int64_t column = (packet - row * at.packets_per_row) * width;
    const int count = at.shape[last] - column < width ? int(at.shape[last] - column) : width;

    int64_t from[] = {column * at.input(K).strides[last]..., 0};
    int64_t rest = row, key_offset = 0, place = 0;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int axis = last - 1; axis >= 0; --axis) {
      const int64_t index = axis ? rest % at.shape[axis] : rest;
      if (axis) rest /= at.shape[axis];
      ((from[K] += index * at.input(K).strides[axis]), ...);
      if constexpr (Step::Code::keys != 0) {
        key_offset += index * at.key().strides[axis];
        place += index * at.index_strides[axis];
      }
    }
    // Results are never broadcast.
    const int64_t first = row * at.shape[last] + column;

    const Packet loaded[] = {load(at.input(K), last, from[K], count)..., Packet()};
    PacketOf<Compute<S>> computed[Step::outputs];
#if defined(__CUDA_ARCH__)
#pragma unroll
#endif
    for (int lane = 0; lane < width; ++lane) {
      const V x[] = {V::load(&loaded[K].at[lane])..., V(0)};
      V y[Step::outputs];
      if constexpr (Step::Code::keys != 0) {
        const int64_t item = column + (lane < count ? lane : 0);
        const ItemKey key(at.key().data, key_offset + item * at.key().strides[last], at.key_words,
                          at.index + place + item * at.index_strides[last]);
        Step::step(f, at.attrs, at.direction, x, Streams<1>{{key.k0, key.k1, key.item, 0, 0}}, y);
      } else {
        Step::step(f, at.attrs, at.direction, x, Nothing(), y);
      }
      (y[J].store(&computed[J].at[lane]), ...);
    }
    (store(at.output(J), first, count, computed[J]), ...);
  }

  JO_FN static bool is_whole(const void* data, int count) {
    return count == width && reinterpret_cast<uint64_t>(data) % alignof(Packet) == 0;
  }

  template <class Operand>
  JO_FN static Packet load(const Operand& operand, int last, int64_t offset, int count) {
    Packet packet = {};
    if (Step::has_gaps && !operand.data) return packet;
    const S* data = reinterpret_cast<const S*>(static_cast<const char*>(operand.data) + offset);
    const bool steps = operand.strides[last] != 0;
    if (steps && is_whole(data, count)) return *reinterpret_cast<const Packet*>(data);
    for (int lane = 0; lane < width; ++lane)
      packet.at[lane] = data[steps && lane < count ? lane : 0];
    return packet;
  }

  // The terms of a sum are float32 where S is a half type: see JO_TRAIT_WIDE_RESULTS.
  template <class Operand>
  JO_FN static void store(const Operand& result, int64_t first, int count,
                          const PacketOf<Compute<S>>& computed) {
    if (Step::has_gaps && !result.data) return;
    if constexpr (is_float16<S>) {
      if (result.dtype != JO_FLOAT32) {
        Packet rounded;
        for (int lane = 0; lane < width; ++lane)
          V::load(&computed.at[lane]).store(&rounded.at[lane]);
        return write(static_cast<S*>(result.data) + first, count, rounded);
      }
    }
    write(static_cast<Compute<S>*>(result.data) + first, count, computed);
  }

  template <class T>
  JO_FN static void write(T* data, int count, const PacketOf<T>& packet) {
    if (is_whole(data, count)) {
      *reinterpret_cast<PacketOf<T>*>(data) = packet;
      return;
    }
    for (int lane = 0; lane < width; ++lane) {
      if (lane < count) data[lane] = packet.at[lane];
    }
  }
};

// A copy of all that the threads need of a call, which the host passes as a kernel's parameter.
template <class F, class Step, class S>
struct ElementwiseThreads {
  static constexpr int width = PacketLoop<F, Step, S>::width;

  struct Operand {
    void* data;
    int32_t dtype;
    int64_t strides[JO_MAX_RANK];
  };

  int rank;  // At least 1.
  int64_t shape[JO_MAX_RANK];
  int64_t packets_per_row, packets;
  Operand in[Step::inputs + 1], out[Step::outputs];  // The last of `in` is the key, if any.
  int64_t key_words = 0, index, index_strides[JO_MAX_RANK];
  Direction direction;
  typename Step::Code::Attributes attrs;

  template <class Arrays>
  ElementwiseThreads(const JoCall& call, const Arrays& arrays,
                     const typename Step::Code::Attributes& attrs)
      : rank(call.batch_rank), index(call.index), direction(arrays.direction), attrs(attrs) {
    packets = packets_per_row = (call.batch_shape[rank - 1] + width - 1) / width;
    for (int axis = 0; axis < rank; ++axis) shape[axis] = call.batch_shape[axis];
    for (int axis = 0; axis + 1 < rank; ++axis) packets *= shape[axis];
    auto copy = [&](Operand& operand, const JoArray* array) {
      operand.data = array ? array->data : nullptr;
      operand.dtype = array ? array->dtype : 0;
      for (int axis = 0; axis < rank; ++axis)
        operand.strides[axis] = array ? array->strides[axis] : 0;
    };
    for (int k = 0; k < Step::inputs; ++k) copy(in[k], arrays.in[k]);
    for (int j = 0; j < Step::outputs; ++j) copy(out[j], arrays.out[j]);
    if constexpr (Step::Code::keys != 0) {
      const JoArray* key = call.args[Step::Code::key_slot].arrays;
      copy(in[Step::inputs], key);
      key_words = key->shape[0];
      for (int axis = 0; axis < rank; ++axis) index_strides[axis] = call.index_strides[axis];
    }
  }

  JO_FN const Operand& input(int k) const { return in[k]; }
  JO_FN const Operand& output(int j) const { return out[j]; }
  JO_FN const Operand& key() const { return in[Step::inputs]; }

  JO_FN void run(const F& f, int64_t thread, int64_t threads) const {
    PacketLoop<F, Step, S>::run(f, *this, thread, threads);
  }
};

template <class F, class Form>
struct EachThreads {
  typename Form::Bound bound;
  int64_t items;

  JO_FN void run(const F& f, int64_t thread, int64_t threads) const {
    for (int64_t item = thread; item < items; item += threads) {
      Form::run_item(f, bound, item, thread);
    }
  }
};

}  // namespace jo::detail
