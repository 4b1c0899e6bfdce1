# What the machine can do at best.
foreach(probe bandwidth fma_peak)
  add_executable(${probe} ${probe}.cc)
  target_include_directories(${probe} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${probe} PRIVATE megalith_core PkgConfig::libhwy)
endforeach()

add_executable(many_ranks many_ranks.cc)
target_link_libraries(many_ranks PRIVATE megalith_core)
