// The two functions of glibc 2.38 that bochscpu's wheel calls, for a system with an older one.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

extern "C" unsigned long long __isoc23_strtoull(const char* text, char** end, int base) {
  return strtoull(text, end, base);
}

extern "C" int __isoc23_sscanf(const char* text, const char* format, ...) {
  va_list targets;
  va_start(targets, format);
  const int count = vsscanf(text, format, targets);
  va_end(targets);
  return count;
}
