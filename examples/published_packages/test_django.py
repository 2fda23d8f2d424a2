"""Django's `loaddata` command loads two rows, inside the transaction of pytest-django."""

import json

import pytest
from django.contrib.auth.models import Group
from django.core.management import call_command


@pytest.mark.explore(job="django.core.management.commands.loaddata.Command.handle")
def test_every_row_is_loaded(db, tmp_path):
    names = ["buyers", "sellers"]
    rows = [{"model": "auth.group", "pk": n, "fields": {"name": names[n - 1]}} for n in (1, 2)]
    (tmp_path / "groups.json").write_text(json.dumps(rows))

    call_command("loaddata", tmp_path / "groups.json", verbosity=0)

    assert sorted(Group.objects.values_list("name", flat=True)) == names
