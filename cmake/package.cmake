# Installs libsamebits.so and its headers, so that find_package(samebits) gives the target samebits::samebits.

include(CMakePackageConfigHelpers)

if(SAMEBITS_TORCH_DIR)  # the prefix is the Python package's folder
  set(library_folder .)
  set(config_folder cmake)
else()
  include(GNUInstallDirs)
  set(library_folder ${CMAKE_INSTALL_LIBDIR})
  set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/samebits)
endif()

# Programs are compiled against the structs' layout, which may change with each minor version.
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
write_basic_package_version_file(samebitsConfigVersion.cmake VERSION ${version} COMPATIBILITY SameMinorVersion)

target_compile_features(samebits INTERFACE cxx_std_17)
install(TARGETS samebits EXPORT samebits LIBRARY DESTINATION ${library_folder} INCLUDES DESTINATION include)
install(DIRECTORY csrc/include/samebits DESTINATION include)
install(EXPORT samebits NAMESPACE samebits:: FILE samebitsConfig.cmake DESTINATION ${config_folder})
install(FILES ${PROJECT_BINARY_DIR}/samebitsConfigVersion.cmake DESTINATION ${config_folder})
