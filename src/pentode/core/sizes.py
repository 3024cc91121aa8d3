"""Integer arithmetic on sizes."""


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
