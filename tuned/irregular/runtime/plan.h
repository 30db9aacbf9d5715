// Runs a launch plan. runtime/plan.py has the same structures, says what their fields mean, and runs them in Python.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GeneratorImpl.h>

#include <bit>

namespace gemmsmith {
namespace {

using at::Tensor;
using Sizes = std::vector<int64_t>;
using Tensors = c10::SmallVector<Tensor, 4>;

// Reads the integers of runtime/plan_words.py. A structure's members are listed in the order of reading.
struct Words {
  const int64_t* next;

  operator int64_t() { return *next++; }

  template <typename T>
  T* address() {
    return reinterpret_cast<T*>(*next++);
  }
  template <typename T>
  std::vector<T> list() {
    std::vector<T> all;
    for (int64_t count = *next++; count > 0; --count) all.emplace_back(*this);
    return all;
  }
};

struct Layout {
  Sizes shape, strides;
  at::ScalarType dtype;
  int64_t on_host;

  Layout(Words& x)
      : shape(x.list<int64_t>()), strides(x.list<int64_t>()), dtype(at::ScalarType(int64_t(x))), on_host(x) {}
};

struct Input {
  int64_t slot;  // negative if the kernel does not read it
  std::optional<Layout> copy;
  Sizes source_strides;

  Input(Words& x) : slot(x) {
    if (int64_t(x)) copy.emplace(x), source_strides = x.list<int64_t>();
  }
};

struct Output {
  int64_t slot;
  Layout layout;

  Output(Words& x) : slot(x), layout(x) {}
};

// As in runtime/draws.py.
struct Draw {
  struct State {
    int64_t seed, offset, offset_in_graph;
    bool captured;
  };
  using Advance = State(c10::GeneratorImpl*, uint64_t numbers);

  int64_t slot, numbers;
  c10::GeneratorImpl* generator;
  Advance* advance;

  Draw(Words& x) : slot(x), numbers(x), generator(x.address<c10::GeneratorImpl>()), advance(x.address<Advance>()) {}

  // Calls `launch`, and gives the numbers back if that fails.
  C10_NOINLINE const char* around(int64_t* slots, const auto& launch) const {
    const std::lock_guard lock(generator->mutex_);
    const State state = advance(generator, numbers);
    int64_t* const pair = slots + slot + 2 * state.captured;
    pair[0] = state.seed, pair[1] = state.offset;
    if (state.captured) slots[slot + 1] = state.offset_in_graph;
    const char* failure = launch();
    if (failure && !state.captured) generator->set_offset(state.offset);
    return failure;
  }
};

struct LaunchPlan {
  using Entry = const char*(const void* parameters);
  using FindStream = int32_t(int32_t device, void** stream);

  Entry* entry;
  FindStream* find_stream;  // null on the CPU
  c10::Device device;
  Sizes parameters;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  int64_t stream_slot, workspace_slot, workspace_bytes;
  Sizes links;  // in pairs
  std::optional<Draw> draw;
  c10::Allocator* allocator = at::empty({0}, device).storage().allocator();  // it may be one that is plugged in

  LaunchPlan(Words x)
      : entry(x.address<Entry>()),
        find_stream(x.address<FindStream>()),
        device(find_stream ? c10::kCUDA : c10::kCPU, int64_t(x)),
        parameters(x.list<int64_t>()),
        inputs(x.list<Input>()),
        outputs(x.list<Output>()),
        stream_slot(x),
        workspace_slot(x),
        workspace_bytes(x),
        links(x.list<int64_t>()) {
    if (int64_t(x)) draw.emplace(x);
  }

  Tensor allocate(const Layout& layout) const {
    if (layout.on_host) return at::detail::empty_cpu(layout.shape, layout.dtype);
    const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    if (layout.strides.empty()) return at::detail::empty_generic(layout.shape, allocator, keys, layout.dtype, {});
    return at::detail::empty_strided_generic(layout.shape, layout.strides, allocator, keys, layout.dtype);
  }
};

// One run of a plan, in three steps: new_output, prepare and queue. It needs no GIL.
// Copies and workspace are freed with it: torch reuses their memory only behind this stream's work.
class Launch {
 public:
  explicit Launch(const LaunchPlan& plan) : plan_(plan), parameters_(plan.parameters.begin(), plan.parameters.end()) {
    if (plan.device.is_cuda()) on_device_.reset_device(plan.device);
  }

  Tensor new_output(size_t index) const { return plan_.allocate(plan_.outputs[index].layout); }

  // Makes the copies and the workspace, and fills in every address. Throws if memory is short.
  // `inputs` holds tensors, or pointers to them.
  void prepare(const auto& inputs, c10::ArrayRef<Tensor> outputs, c10::Allocator* for_workspace = nullptr) {
    for (size_t i = 0; i < plan_.inputs.size(); ++i) {
      const Input& input = plan_.inputs[i];
      if (input.slot < 0) continue;
      const Tensor& x = tensor(inputs[i]);
      set(input.slot, (input.copy ? copy_of(x, input) : x).const_data_ptr());
    }
    for (size_t i = 0; i < outputs.size(); ++i) set(plan_.outputs[i].slot, outputs[i].mutable_data_ptr());
    if (plan_.workspace_bytes) {
      workspace_ = (for_workspace ? for_workspace : plan_.allocator)->allocate(plan_.workspace_bytes);
      set(plan_.workspace_slot, workspace_.get());
    }
    for (size_t i = 0; i < plan_.links.size(); i += 2) set(plan_.links[i], &parameters_[plan_.links[i + 1]]);
    void* stream = nullptr;
    TORCH_CHECK(!plan_.find_stream || !plan_.find_stream(plan_.device.index(), &stream), "there is no current stream");
    set(plan_.stream_slot, stream);
  }

  // Returns null, or why the kernel could not be launched.
  const char* queue() {
    const auto launch = [this] { return plan_.entry(parameters()); };
    return plan_.draw ? plan_.draw->around(parameters_.data(), launch) : launch();
  }

  // For numbers of 8 bytes that change from call to call. They go into neighbouring slots.
  void give(int64_t slot, auto... numbers) { ((parameters_[slot++] = std::bit_cast<int64_t>(numbers)), ...); }

  const void* parameters() const { return parameters_.data(); }

 private:
  static const Tensor& tensor(const Tensor& x) { return x; }
  static const Tensor& tensor(const Tensor* x) { return *x; }

  void set(int64_t slot, const void* address) { parameters_[slot] = reinterpret_cast<int64_t>(address); }

  C10_NOINLINE const Tensor& copy_of(const Tensor& x, const Input& input) {
    const Tensor source = x.as_strided(input.copy->shape, input.source_strides);
    return copies_.emplace_back(plan_.allocate(*input.copy).copy_(source));
  }

  const LaunchPlan& plan_;
  const at::AutoDispatchBelowADInplaceOrView no_autograd_;
  c10::OptionalDeviceGuard on_device_;
  c10::SmallVector<int64_t, 64> parameters_;
  Tensors copies_;
  c10::DataPtr workspace_;
};

}  // namespace
}  // namespace gemmsmith
