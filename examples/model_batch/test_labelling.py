import json
from collections import Counter

import pytest

pytest.importorskip("openai", minversion="3")
pytest.importorskip("httpx2")

from labelling import label_tickets, main
from model_service import ModelService, write_tickets


def labels_in(path):
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [(row["id"], row["label"]) for row in rows]


@pytest.mark.slow
@pytest.mark.explore
def test_no_fault_or_crash_loses_a_label(pipeline_harness, tmp_path):
    service, labels = ModelService(), tmp_path / "labels.jsonl"
    tickets = write_tickets(tmp_path / "tickets.csv", 2)
    parameters = {"tickets": tickets, "labels": labels, "new_client": service.new_client}

    pipeline_harness(label_tickets).with_parameters(parameters).with_checkpoint().run()

    assert labels_in(labels) == [("0", "billing"), ("1", "delivery")]


def test_a_failed_run_and_its_resume_pay_for_each_ticket_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="Paid for 120 calls"):
        main(["--credit", "120"])
    main([])
    main([])

    assert capsys.readouterr().out.splitlines() == [
        "Paid for 80 calls, and reused 120 answers",
        "Paid for 0 calls, and reused 200 answers",
    ]
    labels = Counter(label for _, label in labels_in(tmp_path / "labels.jsonl"))
    assert labels == {"billing": 67, "delivery": 67, "other": 66}
