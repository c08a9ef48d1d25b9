# With this folder in CMAKE_PREFIX_PATH:
#
#   find_package({{ name }} CONFIG REQUIRED)
#   target_link_libraries(app PRIVATE {{ name }}::{{ name }})
#
# To install the library, install ${{ "{" }}{{ name }}_WEIGHTS} beside it.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

set({{ name }}_WEIGHTS "${CMAKE_CURRENT_LIST_DIR}/{{ name }}.weights")
if(NOT TARGET {{ name }}::{{ name }})
  add_library({{ name }}::{{ name }} SHARED IMPORTED)
  set_target_properties({{ name }}::{{ name }} PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib{{ name }}.so"
    IMPORTED_SONAME "lib{{ name }}.so"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
    INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS}")
endif()
