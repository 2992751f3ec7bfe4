"""The sources that a tuning variant is built from."""

import pytest

from tools.variants import Recipe


@pytest.fixture
def csrc(tmp_path):
    (tmp_path / "uses.cuh").write_text("int stages = STAGES;\n")
    (tmp_path / "other.cuh").write_text("int most = MOST_STAGES;\n")
    return tmp_path


def test_a_macro_changes_only_the_files_that_use_it(csrc):
    files = Recipe.parse(f"deep='{csrc}' -DSTAGES=3").files()
    assert {name: data for name, data in files.items() if name.startswith("csrc/")} == {
        "csrc/uses.cuh": b"#define STAGES 3\n#line 1\nint stages = STAGES;\n",
        "csrc/other.cuh": b"int most = MOST_STAGES;\n",
    }
    assert {"CMakeLists.txt", "jax_mla/__init__.py"} <= files.keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [("a='{}' -DSTAGE=3", "No source uses the macro STAGE"), ("a-b", "Write NAME"), ("a=x y", "Write NAME")],
)
def test_mistakes_are_refused(csrc, text, message):
    with pytest.raises(SystemExit, match=message):
        Recipe.parse(text.format(csrc)).files()
