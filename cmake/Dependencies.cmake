find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
find_package(Gloo REQUIRED)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)

find_package(PkgConfig REQUIRED)
set(pkg_config_modules libhwy libxxhash sentencepiece libpcre2-8 re2 libutf8proc simdjson zlib libzstd libcurl yaml-cpp
                       libseccomp libcrypto libisal libmicrohttpd)
foreach(module ${pkg_config_modules})
  pkg_check_modules(${module} REQUIRED IMPORTED_TARGET ${module})
endforeach()
