# cmake -S examples/standalone -B build/standalone [-DON_CUDA=ON] && cmake --build build/standalone
cmake_minimum_required(VERSION 3.18)
project(train C CXX)
set(PACKAGE "${CMAKE_CURRENT_SOURCE_DIR}/../../generated/adamw" CACHE PATH "What `optgen compile adamw` wrote")
option(ON_CUDA "Step on a GPU" OFF)

if(ON_CUDA)
  enable_language(CUDA)
endif()
add_subdirectory("${PACKAGE}" adamw)

add_executable(train train.c)
if(ON_CUDA)
  target_compile_definitions(train PRIVATE ON_CUDA)
  target_include_directories(train PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(train PRIVATE adamw::cuda m)
else()
  target_link_libraries(train PRIVATE adamw::cpu m)
endif()
