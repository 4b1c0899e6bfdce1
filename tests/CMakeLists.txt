find_package(GTest)
if(NOT GTest_FOUND)
  return()  # Building the program needs none of this.
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/tests/(tools|backend/emulation)/")
add_executable(unit_tests ${sources})
target_include_directories(unit_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(unit_tests PRIVATE megalith_core GTest::gmock GTest::gtest_main rapidcheck)
set_target_properties(unit_tests PROPERTIES ENABLE_EXPORTS ON)

# The CUDA back end's own sources, compiled for the CPU against the emulation's headers.
set(cuda ${PROJECT_SOURCE_DIR}/src/backend/cuda)
file(GLOB kernels CONFIGURE_DEPENDS ${cuda}/*.cu)
file(GLOB emulated CONFIGURE_DEPENDS ${cuda}/*.cc backend/emulation/*.cc)
add_library(emulated_cuda STATIC ${kernels} ${emulated})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -Og)
target_include_directories(emulated_cuda PRIVATE backend/emulation)
target_link_libraries(emulated_cuda PRIVATE megalith_core)
target_link_libraries(unit_tests PRIVATE emulated_cuda)

# Test bodies are quick to run and slow to optimise.
file(GLOB_RECURSE bodies CONFIGURE_DEPENDS *_test.cc)
set_source_files_properties(${bodies} PROPERTIES COMPILE_OPTIONS -O0)
# The tests find the goldens beside themselves.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/goldens ${PROJECT_BINARY_DIR}/goldens SYMBOLIC)

# Small programs through which the Python tests reach what no command prints.
file(GLOB tools CONFIGURE_DEPENDS tools/*.cc)
foreach(source ${tools})
  get_filename_component(tool ${source} NAME_WE)
  add_executable(${tool} ${source})
  target_include_directories(${tool} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${tool} PRIVATE megalith_core)
  add_dependencies(unit_tests ${tool})
endforeach()
