# Builds libcuda.so.1: the stand-in driver, with every kernel compiled as C.
add_library(emulator SHARED block.c copies.c driver.c products.c warp.c)
set_target_properties(emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      C_VISIBILITY_PRESET default) # generated kernels link to it
add_library(emulator_settings INTERFACE)
target_include_directories(emulator_settings INTERFACE
  . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(emulator_settings SYSTEM INTERFACE ${RAPT_CUDA_INCLUDE})
target_compile_options(emulator_settings INTERFACE
  -fno-strict-aliasing -ffp-contract=off -fcf-protection=none -march=native -Wno-psabi)
target_link_libraries(emulator PRIVATE emulator_settings m ${CMAKE_DL_LIBS})

set(level -O1)
if(RAPT_SANITIZE)
  set(level -Og) # compiles five times as fast
endif()
get_property(kernels GLOBAL PROPERTY RAPT_KERNELS)
foreach(name IN LISTS kernels)
  get_property(source GLOBAL PROPERTY RAPT_KERNEL_${name}_SOURCE)
  get_property(defines GLOBAL PROPERTY RAPT_KERNEL_${name}_DEFINES)
  set_source_files_properties(${source} PROPERTIES LANGUAGE C)
  add_library(emulated_${name} OBJECT ${source})
  target_compile_definitions(emulated_${name} PRIVATE ${defines})
  target_compile_options(emulated_${name} PRIVATE ${level} -include ${CMAKE_CURRENT_SOURCE_DIR}/ptx.h)
  target_link_libraries(emulated_${name} PRIVATE emulator_settings)
  target_link_libraries(emulator PRIVATE emulated_${name})
endforeach()
