# The program finds its module in ../lib from wherever it lies, so an installation can be moved.
install(TARGETS megalith DESTINATION bin)
if(TARGET megalith_cuda)
  install(TARGETS megalith_cuda DESTINATION lib)
endif()

install(FILES README.md CHANGELOG.md CONTRIBUTING.md LICENSE NOTICE DESTINATION share/doc/megalith)
install(DIRECTORY docs examples DESTINATION share/doc/megalith USE_SOURCE_PERMISSIONS)

set(completion packaging/completion/megalith)
install(FILES ${completion}.bash DESTINATION share/bash-completion/completions RENAME megalith)
install(FILES ${completion}.zsh DESTINATION share/zsh/site-functions RENAME _megalith)
install(FILES ${completion}.fish DESTINATION share/fish/vendor_completions.d)
