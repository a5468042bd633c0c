if(NOT RAPT_HAS_CUDA)
  target_sources(rapt_objects PRIVATE absent.c)
  return()
endif()

set(RAPT_KERNEL_FOLDER ${CMAKE_BINARY_DIR}/kernels CACHE PATH "Where compiled kernels are kept")
option(RAPT_COMPILE_KERNELS "Off: take the kernels that another build left in that folder" ON)
set(RAPT_ARCHITECTURES "" CACHE STRING "Some of 80,90,100,120; by default, all that nvcc has")
option(RAPT_HOPPER_ONLY "Build for sm_90 alone, in three fifths of the time" OFF)
option(RAPT_BARRIER_TIMEOUT "Make a stuck barrier fault instead of hanging the GPU" OFF)

set(flags -fatbin -std=c++17 -O3 -Xfatbin=-compress-all -I${PROJECT_SOURCE_DIR}/include
          -I${PROJECT_SOURCE_DIR}/src)
if(RAPT_CUDA_RELEASE GREATER_EQUAL 13) # some drivers for CUDA 12 cannot unpack this
  list(APPEND flags --compress-mode=size)
endif()
if(RAPT_WERROR)
  list(APPEND flags -Werror=all-warnings -diag-suppress=128) # a variant's constants leave code unreached
endif()
if(RAPT_BARRIER_TIMEOUT)
  list(APPEND flags -DRAPT_BARRIER_TIMEOUT)
endif()
set(sm90 -gencode=arch=compute_90a,code=sm_90a)
string(REGEX MATCHALL "[^,; ]+" architectures "${RAPT_ARCHITECTURES}")
if(NOT architectures)
  execute_process(COMMAND ${RAPT_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "80|90|100|120" architectures "${known}")
endif()
set(sm80 "")
foreach(number IN LISTS architectures)
  if(NOT number MATCHES "^(8.|9.|1..)$")
    message(FATAL_ERROR "RAPT_ARCHITECTURES holds ${number}; expected numbers from 80 on")
  elseif(number LESS 90) # no PTX, as it lacks the wait that a launch from sm_90 on relies on
    list(APPEND sm80 -gencode=arch=compute_80,code=sm_${number})
  else() # one PTX serves them all, and the driver compiles it for any other GPU
    list(APPEND sm80 -gencode=arch=compute_90,code=sm_${number} -gencode=arch=compute_90,code=compute_90)
  endif()
endforeach()
list(REMOVE_DUPLICATES sm80)
if(RAPT_HOPPER_ONLY)
  set(sm80 ${sm90})
endif()
list(APPEND sm80 -include cuda/common/ptx.h)
list(APPEND sm90 -include cuda/sm90/ptx.h)

# The emulator builds the same kernels from the global properties that are set here.
function(add_kernel name source targets)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/${source}.cu)
  set(defines KERNEL_NAME=${name} ${ARGN})
  set_property(GLOBAL APPEND PROPERTY RAPT_KERNELS ${name})
  set_property(GLOBAL PROPERTY RAPT_KERNEL_${name}_SOURCE ${source})
  set_property(GLOBAL PROPERTY RAPT_KERNEL_${name}_DEFINES ${defines})
  set(image ${RAPT_KERNEL_FOLDER}/${name}.fatbin)
  set(images ${images} ${image} PARENT_SCOPE)
  string(COMPARE EQUAL ${targets} sm90 needs_hopper)
  set(kernel_list "${kernel_list}EACH_KERNEL(${name}, ${needs_hopper})\n" PARENT_SCOPE)
  if(RAPT_COMPILE_KERNELS)
    list(TRANSFORM defines PREPEND -D)
    set(command ${RAPT_NVCC} ${flags} ${${targets}} ${defines} -MD -MF ${image}.d -MT ${image}
                ${source})
    add_custom_command(
      OUTPUT ${image} DEPENDS ${source} DEPFILE ${image}.d COMMENT "Building kernel ${name}" VERBATIM
      COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" -DOUTPUT=${image} -DSTRICT=${RAPT_WERROR}
              -P ${CMAKE_CURRENT_SOURCE_DIR}/compile_kernel.cmake)
  endif()
endfunction()

