if(NOT RAPT_HAS_CUDA)
  target_sources(rapt_objects PRIVATE absent.c)
  return()
endif()

set(RAPT_KERNEL_FOLDER ${CMAKE_BINARY_DIR}/kernels CACHE PATH "Where compiled kernels are kept")
option(RAPT_COMPILE_KERNELS "Off: take the kernels that another build left in that folder" ON)
option(RAPT_HOPPER_ONLY "Build for sm_90 alone, in two thirds of the time" OFF)
option(RAPT_BARRIER_TIMEOUT "Make a stuck barrier fault instead of hanging the GPU" OFF)

set(flags -fatbin -std=c++17 -O3 -Xfatbin=-compress-all -I${PROJECT_SOURCE_DIR}/include
          -I${PROJECT_SOURCE_DIR}/src -include cuda/common/ptx.h)
if(RAPT_WERROR)
  list(APPEND flags -Werror=all-warnings -diag-suppress=128) # a variant's constants leave code unreached
endif()
if(RAPT_BARRIER_TIMEOUT)
  list(APPEND flags -DRAPT_BARRIER_TIMEOUT)
endif()
set(hopper_only -gencode=arch=compute_90a,code=sm_90a)
# The driver compiles the PTX for GPUs newer than Hopper.
set(every_gpu -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
              -gencode=arch=compute_90,code=compute_90)
if(RAPT_HOPPER_ONLY)
  set(every_gpu ${hopper_only})
endif()

# The emulator builds the same kernels from the global properties that are set here.
function(add_kernel name source targets)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/${source}.cu)
  set(defines KERNEL_NAME=${name} ${ARGN})
  set_property(GLOBAL APPEND PROPERTY RAPT_KERNELS ${name})
  set_property(GLOBAL PROPERTY RAPT_KERNEL_${name}_SOURCE ${source})
  set_property(GLOBAL PROPERTY RAPT_KERNEL_${name}_DEFINES ${defines})
  set(image ${RAPT_KERNEL_FOLDER}/${name}.fatbin)
  set(images ${images} ${image} PARENT_SCOPE)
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

set(halves f16 bf16)
set(bfloats bf16)
set(floats f32)
macro(add_variant family elements qk_width v_width rows keys scores key_warps)
  string(TOLOWER ${family} name)
  string(REGEX REPLACE "^hopper" sm90/prefill source ${name})
  string(REGEX REPLACE "^mma" sm80/prefill source ${source})
  string(REGEX REPLACE "^decode" sm80/decode source ${source})
  string(REGEX REPLACE "prefill_dq?(kv)?$" backward source ${source})
  string(COMPARE EQUAL "${CMAKE_MATCH_1}" kv transposed)
  string(COMPARE EQUAL ${name} hopper_dqkv fused)
  set(targets every_gpu)
  if(source MATCHES "^sm90")
    set(targets hopper_only)
  endif()
  foreach(element IN LISTS ${elements})
    add_kernel(${name}_${element}_d${qk_width}v${v_width}_${rows}x${keys}_${scores} ${source}/kernel
               ${targets} ELEMENT=${element} QK_WIDTH=${qk_width} V_WIDTH=${v_width}
               TILE_ROWS=${rows} TILE_KEYS=${keys} SCORES=${scores} KEY_WARPS=${key_warps}
               TRANSPOSED=${transposed} FUSED=${fused})
  endforeach()
endmacro()

file(MAKE_DIRECTORY ${RAPT_KERNEL_FOLDER})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernel_list.h)
file(STRINGS kernel_list.h lines REGEX "^[A-Z_]+\\(")
foreach(line IN LISTS lines)
  string(REGEX MATCHALL "[A-Za-z0-9_]+" words "${line}")
  if(line MATCHES "^UTILITY\\((.*)\\)")
    add_kernel(${CMAKE_MATCH_1} support/${CMAKE_MATCH_1} every_gpu)
  else()
    add_variant(${words})
  endif()
endforeach()

add_custom_target(rapt_kernels DEPENDS ${images})
add_dependencies(rapt_objects rapt_kernels)
target_sources(rapt_objects PRIVATE
  platform.c runtime/blas.c runtime/driver.c runtime/launch.c runtime/tensor_map.c
  support/backward.c support/layer.c support/reference.c support/repack.c support/tiling.c
  sm80/decode/plan.c sm80/prefill/plan.c sm90/prefill/plan.c)
target_include_directories(rapt_objects SYSTEM PRIVATE ${RAPT_CUDA_INCLUDE})
set_source_files_properties(runtime/launch.c TARGET_DIRECTORY rapt_objects PROPERTIES
  OBJECT_DEPENDS "${images}" COMPILE_DEFINITIONS KERNEL_FOLDER="${RAPT_KERNEL_FOLDER}")
