"""Running a search: a plan is made for the workers, and the stages of its method run in turn."""
