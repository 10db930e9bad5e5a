// A program that answers requests on its standard input, so that it runs under qemu as well.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// On the wire: these fields up to `a`, and then the arrays a and b. The answer is `out`.
struct Request {
  char name[32], dtype[16];
  int32_t lanes, flush, count, in_bytes, out_bytes, unused;
  void *a, *b, *out;

  bool is(const char* type) const { return !strcmp(dtype, type); }
  bool asks(const char* operation) const { return !strcmp(name, operation); }
};

// False if the request is unknown.
bool serve(const Request& request);

// Sets FTZ and DAZ, as XLA does around a kernel.
static void flush_subnormals(bool on) {
#if defined(__aarch64__)
  __asm__ volatile("msr fpcr, %0" : : "r"(uint64_t(on) << 24) : "memory");
#else
  uint32_t state = on ? 0x9fc0 : 0x1f80;
  __asm__ volatile("ldmxcsr %0" : : "m"(state) : "memory");
#endif
}

int main() {
  Request r;
  while (fread(&r, (char*)&r.a - (char*)&r, 1, stdin)) {
    r.a = malloc(r.in_bytes), r.b = malloc(r.in_bytes), r.out = calloc(r.out_bytes, 1);
    if (!fread(r.a, r.in_bytes, 1, stdin) || !fread(r.b, r.in_bytes, 1, stdin)) return 1;
    flush_subnormals(r.flush);
    if (!serve(r)) return 2;
    fwrite(r.out, r.out_bytes, 1, stdout), fflush(stdout);
    free(r.a), free(r.b), free(r.out);
  }
}
