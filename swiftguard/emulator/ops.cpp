// Gives the emulated card its results. Every operation first runs torch's own CUDA code, which allocates as on a real
// card but whose kernels do nothing. Then it is computed on the CPU, and the result is written into the same memory.
// In shapes mode that second part is left out for all but small tensors and integers.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstdlib>
#include <set>

namespace {
using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

const bool shapes_only = std::getenv("EMULATED_GPU_SHAPES");
constexpr int64_t MOST_FLOATS = 4096, MOST_INTEGERS = 1 << 21;
constexpr c10::DispatchKeySet AFTER_US(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
thread_local int depth;  // of CUDA operations inside one another

// Their CUDA code cannot run. It reads the result or its size back from a kernel or, for `prod`, compiles one.
const std::set<std::string> CPU_ONLY = {
    "aten::nonzero", "aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
    "aten::bincount", "aten::equal", "aten::prod"};
// They compute nothing, or work as they are.
const std::set<std::string> LEFT_ALONE = {"aten::_local_scalar_dense", "aten::resize_",       "aten::set_",
                                          "aten::record_stream",       "aten::is_set_to",     "aten::_fused_sdp_choice",
                                          "aten::is_pinned",           "aten::_assert_async"};
// They have no CUDA kernel of their own, but do not reach one that the CPU has either.
const std::set<std::string> ALSO = {"aten::copy_", "aten::convolution", "aten::convolution_backward"};
const std::set<std::string> COLLECTIVES = {"c10d::broadcast_", "c10d::allreduce_",       "c10d::reduce_",
                                           "c10d::allgather_", "c10d::_allgather_base_", "c10d::_reduce_scatter_base_"};

template <class F>
void each_tensor(const IValue& value, F&& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
}

template <class F>
IValue map_tensors(const IValue& value, F&& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

bool is_small(const Tensor& tensor) {
  return tensor.numel() <= (tensor.is_floating_point() ? MOST_FLOATS : MOST_INTEGERS);
}

bool is_affordable(c10::ArrayRef<IValue> values) {
  bool small = true;
  for (const IValue& value : values) each_tensor(value, [&](const Tensor& tensor) { small &= is_small(tensor); });
  return small || (!shapes_only && !depth);
}

Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto options = at::TensorOptions(tensor.scalar_type());
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
}

IValue named(const c10::FunctionSchema& schema, const Stack& arguments, const char* name) {
  auto index = schema.argumentIndexWithName(name);
  return index ? arguments[*index] : IValue();
}

// The variable-length kernel, row by row. Its tensors are positions, heads, features.
Stack attention_by_rows(const c10::FunctionSchema& schema, const Stack& arguments, const Tensor& starts) {
  auto get = [&](const char* name) { return named(schema, arguments, name); };
  auto scale = get("scale").toOptional<double>();
  const int64_t left = get("window_size_left").isNone() ? -1 : get("window_size_left").toInt();
  const int64_t right = get("window_size_right").isNone() ? -1 : get("window_size_right").toInt();
  const bool causal = get("is_causal").toBool(), is_backward = !get("grad_out").isNone();
  std::vector<std::vector<Tensor>> parts(is_backward ? 3 : 1);
  for (int64_t row = 0; row + 1 < starts.numel(); row++) {
    const int64_t start = starts[row].item<int64_t>(), length = starts[row + 1].item<int64_t>() - start;
    TORCH_CHECK(length <= get("max_q").toInt(), "a row is longer than max_q");
    auto own = [&](const char* name) {
      return get(name).toTensor().narrow(0, start, length).transpose(0, 1).unsqueeze(0);
    };
    Tensor query = own("query"), key = own("key"), value = own("value");
    Tensor seen = query.new_ones({length, length});
    if (left >= 0) seen = seen.triu(-left);
    if (causal || right >= 0) seen = seen.tril(causal ? 0 : right);
    auto [out, sums] = at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, false, seen.log(), scale);
    std::vector<Tensor> results = {out};
    if (is_backward) {
      auto [a, b, c] = at::_scaled_dot_product_flash_attention_for_cpu_backward(own("grad_out"), query, key, value, out,
                                                                                sums, 0, false, seen.log(), scale);
      results = {a, b, c};
    }
    for (size_t i = 0; i < parts.size(); i++) parts[i].push_back(results[i][0].transpose(0, 1));
  }
  Stack joined;
  for (const auto& rows : parts) joined.push_back(at::cat(rows));
  return joined;
}

// The fused attention kernels, by the CPU's. Their log-sum-exp is padded on CUDA, so the backward pass makes it anew.
Stack attention(const c10::FunctionSchema& schema, const Stack& arguments) {
  auto get = [&](const char* name) { return named(schema, arguments, name); };
  Tensor query = get("query").toTensor(), key = get("key").toTensor(), value = get("value").toTensor();
  auto bias = get("attn_bias").toOptional<Tensor>();
  if (bias && !bias->defined()) bias.reset();
  auto scale = get("scale").toOptional<double>();
  bool causal = get("is_causal").toBool();
  auto [out, sums] = at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, causal, bias, scale);
  IValue gradient = arguments[0];
  if (schema.arguments()[0].name() == "query") return {out};
  auto [a, b, c] = at::_scaled_dot_product_flash_attention_for_cpu_backward(gradient.toTensor(), query, key, value, out,
                                                                            sums, 0, causal, bias, scale);
  return {a, b, c};
}

