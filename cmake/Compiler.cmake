set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# No -march: the kernels are built for each instruction set, and one is chosen at run time.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_FLAGS_SANITIZE
    "-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -DMEGALITH_FEW_TARGETS")
set(CMAKE_CXX_FLAGS_FUZZ
    "${CMAKE_CXX_FLAGS_SANITIZE} -fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS")
set(CMAKE_CXX_FLAGS_THREADS "-O1 -g1 -fsanitize=thread -DMEGALITH_FEW_TARGETS")

# The source says where a multiply and an add are fused, so that compilers agree on the bits.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
# Designated initialisers leave out the fields that keep their defaults.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(MEGALITH_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/BuildTime.cmake)
