"""--tasks: lm-evaluation-harness."""

import json
import math
import shutil

import pytest
import yaml
from helpers import LLAMA, ROOT, saved, summary
from tiny_base import write_jsonl

from utils.build import tokenizer_from_state

TEXT = " ".join((ROOT / "data/train.txt").read_text().split())


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """One task of each kind, with its data on the disk."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    (tmp_path / "tasks").mkdir()
    documents = [
        {"text": TEXT[i : i + 7 * n], "question": TEXT[i : i + n], "choices": [TEXT[i + n : i + n + 9], "the", "z q"]}
        for i, n in zip(range(0, 700, 100), (0, 3, 10, 40, 90, 150, 200), strict=True)
    ]
    documents[0]["text"] = "a"
    write_jsonl(tmp_path / "tasks/data.jsonl", documents)
    common = {"dataset_path": "json", "test_split": "test"}
    common["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "tasks/data.jsonl")}}
    kinds = {
        "choose": ("multiple_choice", "{{question}}", 0, ["acc", "acc_norm"]),
        "roll": ("loglikelihood_rolling", "", "{{text}}", ["bits_per_byte"]),
        "write": ("generate_until", "Q: {{question}}", "{{choices[0]}}", ["exact_match"]),
    }
    for name, (kind, text, target, metrics) in kinds.items():
        task = common | {"task": name, "output_type": kind, "doc_to_text": text, "doc_to_target": target}
        task["metric_list"] = [{"metric": metric} for metric in metrics]
        task |= {"doc_to_choice": "{{choices}}"} if name == "choose" else {}
        task |= {"generation_kwargs": {"until": ["t "], "max_gen_toks": 6}} if name == "write" else {}
        (tmp_path / f"tasks/{name}.yaml").write_text(yaml.safe_dump(task))
    return "--tasks=choose,roll,write", "--tasks_dir=tasks"


# Each answer of ours is noted, and then the harness runs its own back end on the export.
BESIDE_HF = """
import json, lm_eval.evaluator, lm_eval.loggers.utils
lm_eval.evaluator.add_env_info = lambda results: None
evaluate = lm_eval.evaluator.simple_evaluate

def both(ours, **settings):
    settings["log_samples"] = True
    found = [evaluate(ours, **settings), evaluate("hf", "pretrained=export,dtype=float32", device="cpu", **settings)]
    samples = [side["samples"] for side in found]
    answers = [{task: [doc["filtered_resps"] for doc in side[task]] for task in side} for side in samples]
    json.dump([*answers, found[1]["results"]], open("answers.json", "w"))
    return found[0]

