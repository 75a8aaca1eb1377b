"""Whole numbers, rounded up."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
