/* A library in plain C, on the first ABI. Neither this file nor abi1/ may ever change. */
#include "abi1/abi.h"

static int run(const void* functor, const JoCall* call) {
  const JoArray *x = call->args[0].arrays, *y = call->results[0].arrays;
  const double scale = *(const double*)call->attrs[0].data;
  for (int64_t i = 0; i < call->batch_shape[0]; ++i) {
    const float value = *(const float*)((const char*)x->data + i * x->strides[0]);
    if (value != value) {
      call->host->fail(call, "x is NaN");
      return 1;
    }
    *(float*)((char*)y->data + i * y->strides[0]) = scale * value * value;
  }
  return 0;
}

static void declare(const JoRegistry* registry) {
  static const JoParam params[] = {
      {JO_ROLE_IN, JO_FLOAT32}, {JO_ROLE_NUMBER, JO_FLOAT64}, {JO_ROLE_OUT, JO_FLOAT32}};
  const JoKernel kernel = {sizeof(JoKernel), JO_PLATFORM_CPU, JO_FORM_EACH, JO_PURPOSE_VALUE, 1, 0, 0, 3, params, run, 0};
  const int64_t op = registry->add_op(registry, "square(x: T, *, scale: float = 1) -> T");
  registry->add_kernel(registry, op, &kernel);
}

__attribute__((visibility("default"))) const JoManifest jo_manifest = {JO_MAGIC, JO_ABI_VERSION, "", declare};
