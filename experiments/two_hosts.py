"""Boosting across two processes on this machine, each with its own rows.

    python experiments/two_hosts.py

On a real cluster, each host runs `train` with the first host's address.
"""

import socket
import subprocess
import sys

import jax
import numpy as np

import taylorjax as tj


def train(address, rank):
    jax.distributed.initialize(address, num_processes=2, process_id=rank, coordinator_bind_address=address)
    random = np.random.default_rng(rank)
    X = random.normal(size=(3000 + 2000 * rank, 4))
    y = random.poisson(np.exp(np.sin(X[:, 0]) + X[:, 1] / 2))
    forest = tj.boost(tj.losses.poisson, X, y, rounds=50, max_depth=3)
    print(f"process {rank}, {len(X)} rows: the mean at 0 is {forest.predict_response(np.zeros(4)):.6f}")


def main():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [subprocess.Popen([sys.executable, __file__, address, str(rank)]) for rank in range(2)]
    sys.exit(any([process.wait() for process in processes]))


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else main()
