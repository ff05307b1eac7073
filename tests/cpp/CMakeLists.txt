cmake_minimum_required(VERSION 3.18)
project(tensorferry_tests LANGUAGES CXX)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
add_compile_options(-Wall -Wextra -Werror)
# Most of the build's time goes into torch's and protobuf's headers. So read them once for each
# program, and let GCC collect no garbage below 1 GiB.
set(CMAKE_UNITY_BUILD ON)
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1048576>)
add_subdirectory(../../client/cpp client)

# The assertions catch what AddressSanitizer cannot: a read past a view's end, inside the message.
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_executable(codec codec.cpp)
target_compile_options(codec PRIVATE ${sanitizers} -g1 -D_GLIBCXX_ASSERTIONS)
target_link_options(codec PRIVATE ${sanitizers})
target_link_libraries(codec PRIVATE tensorferry)

find_package(Protobuf REQUIRED)
protobuf_generate_cpp(table_source table_header embeddings.proto)
add_executable(embeddings embeddings.cpp ${table_source})
target_include_directories(embeddings PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(embeddings PRIVATE protobuf::libprotobuf tensorferry)
