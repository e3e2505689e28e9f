# add_subdirectory() of this folder gives the target tpu_ftrl::cpu, and tpu_ftrl::cuda if CUDA is enabled.
cmake_minimum_required(VERSION 3.18)
project(tpu_ftrl LANGUAGES CXX)
include("${CMAKE_CURRENT_LIST_DIR}/../_optgen_665e968f/package.cmake")
optgen_package(tpu_ftrl "${CMAKE_CURRENT_LIST_DIR}")

# optgen replaces this file only while it is unedited: 402b2ceb84d09509