lm_eval.evaluator.simple_evaluate = both
"""


@pytest.mark.parametrize("kind", ["llama", "lora"])
def test_a_transformers_model_scores_as_its_export_does_in_the_hf_back_end(run, tmp_path, job, tasks, kind):
    run("a", base=job if kind == "lora" else LLAMA | {"bpe": True, "vocab_size": 300, "ema": 0.5, "max_positions": 32})
    run.command("--init_from=a", "--export=export")
    run.command("--init_from=a", "--eval", *tasks, "--logdir=judged", edit=BESIDE_HF)
    ours, theirs, results = json.loads((tmp_path / "answers.json").read_text())
    assert ours["write"] == theirs["write"] and any(text for (text,) in ours["write"])
    assert sum(ours["roll"], []) == pytest.approx(sum(theirs["roll"], []), rel=1e-5)
    for a, b in zip(sum(ours["choose"], []), sum(theirs["choose"], []), strict=True):
        assert a == [pytest.approx(b[0], rel=1e-5), b[1]]

    written = json.loads((tmp_path / "judged/tasks.json").read_text())
    assert written == summary(tmp_path / "judged")["tasks"] and "valid_loss" not in summary(tmp_path / "judged")
    for task, metric in (("choose", "acc"), ("choose", "acc_norm"), ("roll", "bits_per_byte")):
        assert written[task][metric] == pytest.approx(results[task][f"{metric},none"], rel=1e-5)


NO_ENVIRONMENT = "import lm_eval.evaluator; lm_eval.evaluator.add_env_info = lambda results: None"  # it takes a second


def test_transformer_xl_reads_a_task_with_its_memory_as_eval_reads_a_text(run, tmp_path, tasks):
    shutil.copytree(ROOT / "data", tmp_path / "gone")
    run("a", data="gone", init_std=0.3)
    (tmp_path / "gone").rename(tmp_path / "data")
    shutil.copy(ROOT / "docs/examples/tasks/my_text.yaml", tmp_path / "tasks")
    write_jsonl(tmp_path / "tasks/data.jsonl", [{"text": TEXT[:300], "question": "The", "choices": ["a", "b"]}])
    (tmp_path / "text.txt").write_text("\n" + TEXT[:300])  # what a text without context follows

    def bits(*more):
        run.command("--logdir=a", "--eval", tasks[1], *more, edit=NO_ENVIRONMENT)
        return json.loads((tmp_path / "a/tasks.json").read_text())["roll"]["bits_per_byte"]

    with_memory = bits(f"{tasks[0]},my_text", "--data=text.txt", "--batch_size=1")
    scores = json.loads((tmp_path / "a/evaluations.jsonl").read_text())
    assert with_memory == pytest.approx(scores["valid_loss"] / math.log(2), rel=1e-6)
    assert bits("--tasks=roll", "--eval_mem_len=0") != pytest.approx(with_memory, rel=1e-4)


SCORED_TOKENS = """
import json, types, lm_eval.evaluator
from utils.commands import harness

def ask(model, **_):
    before(model, "_loglikelihood_tokens", lambda requests: print(json.dumps([pair for _, *pair in requests])))
    for answers in (["e", "q"], [" sea"], [""]):
        model.loglikelihood([types.SimpleNamespace(args=("in th", answer)) for answer in answers])

lm_eval.evaluator.simple_evaluate = ask
"""


def test_an_answer_that_joins_its_questions_last_token_is_scored_from_that_token(run, tmp_path, tasks):
    run("a", bpe=True, vocab_size=400, max_steps=1)
    done = run.command("--init_from=a", "--eval", *tasks, "--logdir=judged", edit=SCORED_TOKENS, code=2)
    decode = tokenizer_from_state(saved(tmp_path / "a")["tokenizer"]).decode
    asked = [json.loads(line) for line in done.out.splitlines() if line.startswith("[[")]
    texts = [[tuple(map(decode, pair)) for pair in requests] for requests in asked]
    assert texts == [[("in", " the"), ("in", " thq")], [("in th", " sea")]]
    assert "has no token to score" in done.err


def test_a_task_that_cannot_run_is_refused_and_leaves_nothing(run, tmp_path, tasks):
    run("a", max_steps=1)
    judge = "--init_from=a", "--eval", "--logdir=judged"
    assert "is not a folder" in run.command(*judge, "--tasks=roll", "--tasks_dir=nowhere", code=2).err
    missing = "import sys; sys.modules['lm_eval.tasks'] = None"
    assert "pip install '.[tasks]'" in run.command(*judge, *tasks, code=2, edit=missing).err
    only_ours = """
import lm_eval.tasks
index = lm_eval.tasks.TaskManager
lm_eval.tasks.TaskManager = lambda **settings: index(**settings | {"include_defaults": False})
"""
    assert "there is no task rol" in run.command(*judge, "--tasks=rol", tasks[1], code=2, edit=only_ours).err
    (tmp_path / "tasks/data.jsonl").unlink()
    assert "data.jsonl" in run.command(*judge, *tasks, code=2).err
    assert not (tmp_path / "judged").exists()


def test_a_librarys_forked_workers_end_quietly(run):
    edit = """
def fork(*_):
    if (child := os.fork()) == 0:
        send(15)
        os._exit(0)
    os._exit(os.WTERMSIG(os.waitpid(child, 0)[1]))
before(train, "make_data", fork)
"""
    assert "Traceback" not in run("a", edit=edit, code=15).err