Stack compute(const c10::OperatorHandle& op, Stack arguments) {
  const auto& schema = op.schema();
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  if (schema.name().rfind("aten::_scaled_dot_product_", 0) == 0) return attention(schema, arguments);
  if (IValue starts = named(schema, arguments, "cum_seq_q"); starts.isTensor() && starts.toTensor().defined())
    return attention_by_rows(schema, arguments, starts.toTensor());
  if (auto index = schema.argumentIndexWithName("half_to_float"); index && arguments[*index].toBool())
    arguments[0] = arguments[0].toTensor().to(at::kFloat), arguments[*index] = false;
  if (auto index = schema.argumentIndexWithName("input_dtype"))
    arguments[*index] = arguments[0].toTensor().scalar_type();
  // The CPU reads a buffer of the forward pass, which CUDA leaves empty.
  if (schema.name() == "aten::log_sigmoid_backward") arguments[2] = arguments[1].toTensor().abs().neg().exp();
  op.callBoxed(arguments);
  return arguments;
}

void write(const IValue& target, const IValue& source) {
  if (target.isList() && source.isList())
    for (size_t i = 0; i < target.toListRef().size(); i++) write(target.toListRef()[i], source.toListRef()[i]);
  if (!target.isTensor() || !source.isTensor()) return;
  const Tensor &to = target.toTensor(), &from = source.toTensor();
  if (to.defined() && from.defined() && to.numel() && to.numel() == from.numel()) {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    on_host(to).copy_(from.reshape(to.sizes()));
  }
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  keys = keys & AFTER_US;
  if (!keys.has_backend(c10::BackendComponent::CUDABit)) return op.redispatchBoxed(keys, stack);
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size();
  const Stack given(stack->end() - count, stack->end());
  auto is_written = [&](size_t i) {
    return schema.arguments()[i].alias_info() && schema.arguments()[i].alias_info()->isWrite();
  };
  const bool is_cpu_only = CPU_ONLY.count(schema.name()) && !schema.is_mutable();

  Stack arguments;  // on the CPU, with a copy of whatever the operation overwrites
  const bool affordable = is_cpu_only || is_affordable(given);
  for (size_t i = 0; affordable && i < count; i++) {
    auto convert = [&](const Tensor& tensor) { return is_written(i) ? on_host(tensor).clone() : on_host(tensor); };
    arguments.push_back(given[i].isGenerator() ? IValue()
                        : given[i].isDevice()  ? IValue(at::Device(at::kCPU))
                                               : map_tensors(given[i], convert));
  }
  if (is_cpu_only) {
    torch::jit::drop(*stack, count);
    for (const IValue& result : compute(op, arguments))
      stack->push_back(
          map_tensors(result, [&](const Tensor& tensor) { return tensor.to(given[0].toTensor().device()); }));
    return;
  }
  {
    struct Deeper {
      Deeper() { depth++; }
      ~Deeper() { depth--; }
    } deeper;
    op.redispatchBoxed(keys, stack);
  }
  const auto outputs = torch::jit::last(*stack, schema.returns().size());
  if (affordable && is_affordable(outputs)) {
    try {
      Stack results = compute(op, arguments);
      for (size_t i = 0; i < count; i++)
        if (is_written(i)) write(given[i], arguments[i]);
      for (size_t i = 0; i < results.size(); i++)
        if (!schema.returns()[i].alias_info()) write(outputs[i], results[i]);
      return;
    } catch (const c10::Error&) {
      if (!depth && !shapes_only) throw;  // otherwise its input may never have been computed
    }
  }
  // One is a finite loss, and zero a valid index. An operation in place keeps what was there.
  for (size_t i = 0; i < outputs.size(); i++)
    if (!schema.returns()[i].alias_info() || schema.arguments().back().is_out())
      each_tensor(outputs[i], [](const Tensor& tensor) {
        bool is_mask = tensor.scalar_type() == at::kBool && tensor.numel() > MOST_FLOATS;
        if (tensor.is_cuda() && tensor.numel() && is_small(tensor) && !is_mask)
          on_host(tensor).fill_(int(tensor.is_floating_point()));
      });
}

// gloo would copy and add every byte on the host. In shapes mode it gets the first few of each tensor instead.
void shorten_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto given = stack->end() - op.schema().arguments().size();
  int64_t least = INT64_MAX;
  for (auto value = given; value != stack->end(); value++)
    each_tensor(*value, [&](const Tensor& tensor) {
      least = std::min(least, tensor.is_cuda() && tensor.is_floating_point() ? tensor.numel() : 0);
    });
  for (auto value = given; least > MOST_FLOATS && value != stack->end(); value++)
    *value =
        map_tensors(*value, [&](const Tensor& tensor) { return tensor.as_strided({tensor.numel() / least}, {1}); });
  op.redispatchBoxed(keys & AFTER_US, stack);
}

bool is_computed(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  const auto& returns = op.schema().returns();
  const bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  const bool is_factory = op.hasKernelForDispatchKey(DispatchKey::BackendSelect);  // it allocates, then fills
  const bool has_kernel = op.hasKernelForDispatchKey(DispatchKey::CUDA) || ALSO.count(name);
  return name.starts_with("aten::") && has_kernel && !is_view && !is_factory && !LEFT_ALONE.count(name);
}

// BackendSelect is the last stop before the device on every thread. Unlike a dispatch mode, it leaves autograd alone.
template <auto kernel>
void install(const c10::OperatorName& name) {
  auto function = c10::KernelFunction::makeFromBoxedFunction<kernel>();
  new auto(
      c10::Dispatcher::singleton().registerImpl(name, DispatchKey::BackendSelect, function, {}, nullptr, "emulator"));
}

const bool installed = [] {
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && is_computed(*op)) install<&intercept>(name);
    if (op && shapes_only && COLLECTIVES.count(name.name)) install<&shorten_collective>(name);
  }
  return true;
}();
}  // namespace
