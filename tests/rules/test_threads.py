"""Another thread may write to its own tensors while the kernels come and go."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from safetrain.rules.session import Session


def has_our_kernel():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mul_.Tensor", "AutogradCPU")


def test_a_thread_inside_a_kernel_that_is_withdrawn_gets_the_right_result():
    done = threading.Event()

    def write():
        values, ones, rounds = torch.zeros(20_000), torch.ones(20_000), 0
        while not done.is_set():
            values.copy_(ones).add_(ones).mul_(3).sub_(ones)
            assert values[0] == values[-1] == 5
            rounds += 1
        return rounds

    with ThreadPoolExecutor(1) as pool:
        rounds = pool.submit(write)
        try:
            with Session() as session:
                for _ in range(100):
                    session.watch.switch(True)
                    time.sleep(0.002)
                    session.watch.switch(False)
                    session.watch._stop_intercepting()
        finally:
            done.set()
    assert rounds.result() > 0


def test_the_kernels_stay_once_another_thread_has_met_them():
    with Session() as session, ThreadPoolExecutor(1) as pool:
        session.watch.switch(True)
        session.watch.rest()
        assert not has_our_kernel()
        session.watch.switch(True)
        pool.submit(torch.ones(2).zero_).result()
        session.watch.rest()
        assert has_our_kernel()
    assert not has_our_kernel()
