# add_model_library(NAME [SHARED] MODEL [KEYWORD VALUE...]...) makes the library target NAME, with the header NAME.h.
# The keywords are the arguments of the builder ModelLibrary, in capitals. DEPENDS names files that the build makes.

if(CMAKE_VERSION VERSION_LESS 3.16)
  set(SconsTinygrad_FOUND FALSE)
  set(SconsTinygrad_NOT_FOUND_MESSAGE "scons-tinygrad needs CMake 3.16 or later.")
  return()
endif()
cmake_policy(PUSH)
cmake_policy(VERSION 3.16...3.25)

# The command of the Python environment that holds this file comes first, so that environment need not be active.
# The second hint is for a checkout.
find_program(SconsTinygrad_EXECUTABLE scons-tinygrad NO_CMAKE_FIND_ROOT_PATH
  HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../../../../bin" "${CMAKE_CURRENT_LIST_DIR}/../../../../.venv/bin")
if(NOT SconsTinygrad_EXECUTABLE)
  set(SconsTinygrad_FOUND FALSE)
  set(SconsTinygrad_NOT_FOUND_MESSAGE "The command scons-tinygrad is not on PATH. Name it in SconsTinygrad_EXECUTABLE.")
endif()

function(add_model_library name)
  if(NOT name MATCHES "^[A-Za-z0-9_][A-Za-z0-9_+-]*$")
    message(FATAL_ERROR "add_model_library: '${name}' cannot name a target. Give a name first, and then the model.")
  endif()
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  if("C" IN_LIST languages)
    set(language C)
  elseif("CXX" IN_LIST languages)
    set(language CXX)
  else()
    message(FATAL_ERROR "add_model_library: the project has no language. Name C or CXX in project().")
  endif()

  set(kind STATIC)
  set(words)
  set(generated)
  set(group words)
  foreach(word IN LISTS ARGN)
    if(word MATCHES "^(STATIC|SHARED)$")
      set(kind ${word})
      set(group words)
    elseif(word STREQUAL "DEPENDS")
      set(group generated)
    else()
      if(word MATCHES "^[A-Z_]+$" AND NOT TARGET ${word})
        set(group words)
      endif()
      list(APPEND ${group} "${word}")
    endif()
  endforeach()

  set(processor "${CMAKE_SYSTEM_PROCESSOR}")
  set(cross)
  if(CMAKE_CROSSCOMPILING)
    set(cross --cross)
  endif()
  if(APPLE AND CMAKE_OSX_ARCHITECTURES AND NOT CMAKE_OSX_ARCHITECTURES STREQUAL processor)
    string(REPLACE ";" " and " processor "${CMAKE_OSX_ARCHITECTURES}")
    set(cross --cross)
  endif()

  # This step runs in every build. Only SCons knows all that a model depends on, such as its external data and the
  # files in a folder of frames, and it leaves the object and the header alone unless one of those has changed.
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}.model")
  set(object "${folder}/${name}.o")
  set(header "${folder}/include/${name}.h")
  file(MAKE_DIRECTORY "${folder}/include")
  add_custom_target(${name}_check
    COMMAND "${SconsTinygrad_EXECUTABLE}" cmake-step ${cross} "--system=${CMAKE_SYSTEM_NAME}" "--processor=${processor}"
      "--flags=${CMAKE_C_COMPILER_ARG1} ${CMAKE_CXX_COMPILER_ARG1} ${CMAKE_C_FLAGS} ${CMAKE_CXX_FLAGS}"
      -- ${name} "${CMAKE_CURRENT_SOURCE_DIR}" "${folder}" ${words}
    DEPENDS ${generated}
    BYPRODUCTS "${object}" "${header}"
    COMMENT "Checking the model ${name}"
    VERBATIM)

  include(GNUInstallDirs)
  add_library(${name} ${kind} "${object}")
  add_dependencies(${name} ${name}_check)
  set_source_files_properties("${object}" PROPERTIES EXTERNAL_OBJECT TRUE GENERATED TRUE)
  set_target_properties(${name} PROPERTIES
    LINKER_LANGUAGE ${language} PUBLIC_HEADER "${header}" MODEL_FOLDER "${folder}/model")
  target_include_directories(${name} INTERFACE
    "$<BUILD_INTERFACE:${folder}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  # Plain names, so that whoever imports the exported target needs no find_package(Threads).
  target_link_libraries(${name} PUBLIC pthread ${CMAKE_DL_LIBS})
endfunction()

cmake_policy(POP)
