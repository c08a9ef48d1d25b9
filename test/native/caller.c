/* Uses two exported libraries as an application would, and misuses them. See test_export.py. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net.h"
#include "tally.h"

#define CHECK(condition) \
  do { if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1); } while (0)

#ifndef ROUNDS
#define ROUNDS 150
#endif

enum { WIDTH = 128, ROWS = 200 };
static float x[ROWS * WIDTH], expected[ROWS * WIDTH];

static tw_tensor matrix(float *data, int rows) {
  tw_tensor tensor = {NULL, TW_F32, 2, {0, WIDTH}};
  tensor.data = data, tensor.shape[0] = rows;
  return tensor;
}

static void compare(const tw_tensor *y, int rows) {
  CHECK(y->dtype == TW_F32 && y->rank == 2 && y->shape[0] == rows && y->shape[1] == WIDTH);
  for (int at = 0; at < rows * WIDTH; at++) CHECK(fabsf(((float *)y->data)[at] - expected[at]) < 1e-4f);
}

/* Both buffers have exactly their size, and the input is not aligned. */
static void *call_often(void *program) {
  for (int round = 0; round < ROUNDS; round++) {
    int rows = 1 + round * 37 % ROWS;
    size_t size = rows * WIDTH * sizeof(float);
    float *own = (float *)malloc(size + sizeof(float));
    tw_tensor in = matrix((float *)memcpy(own + 1, x, size), rows), out = matrix((float *)malloc(size), rows);
    CHECK(net_main((net_program *)program, &in, &out) == TW_OK);
    compare(&out, rows);
    free(own), free(out.data);
  }
  return NULL;
}

static void refused(net_program *program, tw_tensor in, tw_tensor out, const char *words) {
  CHECK(net_main(program, &in, &out) == TW_BAD_ARGUMENT);
  if (!strstr(net_last_error(program), words)) puts(net_last_error(program)), exit(1);
}

static void wrong_arguments(net_program *program) {
  tw_tensor good = matrix(x, 3), none = matrix(NULL, 0), bad;
  bad = good, bad.dtype = TW_F16, refused(program, bad, none, "wrong dtype: expected f32[rows,128]");
  bad = good, bad.rank = 99, refused(program, bad, none, "has rank 99");
  bad = good, bad.shape[1] = 5, refused(program, bad, none, "dimension 1 of argument 0");
  bad = good, bad.shape[0] = -1, refused(program, bad, none, "is -1");
  bad = good, bad.shape[0] = INT64_MAX, refused(program, bad, none, "the limit is");
  bad = good, bad.data = NULL, refused(program, bad, none, "has no data");
  refused(program, good, matrix(x, 4), "dimension 0 is 4, and the result's is 3");
  CHECK(net_main(program, NULL, &none) == TW_BAD_ARGUMENT && net_main(program, &good, NULL));
  CHECK(net_main(NULL, &good, &none) && net_reset(NULL) && strstr(net_last_error(NULL), "null"));
  CHECK(net_create(NULL, 0) == TW_BAD_ARGUMENT);
  net_destroy(NULL);
}

static void results_in_the_programs_memory(net_program *program) {
  tw_tensor in, out = matrix(NULL, 0), again = matrix(NULL, 0);
  for (int rows = 0; rows <= ROWS; rows += 50) {
    in = matrix(x, rows);
    CHECK(net_main(program, &in, &out) == TW_OK);
    compare(&out, rows);
  }
  static float copy[ROWS * WIDTH], twice[ROWS * WIDTH];
  memcpy(copy, out.data, sizeof copy);
  CHECK(net_main(program, &out, &again) == TW_OK);
  memcpy(twice, again.data, sizeof twice);
  in = matrix(copy, ROWS);
  CHECK(net_main(program, &in, &again) == TW_OK && !memcmp(twice, again.data, sizeof twice));
}

static void state_and_failures(void) {
  tally_program *program;
  int64_t index = 1;
  float amount = 2;
  tw_tensor in[2] = {{NULL, TW_I64, 1, {1}}, {NULL, TW_F32, 1, {1}}}, out = matrix(NULL, 0);
  in[0].data = &index, in[1].data = &amount;
  CHECK(tally_create(&program, 1) == TW_OK);
  CHECK(!tally_main(program, in, &out) && ((float *)out.data)[1] == 12 && amount == 4);
  index = 3;
  CHECK(tally_main(program, in, &out) == TW_FAILED && strstr(tally_last_error(program), "out of range"));
  index = 1;
  CHECK(!tally_main(program, in, &out) && ((float *)out.data)[1] == 16 && amount == 8);
  CHECK(!tally_reset(program) && !tally_main(program, in, &out) && ((float *)out.data)[1] == 18);
  tally_destroy(program);
}

int main(void) {
  FILE *file = fopen("values", "rb");
  CHECK(fread(x, sizeof x, 1, file) && fread(expected, sizeof expected, 1, file) && !fclose(file));
  net_program *programs[2];
  CHECK(net_create(&programs[0], 0) == TW_OK && net_create(&programs[1], 13) == TW_OK);
  wrong_arguments(programs[0]);
  results_in_the_programs_memory(programs[0]);
  state_and_failures();

  pthread_t threads[4];
  for (int at = 0; at < 4; at++) CHECK(!pthread_create(&threads[at], NULL, call_often, programs[at % 2]));
  for (int at = 0; at < 4; at++) pthread_join(threads[at], NULL);
  for (int round = 0, status; round < 2; round++) {
    if (!fork()) call_often(programs[1]), _exit(0);
    call_often(programs[1]);
    CHECK(wait(&status) > 0 && status == 0);
  }
  net_destroy(programs[0]), net_destroy(programs[1]);
  puts("done");
  return 0;
}
