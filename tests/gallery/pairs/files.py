"""A file that a failed run leaves behind misleads the next one."""

import pytest
from gallery_kit import RETRY, Table, for_each


class Remote:
    def download(self, name):
        yield f"{name} starts, "
        yield f"{name} ends"


@pytest.mark.explore
def test_half_a_file_is_taken_for_a_whole_one(pipeline_harness, tmp_path, fixed):
    """The download goes straight to its real name, and files that exist are passed over."""
    remote = Remote()

    def mirror(name):
        target = tmp_path / name
        if target.exists():
            return
        draft = target.with_suffix(".part") if fixed else target
        with draft.open("w") as file:
            file.writelines(remote.download(name))
        draft.replace(target)

    job = for_each(["a", "b"], mirror, policy=RETRY)
    pipeline_harness(job).with_dependency(remote).run().should_lose_nothing()
    assert [(tmp_path / name).read_text() for name in "ab"] == [
        "a starts, a ends",
        "b starts, b ends",
    ]


@pytest.mark.explore
def test_a_file_is_archived_before_it_is_loaded(pipeline_harness, tmp_path, fixed):
    """The reader moves each file out of the inbox as soon as it has read it."""
    table = Table()
    for name in "ab":
        (tmp_path / f"{name}.new").write_text(name)

    def archive(name, fate=None):
        (tmp_path / f"{name}.new").rename(tmp_path / f"{name}.done")

    def inbox():
        for path in sorted(tmp_path.glob("*.new")):
            name = path.read_text()
            if not fixed:
                archive(name)
            yield name

    def load(builder, context):
        source = builder.add_source(inbox, on_settled=archive if fixed else None)
        builder.connect(source, builder.add_sink(table.put, policy=RETRY))

    pipeline_harness(load).with_dependency(table).run().should_be_successful()
    assert sorted(table.rows) == ["a", "b"]


@pytest.mark.explore
def test_a_rerun_appends_to_the_failed_runs_report(pipeline_harness, tmp_path, fixed):
    """The report is opened for appending, and the job starts from the top."""
    names, report = Table({1: "ann", 2: "bob"}), tmp_path / "report.txt"

    class Report:
        def __enter__(self):
            self.file = report.open("w" if fixed else "a")
            return self

        def __call__(self, user):
            print(names.get(user), file=self.file)

        def __exit__(self, *error):
            self.file.close()

    job = for_each([1, 2], Report(), policy=RETRY)
    pipeline_harness(job).with_dependency(names).run().should_be_successful()
    assert report.read_text().split() == ["ann", "bob"]
