find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# One file, with the library inside, that serves every Python from 3.11 on. C programs link it too,
# as a second copy of the kernels would double the wheel, so it takes Python's symbols weakly.
add_library(binding MODULE binding/fields.c binding/module.c binding/tensors.c
                           binding/torch_threads.c binding/xla.c)
set_target_properties(binding PROPERTIES OUTPUT_NAME _binding PREFIX "" SUFFIX .abi3.so)
target_compile_definitions(binding PRIVATE Py_LIMITED_API=0x030B0000)
target_compile_options(binding PRIVATE "-DPyAPI_FUNC(type)=__attribute__((weak)) type"
                                       "-DPyAPI_DATA(type)=extern __attribute__((weak)) type")
target_include_directories(binding PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(binding PRIVATE rapt_objects Python::Module)
target_link_options(binding PRIVATE LINKER:-Bsymbolic)

# What NVRTC needs to compile a kernel with a score function: the sources, and each one's defines.
set(archive ${CMAKE_CURRENT_SOURCE_DIR}/rapt/kernel_sources.zip)
if(SKBUILD)
  set(archive ${CMAKE_CURRENT_BINARY_DIR}/kernel_sources.zip)
endif()
set(root ${PROJECT_SOURCE_DIR}/src)
get_property(kernels GLOBAL PROPERTY RAPT_KERNELS)
set(recipes "")
foreach(name IN LISTS kernels)
  get_property(source GLOBAL PROPERTY RAPT_KERNEL_${name}_SOURCE)
  get_property(defines GLOBAL PROPERTY RAPT_KERNEL_${name}_DEFINES)
  file(RELATIVE_PATH source ${root} ${source})
  list(JOIN defines " " defines)
  string(APPEND recipes "${name} ${source} ${defines}\n")
endforeach()
file(CONFIGURE OUTPUT kernels.txt CONTENT "${recipes}")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/core/*.h ${root}/cuda/*.h ${root}/cuda/*.cu)
list(APPEND sources ${PROJECT_SOURCE_DIR}/include/rapt.h ${CMAKE_CURRENT_BINARY_DIR}/kernels.txt)
add_custom_command(OUTPUT ${archive} DEPENDS ${sources} pack_sources.py VERBATIM
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/pack_sources.py ${archive} ${root} ${sources})
add_custom_target(kernel_sources DEPENDS ${archive})
add_dependencies(binding kernel_sources)

if(SKBUILD)
  install(FILES ${archive} DESTINATION rapt COMPONENT python)
  install(TARGETS binding DESTINATION rapt COMPONENT python)
  install(FILES ${PROJECT_SOURCE_DIR}/include/rapt.h DESTINATION rapt/include COMPONENT python)
else()
  set_target_properties(binding PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/rapt)
endif()
