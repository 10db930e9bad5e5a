/* The C ABI between an op library and the bridge that runs it under XLA.
 *
 * It only grows. A struct that starts with `size` may gain fields at its end, an enum may gain
 * values, and all else is frozen. Each addition raises JO_ABI_VERSION; a bridge opens libraries of
 * its own version and older. No C++ exception or standard-library type crosses it.
 * A function that returns int gives 0 for success.
 */
#ifndef JAX_OPS_ABI_H_
#define JAX_OPS_ABI_H_

#if !defined(__CUDACC_RTC__)
#include <stdint.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define JO_ABI_VERSION 3

/* The most leading dimensions of a call, and the most core dimensions of an array. */
#define JO_MAX_RANK 12

typedef enum JoDType {
  JO_BOOL = 1,
  JO_INT8 = 2,
  JO_INT16 = 3,
  JO_INT32 = 4,
  JO_INT64 = 5,
  JO_UINT8 = 6,
  JO_UINT16 = 7,
  JO_UINT32 = 8,
  JO_UINT64 = 9,
  JO_FLOAT16 = 10,
  JO_BFLOAT16 = 11,
  JO_FLOAT32 = 12,
  JO_FLOAT64 = 13,
  JO_COMPLEX64 = 14,
  JO_COMPLEX128 = 15
} JoDType;

/* ---- A call. The bridge owns all of it, and it lives until the kernel returns. ---- */

typedef struct JoArray {
  void* data;                   /* The first item. Each item is contiguous and row-major. */
  int32_t dtype;                /* JoDType */
  int32_t rank;                 /* Core dimensions. */
  int64_t shape[JO_MAX_RANK];   /* Of one item. */
  int64_t strides[JO_MAX_RANK]; /* Bytes per step along each batch axis; 0 where broadcast. */
} JoArray;

/* One argument or result of the schema: no array if absent, several for a list. */
typedef struct JoSlot {
  int64_t count;
  const JoArray* arrays;
} JoSlot;

typedef struct JoText {
  const char* data; /* UTF-8, with a NUL after `size` bytes. */
  int64_t size;
} JoText;

typedef enum JoValueKind {
  JO_VALUE_NONE = 0,
  JO_VALUE_INT = 1,   /* int64_t; also a bool or a JoDType. */
  JO_VALUE_FLOAT = 2, /* double */
  JO_VALUE_TEXT = 3,  /* JoText */
  JO_VALUE_FUNCTION =
      4 /* void (*)(void), of the type that its name implies. From `lookup` alone. */
} JoValueKind;

/* An attribute. A scalar has count 1. */
typedef struct JoValue {
  int32_t kind; /* JoValueKind */
  int64_t count;
  const void* data;
} JoValue;

typedef struct JoHost JoHost;

typedef struct JoCall {
  int64_t size;
  const JoHost* host;
  void* context; /* The bridge's own. */
  void* stream;  /* cudaStream_t, or null on a CPU. */
  int32_t device;
  int32_t batch_rank; /* Axes of size 1 are dropped, and axes that step together are merged. */
  int64_t batch_shape[JO_MAX_RANK];
  /* An item's place in the random stream is `index` plus its coordinates times these strides. */
  int64_t index;
  int64_t index_strides[JO_MAX_RANK];
  int64_t num_args;
  const JoSlot* args;
  int64_t num_results; /* The new values of `mut` arguments come first. */
  const JoSlot* results;
  int64_t num_attrs; /* The schema's, then one size for each JO_ROLE_SCRATCH. */
  const JoValue* attrs;
} JoCall;

/* What the body of an `.autodiff()` kernel writes down. For reverse mode, each number is its value
 * and then a uint32_t id, where 0 marks a constant. Node number `id` is that number's slopes by
 * two earlier ones, each of the value's type, and then their ids. A comparison may be a node too:
 * it has the two values in place of slopes, and JO_ARGUMENT_BIT in both ids. */
typedef struct JoTape {
  void* nodes;
  int64_t next;
  int64_t
      mask; /* Node `id` is at `id & mask`. If they wrap around, the bridge runs the item again. */
  /* From a library that asks for no JoBranches: whether a comparison may have hidden a dependence,
   * and the `tolerance` of all the items. */
  int32_t is_doubtful;
  float tolerance;
} JoTape;

/* What the comparisons of one item of such a body did. `lookup` has "function branches", of the
 * type JoBranches* (const JoCall*), which gives one for each item of the call. */
