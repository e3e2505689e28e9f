# add_subdirectory() of this folder gives the target adamw::cpu, and adamw::cuda if CUDA is enabled.
cmake_minimum_required(VERSION 3.18)
project(adamw LANGUAGES CXX)
include("${CMAKE_CURRENT_LIST_DIR}/../_optgen_7cff8887/package.cmake")
optgen_package(adamw "${CMAKE_CURRENT_LIST_DIR}")

# optgen replaces this file only while it is unedited: d45df2506e4cea86
