"""Rank 0 maps over a pool of processes, which import this file again unless they are forked.

Run: python3 mpi_pool.py SIZE fork|spawn|forkserver
"""

import multiprocessing
import sys

from mpi4py import MPI


def square(number: int) -> int:
    return number * number


def main() -> None:
    world = MPI.COMM_WORLD
    assert world.size == int(sys.argv[1])
    if world.rank == 0:
        with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
            assert pool.map(square, range(4)) == [0, 1, 4, 9]
    assert world.allreduce(1) == world.size
    if world.rank == 0:
        print("ok pool")


if __name__ == "__main__":
    main()
