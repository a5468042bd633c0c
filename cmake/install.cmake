include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

foreach(library rapt rapt_static)
  target_include_directories(${library} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/rapt)
file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/rapt.pc.in rapt.pc @ONLY)
write_basic_package_version_file(rapt-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS rapt rapt_static EXPORT rapt)
install(FILES include/rapt.h TYPE INCLUDE)
install(EXPORT rapt NAMESPACE rapt:: FILE rapt-config.cmake DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/rapt-config-version.cmake DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/rapt.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
