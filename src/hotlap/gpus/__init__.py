"""GPUs on a shared server: NVML, the queue, holds and launching. Never imports torch."""
