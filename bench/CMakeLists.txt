add_executable(fma_peak fma_peak.cc)
target_include_directories(fma_peak PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(fma_peak PRIVATE megalith_core PkgConfig::libhwy)
