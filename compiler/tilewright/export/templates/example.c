/* Calls each entry point of the model once, on zeros, and prints the shapes of its results.
 *
 *   cc {{ name }}_example.c -L. -l{{ name }} -Wl,-rpath,'$ORIGIN' -o example && ./example
 */
#include <stdio.h>
#include <stdlib.h>

#include "{{ name }}.h"
{% for entry in entries %}

static int {{ name }}_{{ entry.name }}_example({{ name }}_program *program) {
  enum { INPUTS = {{ entry.signature.inputs | length }}, OUTPUTS = {{ entry.outputs | length }} };
  /* C has no empty arrays, so each has one element to spare. */
  static tw_tensor inputs[INPUTS + 1], outputs[OUTPUTS + 1];
{% for spec in entry.signature.inputs %}
{% set shape = entry.shapes[loop.index0] %}
  /* {{ spec.name | comment }}: {{ spec | comment }} */
  inputs[{{ loop.index0 }}] = (tw_tensor){calloc((size_t){{ (shape or [1]) | join(" * ") }}, {{ spec.dtype.numpy.itemsize }}), TW_{{ spec.dtype.name | upper }}, {{ shape | length }}, {{ "{" }}{{ (shape or [0]) | join(", ") }}{{ "}}" }};
{% endfor %}

  int status = {{ name }}_{{ entry.name }}(program, inputs, outputs);
  for (int at = 0; at < OUTPUTS && !status; at++) {
    printf("{{ entry.name + ", " if entries | length > 1 else "" }}output %d: [", at);
    for (int axis = 0; axis < outputs[at].rank; axis++) {
      printf(axis ? ", %lld" : "%lld", (long long)outputs[at].shape[axis]);
    }
    printf("]\n");
  }
  for (int at = 0; at < INPUTS; at++) free(inputs[at].data);
  return status;
}
{% endfor %}

int main(void) {
  {{ name }}_program *program;
  int status = {{ name }}_create(&program, 0);
{% for entry in entries %}
  if (!status) status = {{ name }}_{{ entry.name }}_example(program);
{% endfor %}
  if (status) fprintf(stderr, "%s\n", {{ name }}_last_error(program));
  {{ name }}_destroy(program);
  return status != 0;
}
