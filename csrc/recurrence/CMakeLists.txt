add_library(treefold_recurrence STATIC gpu/plan.cpp stretches.cpp)
target_link_libraries(treefold_recurrence PUBLIC treefold_forest)
