# To build build/cpp/predict, in the repository's root:
# apt-get install g++ make cmake libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc
# cmake -S client/cpp -B build/cpp -DPython3_EXECUTABLE="$PWD/.venv/bin/python"
# cmake --build build/cpp
#
# For your own program, use add_subdirectory(client/cpp) and link to `tensorferry`. With
# -DTENSORFERRY_PREDICT=OFF, that needs no gRPC.
cmake_minimum_required(VERSION 3.18)
project(tensorferry LANGUAGES CXX)

option(TENSORFERRY_PREDICT "Build the predict program, which needs gRPC" ON)
set(TENSORFERRY_TORCH_DIR "" CACHE PATH "The folder with torch's include and lib; by default pip's")

set(torch_dir "${TENSORFERRY_TORCH_DIR}")
if(NOT torch_dir)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python3_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${torch_dir}/include/ATen")
  message(FATAL_ERROR "Expected torch's headers in \"${torch_dir}/include\". Set Python3_EXECUTABLE "
                      "to a Python that has torch, or TENSORFERRY_TORCH_DIR to torch's folder.")
endif()

# The header and libtorch. Link your own targets to this one.
add_library(tensorferry INTERFACE)
target_compile_features(tensorferry INTERFACE cxx_std_20)
target_include_directories(tensorferry INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
# torch ships older protobuf headers, which break generated code unless they are searched last.
# That rules out find_package(Torch).
target_compile_options(tensorferry INTERFACE
  "-idirafter${torch_dir}/include" "-idirafter${torch_dir}/include/torch/csrc/api/include")
foreach(name torch_cpu c10)
  target_link_libraries(tensorferry INTERFACE "${torch_dir}/lib/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()

if(TENSORFERRY_PREDICT)
  find_package(Protobuf REQUIRED)
  find_package(gRPC CONFIG REQUIRED)

  add_custom_command(
    OUTPUT inference.pb.cc inference.pb.h inference.grpc.pb.cc inference.grpc.pb.h
    COMMAND protobuf::protoc "-I${CMAKE_CURRENT_SOURCE_DIR}" --cpp_out=. --grpc_out=.
            "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" inference.proto
    DEPENDS inference.proto VERBATIM)
  add_executable(predict predict.cpp inference.pb.cc inference.grpc.pb.cc)
  target_include_directories(predict PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_libraries(predict PRIVATE gRPC::grpc++ protobuf::libprotobuf tensorferry)
endif()
