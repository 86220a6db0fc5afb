from raygpu._worker.current_device import get_device as get_device
