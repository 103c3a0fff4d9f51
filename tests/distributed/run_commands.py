"""Runs distmc commands from stdin as one Ray job, so they share imports and worker processes.

A line is a JSON list: the working directory, then the arguments. Every inference job counts as
large, and is split into small tasks; so is the preparation of 20,000 ratings.
"""

import copyreg
import json
import os
import sys
import traceback

from distmc.cli import main
from distmc.distributed.cluster import connect
from distmc.graph.csr import Graph
from distmc.inference import engine
from distmc.pipeline import batch_inference, dataset_predictor, prepare
from distmc.storage import exchange

dataset_predictor.MIN_CLUSTER_PAIRS = dataset_predictor.MIN_CLUSTER_PAIRS_WITHOUT_SUBGRAPHS = 1
batch_inference.MIN_CLUSTER_PAIRS = batch_inference.MIN_CLUSTER_USERS = 1
dataset_predictor.TASK_ROWS = batch_inference.TASK_ROWS = int(sys.argv[1])
engine.USERS_PER_CHUNK = 16
prepare.MIN_CLUSTER_BYTES, exchange.PARTITION_ROWS = 150_000, 8000


def reduce_graph(graph):
    print("pickled a Graph")
    return Graph, tuple(graph)


copyreg.pickle(Graph, reduce_graph)
with connect():
    for line in sys.stdin:
        directory, *sys.argv[1:] = json.loads(line)
        os.chdir(directory)
        try:
            main()
        except SystemExit as error:
            print(f"exit status {error.code}")
        except Exception:
            print(f"{traceback.format_exc()}exit status 1")
