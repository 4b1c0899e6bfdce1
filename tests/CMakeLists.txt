find_package(GTest)
if(NOT GTest_FOUND)
  return()  # Building the program needs none of this.
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/tests/tools/")
add_executable(unit_tests ${sources})
target_include_directories(unit_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(unit_tests PRIVATE megalith_core GTest::gmock GTest::gtest_main rapidcheck)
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
