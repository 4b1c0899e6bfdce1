cmake_minimum_required(VERSION 3.22)

# Writes the checkout's commit into OUTPUT, and touches the file only when the commit changes.
execute_process(COMMAND git describe --always --dirty --abbrev=12 WORKING_DIRECTORY ${SOURCE}
                OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit)
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT "#define MEGALITH_COMMIT \"@commit@\"\n" @ONLY)
