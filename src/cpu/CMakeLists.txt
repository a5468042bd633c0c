target_sources(rapt_objects PRIVATE
  append.c backend.c backward.c layer.c platform.c pool.c processors.c tangent.c)

# Compiles the kernels for one instruction set. Products are fused only where the code says so.
function(add_instruction_set name header)
  add_library(rapt_${name} OBJECT kernels/forward.c)
  if(NOT name STREQUAL amx)
    target_sources(rapt_${name} PRIVATE
      kernels/append.c kernels/backward.c kernels/projection.c kernels/tangent.c)
  endif()
  target_include_directories(rapt_${name} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(rapt_${name} PRIVATE
    INSTRUCTION_SET=${name} KERNELS_NAME="${name}" SIMD_HEADER="cpu/simd/${header}.h")
  target_compile_options(rapt_${name} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(rapt_objects INTERFACE $<TARGET_OBJECTS:rapt_${name}>)
endfunction()

add_instruction_set(scalar generic)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 avx2 ${avx2})
  add_instruction_set(avx512 avx512 ${avx512})
  add_instruction_set(amx avx512 ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16 -DWITH_AMX)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  add_instruction_set(neon neon)
endif()
