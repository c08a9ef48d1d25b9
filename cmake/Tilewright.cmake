# tilewright_add_module(<name>
#   SOURCE <file.py:name | model.pt2 | file.mlir>
#   [INPUTS <spec>...] [TARGET <target>] [OUTPUT <file>] [FLAGS <flag>...] [DEPENDS <file>...])
#
# Adds the target <name>, which compiles a model to <name>.vmfb in the current binary folder.
# The target's property TILEWRIGHT_MODULE holds the file's path. DEPENDS lists what else the
# model reads, such as weights or other Python files.
include_guard(GLOBAL)

find_program(TILEWRIGHT_EXECUTABLE tilewright HINTS "${CMAKE_CURRENT_LIST_DIR}/../.venv/bin")

function(tilewright_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SOURCE;TARGET;OUTPUT" "INPUTS;FLAGS;DEPENDS")
  if(NOT arg_SOURCE OR arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "tilewright_add_module(${name}): expected SOURCE and then any of "
      "INPUTS, TARGET, OUTPUT, FLAGS and DEPENDS, each with a value; got: ${ARGN}")
  endif()
  if(NOT TILEWRIGHT_EXECUTABLE)
    message(FATAL_ERROR "The tilewright command was not found. "
      "Install Tilewright, or set TILEWRIGHT_EXECUTABLE.")
  endif()

  cmake_path(ABSOLUTE_PATH arg_SOURCE OUTPUT_VARIABLE source)
  string(REGEX REPLACE "\\.py:[^/]*$" ".py" source_file "${source}")
  if(NOT arg_OUTPUT)
    set(arg_OUTPUT "${name}.vmfb")
  endif()
  cmake_path(ABSOLUTE_PATH arg_OUTPUT BASE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}"
    OUTPUT_VARIABLE output)
  cmake_path(GET output PARENT_PATH output_folder)
  # Joined to their flag, the ? and [] of a SPEC cannot match a file name in the shell.
  list(TRANSFORM arg_INPUTS PREPEND "--input=")
  list(TRANSFORM arg_TARGET PREPEND "--target=")

  add_custom_command(
    OUTPUT "${output}"
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${output_folder}"
    COMMAND "${TILEWRIGHT_EXECUTABLE}" compile "${source}" ${arg_INPUTS} ${arg_TARGET} ${arg_FLAGS}
      -o "${output}"
    DEPENDS "${source_file}" "${TILEWRIGHT_EXECUTABLE}" ${arg_DEPENDS}
    COMMENT "Compiling ${arg_SOURCE} with Tilewright"
    VERBATIM)
  add_custom_target(${name} ALL DEPENDS "${output}")
  set_target_properties(${name} PROPERTIES TILEWRIGHT_MODULE "${output}")
endfunction()
