# After add_subdirectory(THIS_FOLDER), link the target NAME, or NAME::shared, for any of the names below.
cmake_minimum_required(VERSION 3.11...3.25)
project(exported_models LANGUAGES C)
find_package(Threads REQUIRED)

foreach(name IN ITEMS @NAMES@)
    add_library(${name}::static STATIC IMPORTED GLOBAL)
    set_target_properties(${name}::static PROPERTIES
        IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib${name}.a"
        INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
        INTERFACE_LINK_LIBRARIES "m;${CMAKE_THREAD_LIBS_INIT}")
    add_library(${name}::shared SHARED IMPORTED GLOBAL)
    set_target_properties(${name}::shared PROPERTIES
        IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib${name}.so"
        IMPORTED_SONAME "lib${name}.so"
        INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
    add_library(${name} ALIAS ${name}::static)
endforeach()
