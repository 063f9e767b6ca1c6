cmake_minimum_required(VERSION 3.25)
project(verify LANGUAGES CXX)

find_package(samebits 0.1 REQUIRED)
add_executable(verify verify.cpp)
target_link_libraries(verify PRIVATE samebits::samebits)