typedef struct JoBranches {
  uint64_t most;       /* From the bridge: the body fails at this many comparisons, unless 0. */
  uint32_t first_node; /* From the bridge: on a tape, lower ids are those of arguments. */
  uint32_t compared;   /* The union of the compared numbers' last words, less JO_ARGUMENT_BIT. */
  uint64_t count;
  uint64_t digest;     /* Of their outcomes. */
  int32_t is_doubtful; /* One of them looked like a solver's. */
  uint32_t passes;     /* How many found a number within a constant tolerance. */
  float tolerance;     /* The largest of any kind, or 0. */
} JoBranches;

/* Since version 2. In the last word of a number, this marks an element of an argument. Alone, it
 * marks one that is constant. An argument that has an id is known by that. In forward mode, bit 0
 * marks a number that varies. The bits between are labels, which pass from an argument to whatever
 * is computed from it. */
#define JO_ARGUMENT_BIT 0x80000000u

/* Since version 3. An op that a generated kernel calls. It lives as long as the process. */
typedef struct JoCallee {
  /* The attributes of a custom call of that op, which has no key and no aliased result. */
  const char *op, *library, *schema, *variant, *hash, *layout, *attrs;
  /* For each array of that call, the arguments first: its JoDType, its rank, and its shape. */
  const int64_t* types;
} JoCallee;

/* What the bridge does for a kernel. Any thread of the call may use it. */
struct JoHost {
  int64_t size;
  /* Makes the call fail. The first message is the one reported. */
  void (*fail)(const JoCall* call, const char* message);
  int64_t (*num_threads)(const JoCall* call);
  /* Covers [0, n) with ranges of at least `grain`, and returns when all have run or one failed. */
  int (*parallel_for)(const JoCall* call, int64_t n, int64_t grain,
                      int (*body)(void* arg, int64_t begin, int64_t end), void* arg);
  /* 64-byte aligned and uninitialised; null after failing the call. Host memory lives until the
   * kernel or range that asked for it returns, device memory until the call's work is done. */
  void* (*allocate)(const JoCall* call, int64_t bytes, int on_device);
  /* Frees the host memory that this thread has allocated since it took the mark. */
  int64_t (*mark)(const JoCall* call);
  void (*release)(const JoCall* call, int64_t mark);
  /* The call site's object for `tag`, made on first use. Null if `make` returned null. */
  void* (*state)(const JoCall* call, const void* tag, void* (*make)(void* arg), void* arg,
                 void (*destroy)(void* state));
  /* Reads a named value (null if there is none), and at trace time hands one back (copied). */
  const JoValue* (*lookup)(const JoCall* call, const char* name);
  void (*emit)(const JoCall* call, const char* name, const JoValue* value);
  /* Since version 2. Null unless the kernel differentiates, in one precision. */
  JoTape* (*tape)(const JoCall* call);
  /* Since version 3. Makes that call on a CPU, with one more leading axis. Array k lies at data[k],
   * and has counts[k] elements along that axis, where 1 is broadcast. */
  int (*call_op)(const JoCall* call, const JoCallee* callee, void* const* data,
                 const int64_t* counts);
};

/* ---- What a library declares. The bridge copies all of it but `run` and `functor`. ---- */

typedef enum JoRole {
  JO_ROLE_IN = 1,
  JO_ROLE_OUT = 2,
  JO_ROLE_ACC = 3,
  JO_ROLE_MUT = 4,
  JO_ROLE_KEY = 5,
  JO_ROLE_SCRATCH = 6,
  JO_ROLE_CONTEXT = 7,
  JO_ROLE_NUMBER = 8, /* An attribute: bool, integer or float, as `dtype` says. */
  JO_ROLE_TEXT = 9,
  JO_ROLE_DTYPE = 10,
  /* A sparse matrix takes four slots: its data, its indices, its indptr or count, and an empty
   * array of core shape [0, rows, columns]. */
  JO_ROLE_CSR_IN = 11,
  JO_ROLE_CSR_OUT = 12,
  JO_ROLE_ROWS_IN = 13,
  JO_ROLE_ROWS_OUT = 14
} JoRole;

/* Since version 2. Flags for an array of JO_FORM_EACH or JO_FORM_WHOLE. */
typedef enum JoHandling {
  JO_HANDLING_COLUMN_MAJOR = 1, /* The kernel is given the transpose of each matrix. */
  JO_HANDLING_CONSUMED = 2      /* A JO_ROLE_MUT whose new value is thrown away. */
} JoHandling;

