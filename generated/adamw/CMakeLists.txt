# add_subdirectory() of this folder gives the target adamw::cpu, and adamw::cuda if CUDA is enabled.
cmake_minimum_required(VERSION 3.18)
project(adamw LANGUAGES CXX)
include("${CMAKE_CURRENT_LIST_DIR}/../_optgen_44740519/package.cmake")
optgen_package(adamw "${CMAKE_CURRENT_LIST_DIR}")

# optgen replaces this file only while it is unedited: 25e3d72980f67a13
