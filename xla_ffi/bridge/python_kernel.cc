// Calls into Python, to run a kernel or to find one, and the gate that keeps them out of a dying
// interpreter.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <unistd.h>

#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <set>
#include <stdexcept>

#include "elements.h"
#include "extension.h"
#include "registry.h"

namespace jo::bridge {
namespace {

namespace nb = nanobind;

// A thread that asks for the GIL once Python has begun to finalise is killed in a way that aborts
// the process. So an atexit hook closes this gate, and waits for the calls that are inside.
class Gate {
 public:
  // Holds the GIL, and a place inside the gate.
  class Pass {
   public:
    explicit Pass(Gate& gate) : gate_(gate) {
      {
        std::unique_lock lock(gate.mutex_);
        if (gate.refuses(thread_)) {
          park_if_daemon(lock);
          throw std::runtime_error("Python is exiting");
        }
        gate.inside_.insert(thread_);
      }
      gil_ = PyGILState_Ensure();
    }

    ~Pass() {
      if (gate_.closer_) PyThreadState_SetAsyncExc(thread_, nullptr);
      PyGILState_Release(gil_);
      std::unique_lock lock(gate_.mutex_);
      gate_.inside_.erase(gate_.inside_.find(thread_));
      gate_.left_.notify_all();
      if (gate_.refuses(thread_)) park_if_daemon(lock);
    }

    // The gate may have closed while this thread waited for the GIL.
    bool is_valid() const { return !gate_.refuses(thread_); }

   private:
    // A thread of Python's own that still runs at exit would ask for the GIL again inside JAX.
    void park_if_daemon(std::unique_lock<std::mutex>& lock) const {
      if (!is_pythons_) return;
      lock.unlock();
      while (true) pause();
    }

    Gate& gate_;
    const bool is_pythons_ = PyGILState_GetThisThreadState() != nullptr;
    const unsigned long thread_ = PyThread_get_thread_ident();
    PyGILState_STATE gil_;
  };

  // Nobody can read the results of the calls inside any more, so they get a SystemExit.
  void close() {
    std::multiset<unsigned long> running;
    {
      std::lock_guard lock(mutex_);
      closer_ = PyThread_get_thread_ident();
      running = inside_;
    }
    for (unsigned long thread : running) PyThreadState_SetAsyncExc(thread, PyExc_SystemExit);
    nb::gil_scoped_release release;
    std::unique_lock lock(mutex_);
    left_.wait(lock, [&] { return inside_.empty(); });
  }

 private:
  bool refuses(unsigned long thread) const { return closer_ && closer_ != thread; }

  std::mutex mutex_;
  std::condition_variable left_;
  std::multiset<unsigned long> inside_;
  unsigned long closer_ = 0;  // Written under both the mutex and the GIL.
};

// Never destroyed: XLA's threads may outlive static objects.
Gate& gate = *new Gate;

// XLA flushes denormals to zero. NumPy and SciPy are written for IEEE arithmetic.
class DefaultFloats {
 public:
  DefaultFloats() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// For each slot, a list of (memory, dtype, shape).
nb::list describe(const JoSlot* slots, int64_t count, int access) {
  static char nothing;  // An empty array may have no address, but a memoryview needs one.
  nb::list described;
  for (const JoSlot* slot = slots; slot < slots + count; ++slot) {
    nb::list arrays;
    for (const JoArray* array = slot->arrays; array < slot->arrays + slot->count; ++array) {
      nb::list shape;
      int64_t bytes = size_of(array->dtype);
      for (int axis = 0; axis < array->rank; ++axis) {
        shape.append(array->shape[axis]);
        bytes *= array->shape[axis];
      }
      char* data = bytes ? static_cast<char*>(array->data) : &nothing;
      nb::object memory = nb::steal(PyMemoryView_FromMemory(data, bytes, access));
      if (!memory.is_valid()) nb::raise_python_error();
      arrays.append(nb::make_tuple(memory, array->dtype, shape));
    }
    described.append(arrays);
  }
  return described;
}

// None, or a list even for a scalar.
nb::object describe(const JoValue& value) {
  if (value.kind == JO_VALUE_NONE) return nb::none();
  nb::list items;
  for (int64_t k = 0; k < value.count; ++k) {
    if (value.kind == JO_VALUE_TEXT) {
      const JoText& text = static_cast<const JoText*>(value.data)[k];
      items.append(nb::str(text.data, text.size));
    } else if (value.kind == JO_VALUE_FLOAT) {
      items.append(static_cast<const double*>(value.data)[k]);
    } else {
      items.append(static_cast<const int64_t*>(value.data)[k]);
    }
  }
  return items;
}

void call_python(nb::handle function, const JoCall* call) {
  nb::list attrs;
  for (int64_t k = 0; k < call->num_attrs; ++k) attrs.append(describe(call->attrs[k]));
  nb::object problem = function(describe(call->args, call->num_args, PyBUF_READ),
                                describe(call->results, call->num_results, PyBUF_WRITE), attrs);
  if (!problem.is_none()) call->host->fail(call, nb::borrow<nb::bytes>(problem).c_str());
}

int run(const void* function, const JoCall* call) {
  const Gate::Pass pass(gate);
  if (!pass.is_valid()) throw std::runtime_error("Python is exiting");
  const DefaultFloats floats;
  try {
    call_python(static_cast<PyObject*>(const_cast<void*>(function)), call);
  } catch (const nb::python_error& error) {
    // XLA can only carry text, so Ctrl-C is sent again for the caller to get.
    const bool interrupted = error.matches(PyExc_KeyboardInterrupt);
    call->host->fail(call, interrupted ? "interrupted" : error.what());
    if (interrupted) PyErr_SetInterrupt();
  }
  return 0;
}

nb::handle resolver;

KernelName resolve(const KernelName& wanted, int32_t platform) {
  const Gate::Pass pass(gate);
  if (!pass.is_valid()) throw std::runtime_error("Python is exiting");
  try {
    auto [library, hash] = nb::cast<std::pair<std::string, std::string>>(
        resolver(wanted.library, wanted.schema, wanted.variant, wanted.hash, platform));
    return {library, wanted.schema, wanted.variant, hash};
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    const bool is_refusal = error.type().is(nb::handle(PyExc_LookupError));
    throw std::runtime_error(is_refusal ? nb::str(error.value()).c_str() : error.what());
  }
}

const Extension extension([](nb::module_& m) {
  m.def("set_resolver", [](nb::callable function) {
    resolver = function.release();
    set_resolver(resolve);
  });
  // `function(args, results, attrs)` returns None, or its error as bytes. It is kept for good,
  // since compiled programs may outlive their op.
  m.def("python_kernel", [](nb::callable function) {
    return Kernel{JO_PLATFORM_CPU,         JO_FORM_WHOLE, JO_PURPOSE_VALUE, 1, {}, {}, run,
                  function.release().ptr()};
  });
  m.def("close_python_kernels", [] { gate.close(); });
});

}  // namespace
}  // namespace jo::bridge
