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

if(SKBUILD)
  install(TARGETS binding DESTINATION rapt COMPONENT python)
  install(FILES ${PROJECT_SOURCE_DIR}/include/rapt.h DESTINATION rapt/include COMPONENT python)
else()
  set_target_properties(binding PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/rapt)
endif()
