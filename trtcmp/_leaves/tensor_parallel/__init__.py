"""--tensor-parallel: a graph for each rank, with a share of the weights. Start reading at sharding.py."""
