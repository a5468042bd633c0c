# Also builds by itself, against an installed rapt.
cmake_minimum_required(VERSION 3.22)
if(NOT TARGET rapt::rapt)
  project(rapt_examples LANGUAGES C)
  find_package(rapt REQUIRED)
endif()

add_executable(minimal minimal.c)
target_link_libraries(minimal PRIVATE rapt::static)
foreach(example paged_decode workloads)
  add_executable(${example} ${example}.c device.c)
  target_link_libraries(${example} PRIVATE rapt::rapt m ${CMAKE_DL_LIBS})
endforeach()
