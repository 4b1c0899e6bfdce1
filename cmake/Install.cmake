# The program finds its module in ../lib from wherever it lies, so an installation can be moved.
install(TARGETS megalith DESTINATION bin)
if(TARGET megalith_cuda)
  # Keeps the way to the toolkit that it was built with. LD_LIBRARY_PATH goes before that.
  # The build tree's copy gets the same path. CMake would otherwise pad it with an empty entry, which
  # the loader takes for the current folder.
  set_target_properties(megalith_cuda PROPERTIES
    INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS megalith_cuda DESTINATION lib)
endif()

install(FILES README.md CHANGELOG.md CONTRIBUTING.md LICENSE NOTICE DESTINATION share/doc/megalith)
install(DIRECTORY docs examples DESTINATION share/doc/megalith USE_SOURCE_PERMISSIONS)

set(completion packaging/completion/megalith)
install(FILES ${completion}.bash DESTINATION share/bash-completion/completions RENAME megalith)
install(FILES ${completion}.zsh DESTINATION share/zsh/site-functions RENAME _megalith)
install(FILES ${completion}.fish DESTINATION share/fish/vendor_completions.d)
