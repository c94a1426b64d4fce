"""The machinery that runs the checks: the lab, its budget, the stages and the ranking of causes."""
