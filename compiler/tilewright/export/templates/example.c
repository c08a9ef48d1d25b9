/* Calls the model once, on zeros, and prints the shapes of its results.
 *
 *   cc {{ name }}_example.c -L. -l{{ name }} -Wl,-rpath,'$ORIGIN' -o example && ./example
 */
#include <stdio.h>
#include <stdlib.h>

#include "{{ name }}.h"

enum { INPUTS = {{ signature.inputs | length }}, OUTPUTS = {{ outputs | length }} };

int main(void) {
  {{ name }}_program *program;
  if ({{ name }}_create(&program, 0)) {
    fprintf(stderr, "%s\n", {{ name }}_last_error(NULL));
    return 1;
  }

  /* C has no empty arrays, so each has one element to spare. */
  static tw_tensor inputs[INPUTS + 1], outputs[OUTPUTS + 1];
{% for spec in signature.inputs %}
{% set shape = shapes[loop.index0] %}
  /* {{ spec.name | comment }}: {{ spec | comment }} */
  inputs[{{ loop.index0 }}] = (tw_tensor){calloc((size_t){{ (shape or [1]) | join(" * ") }}, {{ spec.dtype.numpy.itemsize }}), TW_{{ spec.dtype.name | upper }}, {{ shape | length }}, {{ "{" }}{{ (shape or [0]) | join(", ") }}{{ "}}" }};
{% endfor %}

  int status = {{ name }}_main(program, inputs, outputs);
  if (status) fprintf(stderr, "%s\n", {{ name }}_last_error(program));
  for (int at = 0; at < OUTPUTS && !status; at++) {
    printf("output %d: [", at);
    for (int axis = 0; axis < outputs[at].rank; axis++) {
      printf(axis ? ", %lld" : "%lld", (long long)outputs[at].shape[axis]);
    }
    printf("]\n");
  }

  for (int at = 0; at < INPUTS; at++) free(inputs[at].data);
  {{ name }}_destroy(program);
  return status;
}
