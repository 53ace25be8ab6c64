"""The extra `huggingface`, on a tiny model and tokenizer that are made here. No test reaches a host."""

import json
import os
import pickle
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fedsim_des.core.errors import InputError
from fedsim_des.core.files import preload
from fedsim_des.engine.engine import Engine
from fedsim_des.problems.problem import Problem

os.environ["HF_HUB_OFFLINE"] = "1"
INSTALLED = all(map(find_spec, ("transformers", "peft", "datasets")))
needs_extra = pytest.mark.skipif(not INSTALLED, reason="needs the extra huggingface")
WORDS = ["[PAD]", "[UNK]", "good", "fine", "bad", "poor", "the", "film", "None"]
RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=48).tolist()
TEXTS = [" ".join([*RNG.choice(WORDS[6:], RNG.integers(4)), WORDS[2 + 2 * y + RNG.integers(2)]]) for y in Y]
ROWS = {"text": TEXTS, "label": [("up", "down")[y] for y in Y], "site": [f"s{row % 3}" for row in range(48)]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("huggingface")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    for name, model, token in [
        ("bert", transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=16)), "pad_token"),
        ("gpt", transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, eos_token_id=0)), "eos_token"),
    ]:
        model.save_pretrained(folder / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, **{token: "[PAD]"}).save_pretrained(folder / name)
    rows = [dict(zip(ROWS, row, strict=True)) for row in zip(*ROWS.values(), strict=True)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = ["Reviews", "Text;Label;Site", *(";".join(row.values()) for row in rows), ";;"]
    (folder / "rows.csv").write_text("\n".join(lines))
    return folder


def keys(folder, data=None, model=None, **more):
    return {
        "data": {"kind": "huggingface", "path": folder / "rows.jsonl", "client": "site"} | (data or {}),
        "model": {"kind": "huggingface", "path": folder / "bert", "lora": {"rank": 2}} | (model or {}),
    } | more


def prepared(options, clients=3):
    problem = Problem.model_validate(options)
    instance = problem.instance(clients, 0)
    problem.check(instance)
    return problem, instance


def study(problem, **method):
    method = {"local_steps": 3, "batch_size": 8, "optimizer": "adam", "lr": 0.03} | method
    return {"problem": problem, "fleet": {"compute": "1GFLOP/s"}, "methods": {"m": method}, "stop": {"rounds": 2}}


@pytest.mark.skipif(INSTALLED, reason="the extra is installed")
def test_without_the_extra_the_message_names_it(tmp_path):
    with pytest.raises(InputError, match=r"fedsim-des\[huggingface\]"):
        prepared({"data": {"kind": "huggingface", "path": tmp_path}})


@needs_extra
def test_only_adapters_travel_and_the_result_loads_into_peft(folder, simulate, monkeypatch):
    import peft
    import transformers

    auto, loads = transformers.AutoModelForSequenceClassification, []
    plain = auto.from_pretrained(folder / "bert")
    monkeypatch.setattr(
        auto, "from_pretrained", lambda *a, load=auto.from_pretrained, **k: loads.append(1) or load(*a, **k)
    )
    results = simulate(study(keys(folder)) | {"seeds": 2})
    assert len(loads) == 1
    assert set(results.jobs["bytes_up"]) == {4 * (2 * 2 * 2 * 16 + 2 * 16 + 2)}  # Query and value, and the head.
    assert results.metrics.query("round == 0")["train_loss"].nunique() == 2
    model = peft.get_peft_model(plain, peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_alpha=16)).eval()
    model.load_state_dict(results.model("m", seed=1))
    inputs = transformers.AutoTokenizer.from_pretrained(folder / "bert")(TEXTS, padding=True, return_tensors="pt")
    labels = torch.tensor([results.class_names().index(label) for label in ROWS["label"]])
    first, *_, last = results.metrics.query("seed == 1")["train_loss"]
    assert model(**inputs, labels=labels).loss.item() == pytest.approx(last, rel=1e-5)
    assert first != pytest.approx(last, rel=1e-4)


@needs_extra
@pytest.mark.parametrize("freeze_a", [False, True])
def test_the_average_is_that_of_the_products_only_with_a_frozen(folder, freeze_a):
    problem, instance = prepared(keys(folder, model={"lora": {"rank": 2, "freeze_a": freeze_a}}))
    engine = Engine(problem, instance)

    def product(vector):
        a, b = (value for name, value in engine.state_dict(vector, None).items() if "query.lora_" in name)
        return b @ a

    x, y = RNG.normal(size=(2, engine.size))
    assert np.allclose(product((x + y) / 2), (product(x) + product(y)) / 2, atol=1e-5) == freeze_a


@needs_extra
def test_a_language_model_has_the_loss_that_transformers_gives(folder, simulate):
    import transformers

    results = simulate(study(keys(folder, model={"path": folder / "gpt", "head": "causal_lm", "lora": None})))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "gpt")
    model.load_state_dict(results.model("m"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "gpt", pad_token="[PAD]")
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    loss = model(**inputs, labels=inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)).loss
    assert loss.item() == pytest.approx(results.metrics["train_loss"].iloc[-1], rel=1e-5)


