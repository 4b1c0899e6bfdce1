find_package(GTest)
if(NOT GTest_FOUND)
  return()  # Building the program needs none of this.
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/tests/(tools|cudnn|backend/emulation|fuzz/libfuzzer)/")
set(helpers ${sources})
list(FILTER sources INCLUDE REGEX "_test\\.cc$|/tests/fuzz/")
list(FILTER helpers EXCLUDE REGEX "_test\\.cc$|/tests/fuzz/")

# Test bodies are quick to run and slow to optimise. Their loops are in the helpers.
add_executable(unit_tests ${sources})
target_compile_options(unit_tests PRIVATE -O0)
set_target_properties(unit_tests PROPERTIES ENABLE_EXPORTS ON)
share_headers(unit_tests <future> <random> <gmock/gmock.h>)

add_library(test_helpers OBJECT ${helpers})
# The emulation's headers come before a toolkit's, so the tests build alike with and without one.
target_include_directories(test_helpers PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} backend/emulation)
target_link_libraries(test_helpers PUBLIC megalith_core GTest::gmock)
share_headers(test_helpers)

# The CUDA back end's own sources, compiled for the CPU against the emulation's headers.
set(cuda ${PROJECT_SOURCE_DIR}/src/backend/cuda)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${cuda}/*.cu)
file(GLOB emulated CONFIGURE_DEPENDS ${cuda}/*.cc ${cuda}/attention/*.cc ${cuda}/experts/*.cc
  backend/emulation/*.cc)
add_library(emulated_cuda STATIC ${kernels} ${emulated})
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
target_compile_options(emulated_cuda PRIVATE -Og)
target_include_directories(emulated_cuda PRIVATE backend/emulation)
target_link_libraries(emulated_cuda PRIVATE megalith_core)
share_headers(emulated_cuda)

target_link_libraries(unit_tests PRIVATE test_helpers emulated_cuda GTest::gtest_main rapidcheck)
# The tests find the goldens beside themselves.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/goldens ${PROJECT_BINARY_DIR}/goldens SYMBOLIC)

# Other builds have the object alone, so that the linters know its flags.
add_library(fuzzer_main OBJECT fuzz/libfuzzer/main.cc)
target_include_directories(fuzzer_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(fuzzer_main PUBLIC megalith_core GTest::gmock)
if(CMAKE_BUILD_TYPE STREQUAL Fuzz)
  file(GLOB targets CONFIGURE_DEPENDS fuzz/*.cc)
  list(FILTER targets EXCLUDE REGEX "_test\\.cc$")
  add_executable(fuzzer ${targets})
  set_target_properties(fuzzer PROPERTIES ENABLE_EXPORTS ON)  # The Arrow module reports to it.
  target_link_libraries(fuzzer PRIVATE fuzzer_main -fsanitize=fuzzer)
endif()

# Small programs through which the Python tests reach what no command prints.
file(GLOB tools CONFIGURE_DEPENDS tools/*.cc)
foreach(source ${tools})
  get_filename_component(tool ${source} NAME_WE)
  add_executable(${tool} ${source})
  target_include_directories(${tool} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${tool} PRIVATE megalith_core)
  if(CMAKE_BUILD_TYPE STREQUAL Release)  # Those tests run the release build.
    add_dependencies(unit_tests ${tool})
  endif()
endforeach()

if(TARGET attention_plans AND CMAKE_BUILD_TYPE STREQUAL Release)
  add_subdirectory(cudnn)
endif()
