"""From an ATen graph to a plan. `driver` walks the graph; `ops/` has a file per op family."""
