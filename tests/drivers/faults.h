// Failures that the test drivers inject, and their count of what has not been given back.
#pragma once
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// TEST_DRIVER_FAULT is `KIND FIRST COUNT`: so many calls of that kind fail, counted from 0.
inline bool fails(const char* kind) {
  static std::atomic<long> calls;
  static const char* fault = getenv("TEST_DRIVER_FAULT");
  char chosen[32];
  long first, count;
  if (!fault || sscanf(fault, "%31s %ld %ld", chosen, &first, &count) != 3 ||
      strcmp(chosen, kind) != 0) {
    return false;
  }
  long number = calls++;
  return number >= first && number - first < count;
}

inline struct Ledger {
  std::atomic<long> live;
  ~Ledger() {
    if (live != 0) {
      fprintf(stderr, "test driver: LEAK = %ld\n", live.load());
    }
  }
} ledger;
