"""Train, recommend, add a new user, and explain a result: `python examples/recommend.py`."""

import tempfile

import pyarrow as pa

import distmc

model = distmc.train("demo:5000", epochs=2, quiet=True)  # or a pandas, Polars or Arrow table
print(model.recommend([0, 1], top=3).to_pylist())

# Ratings passed as `history` take effect immediately, without changing the model.
history = pa.table({"user": ["new-user"] * 2, "item": [0, 1], "rating": [5, 2]})
(best,) = model.recommend(["new-user"], top=1, history=history).to_pylist()
print(best)
print(model.with_history(history).explain("new-user", best["item"], top=3).to_pylist())

with tempfile.TemporaryDirectory() as directory:
    model.save(directory)
    print(distmc.load(directory).predict(pa.table({"user": [0], "item": [7]})).to_pylist())
