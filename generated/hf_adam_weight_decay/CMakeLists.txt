# add_subdirectory() of this folder gives the target hf_adam_weight_decay::cpu, and hf_adam_weight_decay::cuda if CUDA is enabled.
cmake_minimum_required(VERSION 3.18)
project(hf_adam_weight_decay LANGUAGES CXX)
include("${CMAKE_CURRENT_LIST_DIR}/../_optgen_bbd7953b/package.cmake")
optgen_package(hf_adam_weight_decay "${CMAKE_CURRENT_LIST_DIR}")

# optgen replaces this file only while it is unedited: 1b44bbb145e35b04
