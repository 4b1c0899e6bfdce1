file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/src/(cli|backend/cuda|formats/arrow)/")
add_library(megalith_core STATIC ${sources})
target_include_directories(megalith_core PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(megalith_core
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE PkgConfig::libhwy PkgConfig::libxxhash PkgConfig::sentencepiece
          PkgConfig::libpcre2-8 PkgConfig::re2 PkgConfig::libutf8proc PkgConfig::simdjson PkgConfig::zlib
          PkgConfig::libzstd PkgConfig::libcurl PkgConfig::yaml-cpp PkgConfig::libseccomp gloo
          PkgConfig::libcrypto PkgConfig::libisal PkgConfig::libmicrohttpd ${CMAKE_DL_LIBS})
target_include_directories(megalith_core SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})

add_custom_target(commit
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/commit.h
          -P ${PROJECT_SOURCE_DIR}/cmake/Commit.cmake
  BYPRODUCTS commit.h)
add_dependencies(megalith_core commit)
set(libraries "fmt=${fmt_VERSION},nlohmann_json=${nlohmann_json_VERSION},CLI11=${CLI11_VERSION}")
string(APPEND libraries ",gloo=${GLOO_VERSION}")
foreach(module ${pkg_config_modules})
  string(APPEND libraries ",${module}=${${module}_VERSION}")
endforeach()
set_source_files_properties(base/version.cc PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}
  COMPILE_DEFINITIONS "MEGALITH_VERSION=\"${PROJECT_VERSION}\";MEGALITH_LIBRARIES=\"${libraries}\"")

# Each file in model/families is a family.
file(GLOB families CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/model/families model/families/*.cc)
list(REMOVE_ITEM families megalith.cc)
list(APPEND families megalith.cc)
list(TRANSFORM families REPLACE "(.+)\\.cc" "X(\\1)")
list(JOIN families " " families)
file(CONFIGURE OUTPUT family_list.h CONTENT "#define MEGALITH_FOR_EACH_FAMILY(X) @families@\n" @ONLY)
set_source_files_properties(model/config/family.cc PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})

# The loaders' files go into the program, which so needs nothing beside it.
file(GLOB loader_files CONFIGURE_DEPENDS trace/loaders/*.*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${loader_files})
foreach(file ${loader_files})
  file(READ ${file} text)
  get_filename_component(name ${file} NAME)
  string(MAKE_C_IDENTIFIER ${name} name)
  string(APPEND embedded "inline constexpr char kLoaderFile_${name}[] = R\"file(${text})file\";\n")
endforeach()
file(CONFIGURE OUTPUT loader_files.h CONTENT "@embedded@" @ONLY)
set_source_files_properties(trace/loader.cc PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})

file(GLOB commands CONFIGURE_DEPENDS cli/*.cc)
add_executable(megalith ${commands})
# The CUDA module calls back into the program, for its errors and its log.
set_target_properties(megalith PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(megalith PRIVATE megalith_core CLI11::CLI11)

add_subdirectory(backend/cuda)
add_subdirectory(formats/arrow)
