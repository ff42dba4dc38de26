"""Arithmetic on sizes."""


def round_up(n: int, multiple: int) -> int:
    return n + -n % multiple
