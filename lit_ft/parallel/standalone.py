"""The backend of a model that runs on one device without any trainer."""

import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_ft.parallel.backend import Backend


def backend_on(device: torch.device, compute_dtype: torch.dtype) -> Backend:
    """Return the backend of this device, which computes in bf16 or in fp32."""
    plugin = MixedPrecision("bf16-mixed", device.type) if compute_dtype == torch.bfloat16 else None
    return Backend(SingleDeviceStrategy(device, precision_plugin=plugin))
