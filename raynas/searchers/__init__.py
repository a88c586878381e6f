"""Ask/tell searchers over the feasible paths of a space. None proposes a path twice."""
