"""A rerun of a plain job reads its input files from where the first run began."""

import pytest

SOURCE = """
import pytest

class Store:
    rows = ()

    def add(self, row):
        self.rows = tuple(dict.fromkeys([*self.rows, row]))

def job(store, file):
    with file:
        for line in file:
            store.add(line)

@pytest.mark.explore(job=job)
def test_it(tmp_path):
    store, path = Store(), tmp_path / "rows"
    path.write_bytes(b"header\\n\\xe9\\r\\nb\\n")
    with open(path, {options}) as file:
        file.readline()
        job(store, {argument})
    assert store.rows == {rows!r}
"""


@pytest.mark.parametrize(
    ("options", "argument", "rows"),
    [
        ("'rb'", "file", (b"\xe9\r\n", b"b\n")),
        ("encoding='latin-1'", "file=file", ("é\n", "b\n")),
        ("encoding='latin-1', newline=''", "file", ("é\r\n", "b\n")),
    ],
)
def test_a_rerun_gets_its_input_file_anew(pytester, monkeypatch, options, argument, rows):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(SOURCE.format(options=options, argument=argument, rows=rows))

    result = pytester.runpytest("-p", "pytest_npipeline.plugin", "-p", "no:cacheprovider")

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*trials needed a rerun*"])


def test_a_rerun_gets_the_lazy_files_of_a_click_command_anew(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("""
        import click, pytest, uuid
        from unittest.mock import Mock

        @click.command()
        @click.argument("source", type=click.File(lazy=True))
        @click.argument("target", type=click.File("w"))
        @click.pass_obj
        def copy(api, source, target):
            run = uuid.uuid4()
            for line in source:
                api.check(line)
                target.write(f"{run} {line}")

        @pytest.mark.explore(job=copy.callback)
        def test_it(tmp_path):
            source, target, api = tmp_path / "source", tmp_path / "target", Mock()
            source.write_text("a\\nb\\n")
            copy.main([str(source), str(target)], standalone_mode=False, obj=api)
            run, *rest = target.read_text().split()
            assert rest == ["a", run, "b"]
        """)

    result = pytester.runpytest("-p", "pytest_npipeline.plugin", "-p", "no:cacheprovider")

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*watched: *api (2*", "*trials needed a rerun*"])
