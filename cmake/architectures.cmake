# Writes all_architectures() from the files in src/models/architectures, so that a new architecture
# is one file. A static library would drop a file that only registered itself at start-up.
function(trine_list_architectures output)
  file(GLOB files CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../src/models/architectures/*.cc)
  foreach(file IN LISTS files)
    cmake_path(GET file STEM name)
    string(APPEND declarations "Architecture ${name}();\n")
    string(APPEND calls "architectures::${name}(), ")
  endforeach()
  file(CONFIGURE OUTPUT ${output} @ONLY CONTENT [[
#include "models/architecture.h"
namespace trine {
namespace architectures {
@declarations@}
std::vector<Architecture> all_architectures() { return {@calls@}; }
}
]])
endfunction()
