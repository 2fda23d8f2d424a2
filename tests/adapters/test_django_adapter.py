"""Django's ORM under pytest-django, in a pytest of its own, since Django's settings are global."""

import pytest
import sqlalchemy

pytestmark = pytest.mark.slow

SETTINGS = """
INSTALLED_APPS = ["shop"]
USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {{"default": {database!r}}}
"""

MODELS = """
from django.db import models

class Row(models.Model):
    name = models.CharField(max_length=20, unique=True)
"""

TESTS = """
import contextlib
import pytest
from django.db import IntegrityError, OperationalError, close_old_connections, transaction
from npipeline import ResiliencePolicyBuilder
from shop.models import Row

RETRY = ResiliencePolicyBuilder().on(OperationalError).retry(1).build()

def job(save, items="a", blocking=True, **options):
    return lambda b, context: b.connect(
        b.add_source(list(items)), b.add_sink(save, "save", blocking=blocking, **options)
    )

def names():
    return sorted(Row.objects.values_list("name", flat=True))

@pytest.fixture(autouse=True)
def seed(db):
    assert names() == []  # nothing was committed by an earlier test or trial
    Row.objects.create(name="seed")

def save_both(name):
    if not Row.objects.filter(name=name).exists():
        Row.objects.create(name=name)
        Row.objects.create(name=name.upper())

@pytest.mark.explore
@pytest.mark.parametrize("save", [save_both, transaction.atomic(save_both)], ids=["buggy", "atomic"])
def test_two_writes(pipeline_harness, save):
    pipeline_harness(job(save, policy=RETRY)).run().should_be_successful()
    assert names() == ["A", "a", "seed"]

@pytest.mark.explore
def test_a_block_with_no_savepoint(pipeline_harness):
    def save(name):
        close_old_connections()
        Row.objects.bulk_create([Row(name=name)], ignore_conflicts=True)

    pipeline_harness(job(save, policy=RETRY)).run().should_be_successful()
    assert names() == ["a", "seed"]

@pytest.mark.explore
def test_async_methods(pipeline_harness):
    async def save(name):
        await Row.objects.aget_or_create(name=name)

    pipeline_harness(job(save, blocking=False, policy=RETRY)).run().should_be_successful()
    assert names() == ["a", "seed"]

def test_calls(pipeline_harness):
    calls = pipeline_harness(job(transaction.atomic(save_both))).run().calls
    assert [call.method for call in calls] == ["execute", "execute", "execute", "commit"]

def test_threads_take_turns(pipeline_harness):
    def save(name):
        with contextlib.suppress(KeyError), transaction.atomic():
            Row.objects.create(name=name)
            if name.isupper():
                raise KeyError

    pipeline_harness(job(save, "aAbBcCdD", blocking=False, concurrency=4)).run().should_be_successful()
    assert names() == [*"abcd", "seed"]

@pytest.mark.parametrize("is_injected", [False, True])
def test_a_failed_statement_spares_the_test(pipeline_harness, is_injected):
    def save(name):
        with pytest.raises(IntegrityError) as caught:
            Row.objects.create(name="other" if is_injected else "seed")
        assert caught.value.__cause__
        Row.objects.create(name=name)

    harness = pipeline_harness(job(save))
    if is_injected:
        harness = harness.with_fault("sql.execute", call=0, error=IntegrityError)
    harness.run().should_be_successful()
    assert names() == ["a", "seed"]

def test_on_the_loop(pipeline_harness):
    assert "blocking=True" in str(pipeline_harness(job(save_both, blocking=False)).run().error)
"""


@pytest.fixture(params=["sqlite3", "postgresql"])
def database(request):
    settings = {"ENGINE": f"django.db.backends.{request.param}"}
    if request.param == "sqlite3":
        return settings | {"NAME": ":memory:"}
    url = sqlalchemy.make_url(request.getfixturevalue("postgres_url"))
    return settings | {
        "NAME": url.database,
        "USER": url.username,
        "PASSWORD": url.password,
        "HOST": url.host,
        "PORT": url.port,
        "TEST": {"NAME": url.query["application_name"]},
    }


def test_the_orm_inside_the_transaction_of_pytest_django(pytester, database, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    files = {"shop/__init__": "", "shop/models": MODELS, "test_shop": TESTS}
    pytester.makepyfile(settings=SETTINGS.format(database=database), **files)
    plugins = ["-p", "pytest_django.plugin", "-p", "pytest_npipeline.plugin"]
    result = pytester.runpytest_subprocess(*plugins, "--ds=settings", "-Werror", "-rf")
    result.assert_outcomes(failed=1, passed=8)
    result.stdout.fnmatch_lines(['*inject_fault("sql.execute"*', "FAILED *buggy*"])
