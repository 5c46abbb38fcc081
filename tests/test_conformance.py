"""The acceptance cases, through every subject that needs no compiler."""

from pathlib import Path

import pytest

from tests.conformance import judge

CASES = {
    name: build
    for path in sorted(Path(judge.__file__).parent.glob("cases_*.py"))
    for name, build in judge.load_cases(path).items()
}
# An ExportedProgram cannot state arguments that share written memory, nor changes to or around an argument.
EXPORT_DECLINES = {
    "as_strided_writes_outside_the_input",
    "inputs_overlap_only_on_second_call",
    "output_is_view_of_offset_alias",
    "inputs_of_two_dtypes_share_a_pool",
    "input_unsqueezed_through_contiguous",
    "data_assignment_leaves_old_views_behind",
    "subclass_part_is_also_an_input",
}


@pytest.mark.parametrize("subject", ["functionalize", "capture", "pure", "pure-no-views", "export"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, subject):
    verdict, why = judge.judge(CASES[name], subject, may_raise=name.endswith("_raises"))
    assert verdict == ("declined" if subject == "export" and name in EXPORT_DECLINES else "ok"), why
