# Sets CUDNN_FRONTEND to the headers of cuDNN's front end, which no toolkit includes. They come from
# NVIDIA's wheel, pinned by version and hash. Any platform's wheel holds the same headers.
set(version 1.32.0)
set(hash c6006556017a4d1c914c52a556c71b1267f2d6a0500f742e7b4edef539878df0)

if(CUDNN_FRONTEND)
  return()
elseif(DEFINED ENV{XDG_CACHE_HOME})
  set(folder $ENV{XDG_CACHE_HOME}/megalith/cudnn-frontend-${version})
else()
  set(folder $ENV{HOME}/.cache/megalith/cudnn-frontend-${version})
endif()

if(NOT EXISTS ${folder}/complete)
  file(WRITE ${folder}/wanted.txt "nvidia-cudnn-frontend==${version} --hash=sha256:${hash}\n")
  execute_process(
    COMMAND python3 -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.11
            --platform manylinux_2_28_x86_64 --dest ${folder} --requirement ${folder}/wanted.txt
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not fetch nvidia-cudnn-frontend ${version}. Set CUDNN_FRONTEND to a "
                        "folder with its headers, or build for the CPU alone with MEGALITH_CUDA=OFF.")
  endif()
  file(GLOB wheel ${folder}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${folder} PATTERNS include/*)
  file(TOUCH ${folder}/complete)
endif()
set(CUDNN_FRONTEND ${folder}/include)

set(licences nvidia_cudnn_frontend-${version}.dist-info/licenses)
file(GLOB wheel ${folder}/*.whl)
file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${PROJECT_BINARY_DIR} PATTERNS ${licences}/*)
install(DIRECTORY ${PROJECT_BINARY_DIR}/${licences}/
  DESTINATION share/doc/megalith/licences/nvidia-cudnn-frontend)
