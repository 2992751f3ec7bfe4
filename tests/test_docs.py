"""The examples in the manual run, and its API page has the real signatures."""

import inspect
import re
from pathlib import Path

import pytest

import jax_mla

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.filterwarnings("ignore:jax_mla is using its slower portable path")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)
    assert "jax_mla" in names


def test_the_api_page_has_every_signature():
    def plain(function):
        signature = inspect.signature(function)
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return str(signature.replace(parameters=parameters, return_annotation=signature.empty)).replace(
            "'", '"'
        )

    page = (ROOT / "docs/api.md").read_text().split("## `jax_mla.nnx`")[0]
    listed = re.sub(r"\n +", " ", "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))).splitlines()
    functions = {
        getattr(jax_mla, name) for name in jax_mla.__all__ if name.islower() and name != "__version__"
    }
    assert sorted(listed) == sorted(function.__name__ + plain(function) for function in functions)
