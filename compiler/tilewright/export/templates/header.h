/* {{ model | comment }}, compiled by Tilewright for {{ cpus | join(", ") | comment }}.
 *
 * Keep lib{{ name }}.so and {{ name }}.weights in one folder. A function that returns an int gives
 * TW_OK, which is 0, or a tw_status, for which {{ name }}_last_error has a message.
 */
#ifndef TILEWRIGHT_{{ name }}_H
#define TILEWRIGHT_{{ name }}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TW_MAX_RANK /* These are the same for every exported library. */
#define TW_MAX_RANK {{ max_rank }}

typedef enum tw_status {
{% for status in statuses %}
  TW_{{ status.name }} = {{ status.value }}{{ "" if loop.last else "," }}
{% endfor %}
} tw_status;

/* TW_I1 is a boolean, in one byte that is 0 or 1. */
typedef enum tw_dtype {
{% for dtype, code in dtypes %}
  TW_{{ dtype.name | upper }} = {{ code }}{{ "" if loop.last else "," }}
{% endfor %}
} tw_dtype;

/* A dense tensor in row-major order. */
typedef struct tw_tensor {
  void *data;
  int32_t dtype; /* a tw_dtype */
  int32_t rank;
  int64_t shape[TW_MAX_RANK];
} tw_tensor;
#endif

typedef struct {{ name }}_program {{ name }}_program;

/* Maps and checks the weights, and chooses the code for this CPU. The threads include the caller,
 * and 0 takes as many as the process may use. On failure, *program is null. */
int {{ name }}_create({{ name }}_program **program, int threads);

/* The next {{ "function calls" if entries | length == 1 else "functions call" }} the model. Both arguments are arrays.
 *
 * An output whose data is null is filled in, and lies in the program's memory until its next call.
 * Such an output can be an input of that call, and an output of any later call as it is. Any other
 * is a buffer of yours, whose dtype and shape must be the result's.
 *
 * If a call fails after it has written to the model's state, all calls fail until {{ name }}_reset.
 *
 * Calls of one program take turns. Threads that share one must pass buffers of their own. */
{% for entry in entries %}

/*
{% for spec in entry.signature.inputs %}
 *   inputs[{{ loop.index0 }}]   {{ spec.name | comment }}: {{ spec | comment }}{{ ", which the call changes" if loop.index0 in entry.signature.updates else "" }}{{ ", copied unless it is aligned to %d bytes" % entry.alignments[loop.index0] if entry.alignments[loop.index0] > spec.dtype.numpy.itemsize else "" }}
{% endfor %}
{% for output, spec in entry.outputs %}
 *   outputs[{{ loop.index0 }}]  {{ output | comment }}: {{ spec | comment }}
{% endfor %}
 */
int {{ name }}_{{ entry.name }}({{ name }}_program *program, const tw_tensor *inputs, tw_tensor *outputs);
{% endfor %}

/* Gives the model's state the values that it had at compile time, and frees the working memory.
 * The last call's outputs stay valid. */
int {{ name }}_reset({{ name }}_program *program);

/* Starts the model's random numbers anew. A reset goes back to this seed. Until it is given, the
 * program draws one from the system when it is created, when it is reset, and after a fork. */
int {{ name }}_seed({{ name }}_program *program, uint64_t seed);

/* A null program is ignored. */
void {{ name }}_destroy({{ name }}_program *program);

/* The message of the program's last failure. With a null program, that of this thread's last
 * failure without one, as in {{ name }}_create. */
const char *{{ name }}_last_error(const {{ name }}_program *program);

/* The CPU whose code the program runs. */
const char *{{ name }}_target(const {{ name }}_program *program);

#ifdef __cplusplus
}
#endif
#endif
