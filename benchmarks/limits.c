// What the machine can do: multiply-adds on registers alone, and a read-only stream.
#include <stddef.h>

#if defined(__AVX512F__)
enum { BYTES = 64, SUMS = 24 };
#elif defined(__AVX2__)
enum { BYTES = 32, SUMS = 12 };
#else
enum { BYTES = 16, SUMS = 24 };
#endif
enum { LANES = BYTES / sizeof(float), STREAMS = 8 };

typedef float Vector __attribute__((vector_size(BYTES)));

static float total(const Vector *vectors, int count) {
  float sum = 0;
  for (int i = 0; i < count; i++)
    for (int lane = 0; lane < LANES; lane++) sum += vectors[i][lane];
  return sum;
}

long flops_per_round(void) { return 2L * SUMS * LANES; }

// `seed` points to SUMS + 2 vectors, whose values the compiler cannot know.
float multiply_add(const Vector *seed, long rounds) {
  Vector sums[SUMS], a = seed[SUMS], b = seed[SUMS + 1];
  for (int i = 0; i < SUMS; i++) sums[i] = seed[i];
  for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * a + b;
  }
  return total(sums, SUMS);
}

// Several streams at once reach more of the bandwidth than one does.
float stream(const Vector *data, size_t bytes) {
  size_t length = bytes / BYTES / STREAMS;
  Vector sums[STREAMS] = {0};
  for (size_t i = 0; i < length; i++) {
#pragma GCC unroll 8
    for (int s = 0; s < STREAMS; s++) sums[s] += data[s * length + i];
  }
  return total(sums, STREAMS);
}
