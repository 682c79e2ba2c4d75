"""The direction of imports, the docs' examples, and the wheel."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part may import only those after it.
ORDER = [
    "cli", "scripts", "serve", "bench", "api", "llm", "hf", "models", "layers", "engine", "modules", "tuning",
    "guard", "backends", "graphs", "kernels", "gpus",
]  # fmt: skip
APART = ("kernels", "gpus")
SHARED = {"errors", "files", "torch_compat"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", ORDER)
def test_imports_point_one_way(part):
    home = ROOT / "src" / "hotlap"
    names = [name for path in [*(home / part).rglob("*.py"), *home.glob(f"{part}.py")] for name in imports(path)]
    allowed = SHARED | ({part} if part in APART else set(ORDER[ORDER.index(part) :]))
    assert names and {name[1] for name in names if name[0] == "hotlap"} <= allowed
    assert part != "gpus" or all(name[0] != "torch" for name in names)
    assert part not in ("layers", "engine", "kernels") or all(name[0] != "transformers" for name in names)


def test_every_part_has_its_place_in_the_order():
    parts = {path.stem for path in (ROOT / "src" / "hotlap").iterdir() if not path.name.startswith("__")}
    assert parts - {"py"} == {*ORDER, *SHARED}


def test_the_docs_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = {
        (page.parent / to).resolve() for page in pages for to in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    }
    assert [link for link in links if not link.exists()] == [] and set(pages[1:]) <= links


@pytest.mark.slow
def test_the_wheel_runs_the_main_job_from_another_folder(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "vocab_size": 9}')
    words = ["--model_id=.", "--random_weights", "--device=cpu", "--backends=eager", "--sequence_lengths=2,2"]
    code = "import hotlap.cli; print(hotlap.__file__); hotlap.cli.benchmark_main()"
    done = subprocess.run(
        [sys.executable, "-c", code, *words, "--output=report.html"],
        cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0 and done.stdout.startswith(str(site)), done.stderr
    assert "--hot" in (tmp_path / "report.html").read_text() and (site / "bin" / "benchmark-all").exists()


@pytest.mark.slow
def test_a_language_model_is_tuned_without_triton():
    code = """if True:
        import sys; sys.modules["triton"] = None
        import hotlap; from tests.models import tiny, winners
        print(winners(hotlap.tune(tiny("mixtral").cpu(), backends=["fused"], quantize="int8", batch_sizes=[1])))
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "['eager', 'eager']\n", done.stderr
