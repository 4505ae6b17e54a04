add_library(treefold_inspect STATIC
  partings.cpp
  prefix_tree.cpp
)
