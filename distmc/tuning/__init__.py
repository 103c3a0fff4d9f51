"""Search spaces, search algorithms and the state of a hyperparameter sweep."""
