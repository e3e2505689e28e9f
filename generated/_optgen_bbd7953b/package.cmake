# The targets of one package. Their flags are those of optgen's own builds, so that results have the same bits.
find_package(OpenMP QUIET COMPONENTS CXX)
option(OPTGEN_NATIVE "Build the CPU kernels for this machine's processor only" OFF)

function(optgen_library name device source folder)
  add_library(${name}_${device} "${folder}/${source}")
  add_library(${name}::${device} ALIAS ${name}_${device})
  target_include_directories(${name}_${device} INTERFACE "${folder}/..")
  set_target_properties(${name}_${device} PROPERTIES CXX_STANDARD 17 CUDA_STANDARD 17 POSITION_INDEPENDENT_CODE ON)
endfunction()

function(optgen_package name folder)
  if(EXISTS "${folder}/cpu.cpp")
    optgen_library(${name} cpu cpu.cpp "${folder}")
    target_compile_options(${name}_cpu PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd "$<$<BOOL:${OPTGEN_NATIVE}>:-march=native>")
    target_link_libraries(${name}_cpu PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX> m)
  endif()
  if(EXISTS "${folder}/kernel.cu" AND CMAKE_CUDA_COMPILER_LOADED)
    optgen_library(${name} cuda kernel.cu "${folder}")
    target_compile_options(${name}_cuda PRIVATE --fmad=false)
  endif()
endfunction()

# optgen replaces this file only while it is unedited: 40e550f81a5ee501
