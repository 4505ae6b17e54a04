add_library(treefold_forest STATIC
  backward_plan.cpp
  forest.cpp
  forward_plan.cpp
  mask.cpp
  pack.cpp
  padded_batch.cpp
  pieces.cpp
  table.cpp
)
