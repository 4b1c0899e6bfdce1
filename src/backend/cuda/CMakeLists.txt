# libmegalith_cuda.so, built whenever nvcc is found. The program loads it at run time.
option(MEGALITH_CUDA "Build the CUDA module if nvcc is found" ON)
set(MEGALITH_CUDA_ARCHITECTURES "80;89;90;100;120" CACHE STRING "The last also gets PTX")

find_program(NVCC nvcc PATHS /usr/local/cuda/bin)
if(NOT MEGALITH_CUDA OR NOT NVCC)
  return()
endif()

# pip lays the toolkit out in its own way, so the parts are found from nvcc, one by one.
file(REAL_PATH ${NVCC} toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
set(hints HINTS ${CUDNN_ROOT} $ENV{CUDNN_ROOT} ${toolkit} PATH_SUFFIXES include lib64 lib)
find_path(CUDA_INCLUDE cuda_runtime.h ${hints})
find_path(CUDNN_INCLUDE cudnn.h ${hints})
find_library(CUDART cudart_static ${hints})
find_library(CUBLASLT NAMES libcublasLt.so.13 ${hints})
find_library(NVRTC NAMES libnvrtc.so.13 ${hints})
find_library(CUDNN NAMES libcudnn.so.9 ${hints})
if(NOT (CUDA_INCLUDE AND CUDNN_INCLUDE AND CUDART AND CUBLASLT AND NVRTC AND CUDNN))
  message(WARNING "${NVCC} was found, but not all of CUDA 13, NVRTC, cuBLAS and cuDNN 9, "
                  "so this build cannot use a GPU. Install them, or set CUDNN_ROOT.")
  return()
endif()
include(${PROJECT_SOURCE_DIR}/cmake/CudnnFrontend.cmake)

foreach(architecture ${MEGALITH_CUDA_ARCHITECTURES})
  list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET MEGALITH_CUDA_ARCHITECTURES -1 newest)
list(APPEND targets -gencode=arch=compute_${newest},code=compute_${newest})

# By hand, since CMake's own CUDA support knows C++20 only from 3.25.2. nvcc cannot run fmt's
# compile-time checks; the emulation's build of the same files does.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cu)
foreach(kernel ${kernels})
  cmake_path(GET kernel STEM name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object} DEPENDS ${kernel} DEPFILE ${object}.d
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${NVCC} -std=c++20 -O2 --expt-relaxed-constexpr ${targets}
            -DFMT_USE_CONSTEXPR=1 -DFMT_CONSTEVAL= -Xcompiler=-fPIC,-fvisibility=hidden $<$<BOOL:${MEGALITH_WERROR}>:-Werror=all-warnings>
            -I${PROJECT_SOURCE_DIR}/src -MD -MF ${object}.d -c ${kernel} -o ${object}
    COMMAND_EXPAND_LISTS COMMENT "Building CUDA object ${name}.o")
  list(APPEND objects ${object})
endforeach()

# Only NCCL's header is needed here. Its library is loaded when ranks first connect.
find_path(NCCL_INCLUDE nccl.h HINTS ${NCCL_ROOT} $ENV{NCCL_ROOT} ${toolkit} PATH_SUFFIXES include)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
if(NCCL_INCLUDE)
  list(FILTER sources EXCLUDE REGEX "/no_nccl\\.cc$")
  include_directories(SYSTEM ${NCCL_INCLUDE})
  add_library(no_nccl OBJECT EXCLUDE_FROM_ALL nvidia/no_nccl.cc)  # So that the linters see it.
  target_link_libraries(no_nccl PRIVATE attention_plans)
else()
  message(WARNING "There is no nccl.h, so this build's GPUs can talk only through the host. "
                  "Install NCCL, or set NCCL_ROOT.")
  list(FILTER sources EXCLUDE REGEX "/nccl_[a-z]+\\.cc$")
endif()

# What plans attention needs no device, and a test runs the same objects against the real cuDNN.
list(FILTER sources EXCLUDE REGEX "/(router|sdpa_layout|cudnn)\\.cc$")
add_library(attention_plans OBJECT attention/router.cc attention/sdpa_layout.cc nvidia/cudnn.cc)
set_target_properties(attention_plans PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
target_include_directories(attention_plans PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_include_directories(attention_plans SYSTEM
  PUBLIC ${CUDA_INCLUDE} ${CUDNN_INCLUDE} PRIVATE ${CUDNN_FRONTEND})
target_compile_definitions(attention_plans PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
set_source_files_properties(nvidia/cudnn.cc PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(attention_plans PUBLIC fmt::fmt ${CUDART} Threads::Threads ${CMAKE_DL_LIBS} rt)

add_library(megalith_cuda MODULE ${sources} ${objects})
set_target_properties(megalith_cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} CXX_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
target_include_directories(megalith_cuda PRIVATE ${PROJECT_BINARY_DIR}/src)
target_link_libraries(megalith_cuda PRIVATE attention_plans)
# It is not linked to NVIDIA's libraries, so that a wheel may hold it. The program opens them first.
set_source_files_properties(../gpu_loader.cc TARGET_DIRECTORY megalith_core PROPERTIES
  COMPILE_DEFINITIONS "MEGALITH_NVIDIA_LIBRARIES=\"${NVRTC}:${CUBLASLT}:${CUDNN}\"")
# For NCCL: pip's copy, and then the toolkit's. The build tree's module gets the same path, since
# CMake would otherwise pad it with an empty entry, which the loader takes for the current folder.
cmake_path(GET CUBLASLT PARENT_PATH toolkit_libraries)
set_target_properties(megalith_cuda PROPERTIES
  INSTALL_RPATH "$ORIGIN/../../nvidia/nccl/lib;${toolkit_libraries}" BUILD_WITH_INSTALL_RPATH ON)
add_dependencies(megalith_cuda commit)
add_dependencies(megalith megalith_cuda)
