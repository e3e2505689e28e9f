"""The C++ and CUDA backends, which share their tables, their launch plan and every generated pass."""
