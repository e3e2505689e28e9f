# add_subdirectory() of this folder gives the target adamw::cpu, and adamw::cuda if CUDA is enabled.
cmake_minimum_required(VERSION 3.18)
project(adamw LANGUAGES CXX)
include("${CMAKE_CURRENT_LIST_DIR}/../_optgen_bbd7953b/package.cmake")
optgen_package(adamw "${CMAKE_CURRENT_LIST_DIR}")

# optgen replaces this file only while it is unedited: c8b68dcfefb95e8d