@needs_extra
def test_a_decoder_classifies_at_the_last_real_token(folder):
    problem, instance = prepared(keys(folder, model={"path": folder / "gpt"}, loss=cross_entropy))
    module = problem.module(instance).eval()
    row = TEXTS.index(min(TEXTS, key=len))
    ids = torch.tensor([[WORDS.index(word) for word in TEXTS[row].split()]])
    torch.testing.assert_close(module(torch.tensor(instance.train.x[[row]])), module.forward(input_ids=ids).logits)


@needs_extra
def test_every_form_of_the_data_gives_the_same_rows(folder, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    data = datasets.Dataset.from_dict(ROWS)
    data.to_parquet(folder / "files" / "train.parquet")
    numbered = data.cast_column("label", datasets.ClassLabel(names=["down", "up"]))
    datasets.DatasetDict(train=numbered, check=numbered.select(range(9))).save_to_disk(folder / "saved")
    wanted = Problem.model_validate(keys(folder)).instance(3, 0)
    for name, more in [
        ("rows.csv", {}),
        ("files/train.parquet", {}),
        ("files", {}),
        ("saved", {"test_split": "check"}),
    ]:
        found = Problem.model_validate(keys(folder, {"path": folder / name} | more)).instance(3, 0)
        assert (found.class_names, found.client_names) == (["down", "up"], ["s0", "s1", "s2"])
        assert all(np.array_equal(getattr(found.train, key), getattr(wanted.train, key)) for key in ("x", "y", "rows"))
    assert len(found.test.rows) == 9


@needs_extra
def test_two_spellings_of_a_label_are_not_two_classes(folder, tmp_path):
    (path := tmp_path / "rows.jsonl").write_text((folder / "rows.jsonl").read_text().replace('"up"', '" Up"', 1))
    with pytest.raises(InputError, match="merge_spellings"):
        prepared(keys(folder, {"path": path}))
    assert prepared(keys(folder, {"path": path, "merge_spellings": True}))[1].outputs == 2


@needs_extra
def test_images_arrive_with_their_channels_first(tmp_path):
    import datasets
    from PIL import Image

    pixels = RNG.integers(256, size=(48, 6, 5, 3), dtype=np.uint8)
    datasets.Dataset.from_dict({"img": list(map(Image.fromarray, pixels)), "label": Y}).save_to_disk(tmp_path)
    _, instance = prepared({"data": {"kind": "huggingface", "path": tmp_path}, "augment": "crop_flip"})
    np.testing.assert_allclose(instance.train.x, pixels.transpose(0, 3, 1, 2) / 255, rtol=1e-6)


@needs_extra
def test_a_worker_needs_none_of_the_files(folder, tmp_path):
    problem, instance = prepared(keys(shutil.copytree(folder, tmp_path / "own")))
    wanted, sent = problem.template(instance).base_name, pickle.dumps(preload(problem))
    shutil.rmtree(tmp_path / "own")
    problem = pickle.loads(sent)
    problem._loading.name = "another process"
    assert problem.template(problem.instance(3, 0)).base_name == wanted


@needs_extra
def test_code_and_pickles_that_come_with_a_model_are_not_run(folder, tmp_path):
    own = shutil.copytree(folder / "bert", tmp_path / "own")
    (own / "model.safetensors").unlink()
    torch.save({}, own / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"model\.safetensors"):
        prepared(keys(folder, model={"path": own}))
    (own / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (own / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "custom.Config"}}))
    with pytest.raises(InputError, match="never run"):
        prepared(keys(folder, model={"path": own}))
    assert not (tmp_path / "ran").exists()


@needs_extra
@pytest.mark.parametrize(
    ("data", "model", "cause"),
    [
        ({"label": "lable"}, {}, "'label'"),
        ({"inputs": ["text", "label"]}, {}, "is the label"),
        ({}, {"head": "causal_lm"}, "encoder"),
        ({}, {"lora": {"target_modules": ["absent"]}}, "cannot add the adapters"),
    ],
)
def test_what_cannot_work_is_refused(folder, data, model, cause):
    with pytest.raises(InputError, match=cause):
        prepared(keys(folder, data, model))


@needs_extra
def test_a_real_model_learns_from_its_cache(folder, simulate):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"), str):
        pytest.skip("the model is not in the local cache")
    changes = {"problem.data.path": folder / "rows.jsonl", "clients": 4, "stop.rounds": 2, "problem.partition": "iid"}
    results = simulate("lora-text", set=changes)
    assert results.metrics["test_accuracy"].iloc[-1] == 1
    assert sum(path.stat().st_size for path in results.folder.glob("models/*")) < 200_000


@pytest.mark.skipif(not find_spec("flwr_datasets"), reason="needs the extra flwr-datasets")
def test_flowers_partitioners_deal_the_rows():
    def dealt(partitioner, seed=0, clients=4, **options):
        partition = {"kind": "flwr_datasets", "partitioner": partitioner, "options": options}
        instance = Problem.model_validate({"data": "digits", "partition": partition}).instance(clients, seed)
        return [instance.train.y[instance.rows_of(client)].tolist() for client in range(clients)]

    with pytest.warns(UserWarning, match="NOT be used"):
        assert [len(set(own)) for own in dealt("PathologicalPartitioner", num_classes_per_partition=2)] == [2] * 4
    first, again, other = (dealt("DirichletPartitioner", seed, alpha=0.5) for seed in (0, 0, 1))
    assert first == again != other
    assert sum(map(len, first)) == 1438
    with pytest.raises(InputError, match="3 partitions"):
        dealt("IidPartitioner", num_partitions=3)
