"""What an NVIDIA chip has."""


def have_tensorcore(compute_version: str) -> bool:
    """For a `Device.compute_version`, such as "8.0"."""
    return int(compute_version.partition(".")[0]) >= 7
