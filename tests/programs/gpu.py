"""Cases for the probe on a GPU. They keep to the ops that the stand-in for one can launch."""

import ctypes
import sys
import threading
import time

import torch

STEPS = 6
IS_STAND_IN = "--stand-in" in sys.argv
# So many values take the device far longer than their launch takes the host.
LARGE = 1 << (23 if IS_STAND_IN else 26)


def train() -> None:
    """The first repeat has more calls, and so more launch time. The second has more device time."""
    small, weight = torch.ones(64, device="cuda"), torch.ones(64, device="cuda", requires_grad=True)
    large = torch.ones(LARGE, device="cuda")
    optimizer = torch.optim.SGD([weight], lr=1e-3, foreach=False)
    for step in range(STEPS):
        few, many, total = small * step, large * step, weight.sum()
        for _ in range(3):
            spread = many.cos()  # costly on the device
            total = total + spread[:64].mul(total).mean()
        for _ in range(8):
            total = total + few.sin().mul(total).mean()  # costly to launch
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        print(total.item())


def busy() -> None:
    """Prints for how many seconds it kept the device busy."""
    values = torch.ones(LARGE, device="cuda").cos_()
    torch.cuda.synchronize()
    started = time.perf_counter()
    while time.perf_counter() - started < 2:
        for _ in range(50):
            values.cos_()
        torch.cuda.synchronize()
    print(time.perf_counter() - started)


def overwrite(address: int, value: float) -> None:
    """Writes to the device behind torch's back."""
    runtime = None if IS_STAND_IN else f"libcudart.so.{torch.version.cuda.split('.')[0]}"
    copy, word = ctypes.CDLL(runtime).cudaMemcpyAsync, ctypes.c_size_t
    assert copy(word(address), ctypes.byref(ctypes.c_float(value)), word(4), 1, word(0)) == 0


def unseen_write() -> None:
    """By lineage `data.cos()` repeats, but the data is rewritten through its address."""
    data, total = torch.ones(1 << 16, device="cuda"), torch.zeros((), device="cuda")
    for step in range(STEPS):
        for part in range(4):
            overwrite(data.data_ptr() + 400, 4 * step + part)
            total = total + data.cos().sum()
        print(total.item())


def graph() -> None:
    """Another thread works during the capture. Only the replay reads what is copied in."""
    given, side = torch.ones(1 << 12, device="cuda"), torch.cuda.Stream()
    other, captured = torch.ones(1 << 12, device="cuda"), torch.cuda.CUDAGraph()

    def meanwhile() -> None:
        with torch.cuda.stream(side):
            other.mul_(2)

    meanwhile()
    with torch.cuda.graph(captured):
        result = given.cos() + given.cos() + given.cos()
        worker = threading.Thread(target=meanwhile)
        worker.start()
        worker.join()
    for step in range(STEPS):
        given.copy_((other + step).sin())
        captured.replay()
        print(result.sum().item())


def unseen() -> None:
    unseen_write()
    graph()


def nan() -> None:
    """The stand-in computes nothing, so the NaN is put on the device, and stays in place."""
    values = torch.ones(64, device="cuda")
    for step in range(STEPS):
        overwrite(values.data_ptr() + 20, float("nan") if step == 3 else step)
        values.mul_(2)  # the first sight
        print(values.sum().item())


def waits() -> None:
    """For the stand-in, whose stream goes on only after another thread's op. No value is a NaN."""
    hold, values = ctypes.CDLL(None).stand_in_hold, torch.ones(64, device="cuda")

    def send() -> None:
        torch.ones(4).sum()
        hold(0)

    sender = threading.Timer(0.2, send)
    hold(1)
    sender.start()
    values.mul_(2)
    sender.join()
    for _ in range(STEPS):
        arriving = values.mul_(2).to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        print(arriving.sum().item())
    torch.ones((1 << 26) + 1, device="cuda")


def upload() -> None:
    """Each step repeats an upload. Nearly all ops of the last two are on autograd's thread."""
    pinned, total = torch.ones(1000).pin_memory(), torch.zeros(1000, device="cuda")
    weight = torch.ones(64, device="cuda", requires_grad=True)

    def hook(gradient: torch.Tensor) -> None:
        for _ in range(2000 if step >= 22 else 0):
            gradient.cos()

    weight.register_hook(hook)
    optimizer = torch.optim.SGD([weight], lr=1e-3, foreach=False)
    for step in range(24):
        for _ in range(2):
            total.add_(pinned.to("cuda", non_blocking=True))
        weight.mul(step).sum().backward()
        optimizer.step()


def hidden() -> None:
    """For the stand-in. The device hides the input, and the program waits for it in many ways."""

    class Slow(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return 8

        def __getitem__(self, index: int) -> torch.Tensor:
            time.sleep(0.03)
            return torch.full((8,), float(index))

    large, constant = torch.ones(1 << 26, device="cuda"), torch.ones(1 << 20, device="cuda")
    side, total, kept = torch.cuda.Stream(), torch.zeros(8, device="cuda"), []
    for batch in torch.utils.data.DataLoader(Slow(), batch_size=None):
        for number in range(8):
            total.add_((batch + number).to("cuda"))  # a blocking upload
        for number in range(8):
            print(total.add(number).cpu()[0] > 0, file=sys.stderr)  # a download
        constant.record_stream(side)
        total.add_(constant.cos()[:8])  # the same in every step
        kept.append(torch.empty(1 << 20, pin_memory=True).copy_(batch[0]))  # pinned and kept
        large.cos_()
    torch.cuda.synchronize()


def traced() -> None:
    """For the stand-in. It launches as Triton, NCCL and a graph do, and then starts a profiler."""
    launch, word = ctypes.CDLL(None).cuLaunchKernel, ctypes.c_size_t
    rest = [1, 1, 1, 1, 1, 0, word(0), word(0), word(0)]
    values, captured = torch.ones(1 << 20, device="cuda").cos_(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        values.sin_()
    for _ in range(STEPS):
        values.cos_()
        launch(b"triton_poi_fused_all_reduce_0", 50000, *rest)  # as Triton launches
        launch(b"ncclDevKernel_AllReduce", 15000, *rest)
        captured.replay()  # a replay
        torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        values.tanh_()
        torch.cuda.synchronize()
    print(sum("tanh" in event.name for event in profiler.events()))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    # Torch aborts if Python exits while autograd's thread still tidies up after a backward pass.
    time.sleep(0.2)
