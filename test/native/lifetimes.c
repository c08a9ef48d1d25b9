/* Checks how long the results, the state and the seed of a library last. See test_export.py. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kit.h"

#define CHECK(condition) \
  do { if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1); } while (0)

enum { LARGE = 1 << 19 };
static float ones[LARGE];

static tw_tensor vector(void *data, int dtype, int64_t length) {
  tw_tensor tensor = {NULL, 0, 1, {0}};
  tensor.data = data, tensor.dtype = dtype, tensor.shape[0] = length;
  return tensor;
}

static int holds(const tw_tensor *tensor, int64_t length, float value) {
  const float *data = (const float *)tensor->data;
  return tensor->shape[0] == length && data[0] == value && data[length - 1] == value;
}

static int twice(kit_program *program, int64_t length, tw_tensor *out) {
  tw_tensor in = vector(ones, TW_F32, length);
  return kit_twice(program, &in, out) == TW_OK && holds(out, length, 2);
}

static int pick(kit_program *program, int64_t length, int64_t index, tw_tensor *out) {
  tw_tensor in[2];
  in[0] = vector(ones, TW_F32, length), in[1] = vector(&index, TW_I64, 1);
  return kit_pick(program, in, out);
}

static int is_resident(const tw_tensor *tensor) {
  unsigned char flag;
  uintptr_t middle = (uintptr_t)((float *)tensor->data + tensor->shape[0] / 2);
  CHECK(!mincore((void *)(middle & -(uintptr_t)getpagesize()), 1, &flag));
  return flag & 1;
}

static void an_output_may_come_back_after_any_other_calls(kit_program *program) {
  tw_tensor first = vector(NULL, 0, 0), second = first, third = first;
  CHECK(twice(program, 100, &first));
  CHECK(pick(program, 5000, 0, &second) == TW_OK && holds(&second, 5000, 2));
  CHECK(twice(program, 100, &first));
  CHECK(pick(program, LARGE, 1 << 30, &third) == TW_FAILED);
  CHECK(twice(program, 300, &first) && twice(program, 7, &second));

  CHECK(twice(program, LARGE, &third) && is_resident(&third));
  for (int round = 0; round < 32; round++) CHECK(twice(program, 1, &first));
  CHECK(!is_resident(&third) && twice(program, LARGE - 1, &third));

  /* A reset spares the last call's result, and no earlier one. */
  CHECK(!kit_reset(program) && holds(&third, LARGE - 1, 2) && is_resident(&third));
  CHECK(twice(program, 1, &first) && !kit_reset(program) && !is_resident(&third));
}

static void a_growing_result_takes_few_blocks(kit_program *program) {
  tw_tensor out = vector(NULL, 0, 0);
  int moves = 0;
  for (int length = 8000; length < 16000; length += 100) {
    void *before = out.data;
    CHECK(twice(program, length, &out));
    moves += out.data != before;
  }
  CHECK(moves <= 3);
}

/* The entry writes to the state in place, and only then learns the size of its result. */
static void a_failure_after_a_write_is_followed_by_refusals(kit_program *program) {
  int64_t index = 9, found[2];
  tw_tensor in = vector(&index, TW_I64, 1), out = vector(found, TW_I64, 2);
  tw_tensor other = vector(NULL, 0, 0);
  CHECK(kit_mark(program, &in, &out) == TW_FAILED && twice(program, 1, &other));
  index = 3;
  CHECK(kit_mark(program, &in, &out) == TW_BAD_ARGUMENT);
  CHECK(strstr(kit_last_error(program), "dimension 0 is 2, and the result's is 1"));
  out.shape[0] = 1;
  CHECK(kit_mark(program, &in, &out) == TW_FAILED && strstr(kit_last_error(program), "reset()"));
  CHECK(!twice(program, 1, &other) && strstr(kit_last_error(program), "reset()"));
  index = 5;
  CHECK(!kit_reset(program) && !kit_mark(program, &in, &out) && found[0] == 5);
}

static int64_t draw(kit_program *program) {
  int64_t zero = 0;
  tw_tensor in = vector(&zero, TW_I64, 1), out = vector(NULL, 0, 0);
  CHECK(kit_draw(program, &in, &out) == TW_OK);
  return *(int64_t *)out.data;
}

static int64_t draw_in_a_child(kit_program *program) {
  int64_t number;
  int ends[2];
  CHECK(!pipe(ends));
  if (!fork()) number = draw(program), _exit(write(ends[1], &number, sizeof number) < 0);
  CHECK(!close(ends[1]) && read(ends[0], &number, sizeof number) > 0 && !close(ends[0]));
  CHECK(wait(NULL) > 0);
  return number;
}

static void each_program_has_a_seed_of_its_own(kit_program *program) {
  kit_program *other;
  CHECK(kit_create(&other, 1) == TW_OK && !kit_seed(program, 0));
  int64_t first = draw(other);
  CHECK(first != draw(program) && !kit_reset(other) && draw(other) != first);
  first = draw_in_a_child(other);
  CHECK(first != draw_in_a_child(other) && first != draw(other));

  CHECK(!kit_seed(program, 7) && !kit_seed(other, 7) && (first = draw(program)) == draw(other));
  CHECK(draw_in_a_child(other) == draw(program));
  CHECK(!kit_reset(program) && draw(program) == first);
  kit_destroy(other);
}

static void a_lack_of_descriptors_is_no_damage(void) {
  kit_program *program;
  struct rlimit limit, none;
  CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
  none = limit, none.rlim_cur = 3;
  CHECK(!setrlimit(RLIMIT_NOFILE, &none) && kit_create(&program, 1) == TW_OUT_OF_MEMORY);
  CHECK(!setrlimit(RLIMIT_NOFILE, &limit) && strstr(kit_last_error(NULL), "Too many open files"));
}

int main(void) {
  kit_program *program;
  for (int at = 0; at < LARGE; at++) ones[at] = 1;
  /* The loader has found the library by a relative path. */
  CHECK(!chdir("/") && kit_create(&program, 2) == TW_OK);
  an_output_may_come_back_after_any_other_calls(program);
  a_growing_result_takes_few_blocks(program);
  a_failure_after_a_write_is_followed_by_refusals(program);
  each_program_has_a_seed_of_its_own(program);
  a_lack_of_descriptors_is_no_damage();
  kit_destroy(program);
  puts("done");
  return 0;
}
