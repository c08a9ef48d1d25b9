cmake_minimum_required(VERSION 3.21)
project(Tilewright LANGUAGES NONE)

# Without an installed command, this checkout is installed into its .venv.
include(cmake/Tilewright.cmake)
if(NOT TILEWRIGHT_EXECUTABLE)
  execute_process(COMMAND "${PROJECT_SOURCE_DIR}/tools/setup-venv"
    OUTPUT_VARIABLE venv_bin OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_program(TILEWRIGHT_EXECUTABLE tilewright HINTS "${venv_bin}" REQUIRED)
endif()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

enable_testing()
add_subdirectory(samples)
add_test(NAME suite COMMAND "${PROJECT_SOURCE_DIR}/tools/run-tests")
set_tests_properties(suite PROPERTIES RUN_SERIAL ON)
add_custom_target(check-tilewright
  COMMAND "${CMAKE_CTEST_COMMAND}" --output-on-failure USES_TERMINAL)
add_dependencies(check-tilewright mmt mlp)