/* One parameter of a kernel, as its C++ type describes it. */
typedef struct JoParam {
  int32_t role;  /* JoRole */
  int32_t dtype; /* JoDType, or 0. */
  int32_t rank;  /* -1 for any. For a sparse matrix it is the JoDType of the indices. */
  uint8_t is_optional;
  uint8_t is_list;
  uint8_t is_differentiated; /* Its elements carry derivatives, as JoPurpose describes. */
  uint8_t handling;          /* JoHandling */
} JoParam;

typedef enum JoPlatform { JO_PLATFORM_CPU = 1, JO_PLATFORM_CUDA = 2 } JoPlatform;

/* How the bridge calls a CPU kernel. A CUDA kernel always gets the whole call. */
typedef enum JoForm {
  JO_FORM_ELEMENTWISE = 1, /* Contiguous runs. All arrays but keys are padded to `lanes`. */
  JO_FORM_EACH = 2,        /* Runs of items along one batch axis. */
  JO_FORM_WHOLE = 3
} JoForm;

typedef enum JoPurpose {
  JO_PURPOSE_VALUE = 1,
  /* Elementwise: the arguments, then their tangents or the results' cotangents, any of which may
   * be absent; a last attribute is 1 for cotangents.
   * Each: arrays of the kernel's float type arrive as integers with a last axis of 3, which holds
   * the bits of the value, the bits of the tangent, and 1 where there is a tangent, with
   * JO_ARGUMENT_BIT. */
  JO_PURPOSE_DERIVATIVE = 2,
  JO_PURPOSE_EXPRESSION = 3, /* Emits an elementwise body as text, named "expression". */
  JO_PURPOSE_SHAPE = 4,
  /* Each: the kernel gets one item, whose floats are the numbers that JoTape describes. A program
   * gives the bridge the op's arguments and then, for each output, its cotangent, or its first
   * value if it has none. The results are the arguments' cotangents, which are absent where not
   * wanted. */
  JO_PURPOSE_GRADIENT = 5,
  /* The same, where a value is a dual number as for JO_PURPOSE_DERIVATIVE. The arguments' tangents
   * follow the cotangents, and may be absent. The results are the tangents of the gradient. */
  JO_PURPOSE_HESSIAN = 6
} JoPurpose;

/* What a CUDA kernel can do, as bits. */
typedef enum JoTrait {
  /* Elementwise, of a half type: any result may be float32, so that XLA sums it unrounded. */
  JO_TRAIT_WIDE_RESULTS = 1,
  /* It neither waits for its stream nor allocates, so a CUDA graph may record it. */
  JO_TRAIT_ONLY_LAUNCHES = 2
} JoTrait;

typedef struct JoKernel {
  int64_t size;
  int32_t platform; /* JoPlatform */
  int32_t form;     /* JoForm */
  int32_t purpose;  /* JoPurpose */
  int32_t lanes;
  /* The JoDType served for each dtype variable of the schema; none if `params` alone say. */
  int64_t num_dtypes;
  const int32_t* dtypes;
  int64_t num_params;
  const JoParam* params;
  int (*run)(const void* functor, const JoCall* call);
  const void* functor; /* Lives as long as the process. */
  uint64_t traits;     /* JoTrait. Since version 2. */
  /* Since version 3; may be null. Loads a CUDA kernel's code into the thread's current context.
   * `load_module_of` takes a CUfunction, and loads the others of its module. The result is null,
   * or else says why the code cannot load, and lives until the thread's next call. */
  const char* (*load)(const void* functor, void (*load_module_of)(void* function));
} JoKernel;

typedef struct JoRegistry JoRegistry;
struct JoRegistry {
  int64_t size;
  void* context;
  /* Returns the op's number. `schema` may be the bare name of an op declared elsewhere. */
  int64_t (*add_op)(const JoRegistry* registry, const char* schema);
  void (*add_kernel)(const JoRegistry* registry, int64_t op, const JoKernel* kernel);
  void (*add_property)(const JoRegistry* registry, int64_t op, const char* key, const char* value);
  void (*fail)(const JoRegistry* registry, const char* message);
};

#define JO_MAGIC "\x89jax_ops library"

/* A library exports one of these as `jo_manifest`. The loader finds `magic` in the file and reads
 * the two fields after it, so that it never runs code that is foreign, too new or for another CPU.
 */
typedef struct JoManifest {
  char magic[20];
  uint32_t abi_version;
  char cpu_features[232]; /* What the code needs, as in /proc/cpuinfo. */
  void (*declare)(const JoRegistry* registry);
} JoManifest;

#ifdef __cplusplus
}
#endif

#endif /* JAX_OPS_ABI_H_ */
