#pragma once

struct Dimensions {
  unsigned x, y;
};

struct Kernel {
  const char* name;
  unsigned parameters, parameter_bytes;
  void (*run)(const unsigned long long* arguments);
};

const Kernel* find_kernel(const char* name);
void run_block(const Kernel& kernel, const char* arguments, unsigned number, unsigned blocks,
               Dimensions size);
