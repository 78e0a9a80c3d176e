"""What a Program's pickle opens as: an object that is called like a TinyJit. The pickle holds this text."""

import functools
import threading
from typing import Any

import numpy as np

from .binding import READS_IN_PLACE, Instance, ProgramFile, aligned_bytes
from .tensor_bridge import TensorBridge


def unpickled(data: Any) -> Any:
    """Returns a dict, by label, if the artifact has entries or lists of sizes."""
    given = np.frombuffer(data, np.uint8)
    (memory := aligned_bytes(given.size))[:] = given
    file = ProgramFile(memory)
    if any(own["has_ranges"] for own in file.header["variants"]):
        raise ValueError("this model has ranges of sizes, which a JIT's call cannot say. Use scons_tinygrad.load")
    bridge = TensorBridge()
    if file.device != "CL":
        # This makes tinygrad's CUDA context the current one, which the runtime then takes for its own.
        bridge.open(file.device).synchronize()
    instance, lock, variants = Instance(file, threads=1), threading.Lock(), file.header["variants"]
    jits = {
        own["label"]: ProgramJit(instance, number, own, bridge, lock, file.device)
        for number, own in enumerate(variants)
    }
    return jits.get("", jits)


class ProgramJit:
    """`variant` is from the file's header, and holds a CallForm of program/call_form.py.

    tinygrad cannot reach the memory of our OpenCL context, so there each call's results are copied into new Tensors.
    """

    def __init__(self, instance: Instance, number: int, variant: Any, bridge: Any, lock: Any, device: str) -> None:
        self._instance, self._number, self._bridge, self._lock = instance, number, bridge, lock
        self._form = variant["call_form"]
        self._device, self._given = device, instance.new_pointers()
        self._input_ports, self._ports = variant["inputs"], variant["outputs"]
        self._returned = None if device == "CL" else self._results()

    def _results(self) -> Any:
        form, results = self._form, {name: self._result(name) for name in self._form["shown"]}
        if form["call"] == "returns" and len(results) == 1:
            return results[form["shown"][0]]
        return results if form["call"] == "returns" and form["by_keyword"] else tuple(results.values())

    def _result(self, name: str) -> Any:
        shape, dtype, device = self._form["outputs"][name]
        address = self._instance.memory(self._ports[name])
        if self._device == "CL":
            return self._bridge.from_numpy(self._instance.read(address, tuple(shape), dtype), device)
        return self._bridge.over(address, tuple(shape), dtype, self._device, self._instance)

    @functools.cached_property
    def captured(self) -> Any:
        """September's daemon compiles the kernels in this anew. It is a real one of this tinygrad's, with no kernel."""
        from tinygrad import TinyJit

        device = next(iter(self._form["outputs"].values()))[2]
        copying = TinyJit(lambda tensor: tensor.to(device).realize())
        for _ in range(2):
            copying(self._bridge.from_numpy(np.zeros(2, np.float32), "NPY"))
        return copying.captured

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        form = self._form
        targets = dict(named.pop("output_buffers", ())) if form["call"] == "fills" else {}
        inputs = named if form["by_keyword"] else dict(zip(form["inputs"], positional))
        if len(positional) + len(named) != len(form["inputs"]) or inputs.keys() != form["inputs"].keys():
            how = "by keyword" if form["by_keyword"] else "in this order"
            raise TypeError(f"give the inputs {', '.join(form['inputs'])}, {how}")
        if form["call"] == "fills" and targets.keys() != form["outputs"].keys():
            raise TypeError(f"give output_buffers, with {', '.join(form['outputs'])}")
        if form["call"] == "updates":
            targets = {output: inputs[name] for name, output in form["state"].items()}
        with self._lock:
            self._step(inputs, targets)
            if form["call"] == "fills":
                return None
            return self._results() if self._returned is None else self._returned

    def _step(self, inputs: dict[str, Any], targets: dict[str, Any]) -> None:
        instance, bridge, copies, undelivered = self._instance, self._bridge, [], {}
        for name, described in self._form["inputs"].items():
            if (address := self._address_of(name, inputs[name], described)) is None:
                copies.append(bridge.to_numpy(inputs[name]).astype(_computed_type(described[1]), copy=False))
                address = copies[-1].ctypes.data
            self._given[self._input_ports[name]] = address
        for name, tensor in targets.items():
            self._given[self._ports[name]] = address = self._address_of(name, tensor, self._form["outputs"][name])
            if address is None:
                undelivered[name] = tensor
        self._wait_for(self._device, *(tensor.device for tensor in (*inputs.values(), *targets.values())))
        instance.check(instance.step(self._number, self._given, READS_IN_PLACE))
        for name, tensor in undelivered.items():
            shape, dtype, _ = self._form["outputs"][name]
            result = instance.read(instance.memory(self._ports[name]), tuple(shape), _computed_type(dtype))
            self._deliver(result.astype(dtype), tensor)

    def _wait_for(self, *devices: str) -> None:
        for device in {"CPU", "CUDA"}.intersection(devices):
            self._bridge.synchronize(device)

    def _deliver(self, result: np.ndarray, tensor: Any) -> None:
        if address := self._reachable_address(tensor):
            self._wait_for(tensor.device)  # finding the address may have queued the kernel that first fills it
            self._instance.write(address, result)
        else:
            self._bridge.assign(tensor, result)

    def _reachable_address(self, tensor: Any) -> int | None:
        return self._bridge.address_of(tensor) if tensor.device in ("CPU", "NPY", self._device) else None

    def _address_of(self, name: str, tensor: Any, described: Any) -> int | None:
        """Returns None if the kernels cannot use the Tensor where it is."""
        shape, dtype, _ = self._bridge.describe(tensor)
        if (shape, dtype) != (tuple(described[0]), described[1]):
            raise ValueError(f"{name!r} is {dtype} {shape}, and should be {described[1]} {tuple(described[0])}")
        return self._reachable_address(tensor) if dtype == _computed_type(dtype) else None


def _computed_type(given: str) -> str:
    return "float32" if given == "float16" else given