# Takes a line of a variants.h, which common/variants.h explains.
set(halves f16 bf16)
set(floats f32)
set(bf16x3 bf16x3)
set(e4m3 e4m3)
macro(add_variant family _ kernel input qk_width v_width rows keys key_warps scores weights)
  string(COMPARE EQUAL ${input} bf16x3 in_parts)
  string(COMPARE EQUAL ${input} e4m3 fp8_kv)
  string(REGEX REPLACE "listed|blocks_mods|bias" score_mods mods ${scores})
  string(COMPARE EQUAL ${mods} score_mods score_mods)
  string(REPLACE _mods "" masks ${scores})
  string(COMPARE EQUAL ${masks} blocks blocks)
  string(COMPARE EQUAL ${scores} bias only_bias)
  string(COMPARE EQUAL ${scores} trees trees)
  string(COMPARE EQUAL ${scores} listed listed)
  string(COMPARE EQUAL ${weights} precise precise)
  string(REGEX REPLACE ".*_dq?" "" pass ${kernel})
  string(COMPARE EQUAL "${pass}" kv transposed)
  string(COMPARE EQUAL ${kernel} hopper_dqkv fused)
  string(SUBSTRING ${family} 0 4 targets)
  foreach(format IN LISTS ${input})
    string(REPLACE x3 "" element ${format})
    string(REPLACE e4m3 f16 element ${element})
    add_kernel(${kernel}_${format}_d${qk_width}v${v_width}_${rows}x${keys}_${scores}_${weights}
               ${family}/kernel ${targets} ELEMENT=${element} BF16X3=${in_parts} FP8_KV=${fp8_kv}
               QK_WIDTH=${qk_width} V_WIDTH=${v_width} TILE_ROWS=${rows} TILE_KEYS=${keys}
               KEY_WARPS=${key_warps} SCORE_MODS=${score_mods} PRECISE=${precise}
               TRANSPOSED=${transposed} FUSED=${fused} BLOCKS=${blocks} LISTED=${listed}
               TREES=${trees} ONLY_BIAS=${only_bias})
  endforeach()
endmacro()

foreach(name append backward_postprocess backward_preprocess merge repack
             share_processors sink_gradient small_layer task)
  add_kernel(${name} support/${name} sm80)
endforeach()
add_kernel(combine support/combine sm80 RAGGED=0)
add_kernel(combine_ragged support/combine sm80 RAGGED=1)
add_kernel(prepare_masks support/prepare_masks sm80 BLOCKS=0)
add_kernel(prepare_block_masks support/prepare_masks sm80 BLOCKS=1)
foreach(family sm80/backward sm80/decode sm80/direct sm80/direct_backward sm80/prefill sm80/tangent
               sm90/backward sm90/latent sm90/prefill sm90/tangent)
  target_sources(rapt_objects PRIVATE ${family}/plan.c)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${family}/variants.h)
  file(STRINGS ${family}/variants.h lines REGEX "^VARIANT")
  foreach(line IN LISTS lines)
    string(REGEX MATCHALL "[A-Za-z0-9_]+" words "${line}")
    add_variant(${family} ${words})
  endforeach()
endforeach()
file(MAKE_DIRECTORY ${RAPT_KERNEL_FOLDER})
file(CONFIGURE OUTPUT kernel_list.h CONTENT "${kernel_list}#undef EACH_KERNEL\n")

add_custom_target(rapt_kernels DEPENDS ${images})
add_dependencies(rapt_objects rapt_kernels)
target_sources(rapt_objects PRIVATE
  platform.c common/costs.c runtime/blas.c runtime/driver.c runtime/launch.c runtime/tensor_map.c
  sm80/direct_plan.c support/backward.c support/backward_ends.c support/combine.c support/layer.c
  support/repack.c support/tangent.c support/tiling.c)
target_include_directories(rapt_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(rapt_objects SYSTEM PRIVATE ${RAPT_CUDA_INCLUDE})
set_source_files_properties(runtime/launch.c TARGET_DIRECTORY rapt_objects PROPERTIES
  OBJECT_DEPENDS "${images}" COMPILE_DEFINITIONS KERNEL_FOLDER="${RAPT_KERNEL_FOLDER}")
