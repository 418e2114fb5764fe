"""The subgroups that a run's results are given by. They are fixed, so that no text of a hospital's names one."""

from bisect import bisect_right

SUBGROUPS = {
    "sex": ("female", "male"),
    "age": ("under 18", "18 to 39", "40 to 64", "65 and over"),
    "view": ("PA", "AP"),
}
OTHER = -1  # or unknown

AGE_LIMITS = (18, 40, 65)


def subgroups_of(sex: str, age: float | None, view: str) -> tuple[int, int, int]:
    """A film's place in each list of `SUBGROUPS`. Views such as "AP supine" count as AP."""
    sexes, views = SUBGROUPS["sex"], SUBGROUPS["view"]
    return (
        sexes.index(sex) if sex in sexes else OTHER,
        OTHER if age is None else bisect_right(AGE_LIMITS, age),
        views.index(view[:2]) if view[:2] in views else OTHER,
    )
