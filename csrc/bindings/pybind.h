// pybind11, for what is not an operator. The copy bundled with torch 2.10 to 2.12 refuses to
// compile under TORCH_TARGET_VERSION, although it uses nothing of torch.
#pragma once

#pragma push_macro("TORCH_TARGET_VERSION")
#undef TORCH_TARGET_VERSION
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#pragma pop_macro("TORCH_TARGET_VERSION")
